"""What `train`, `plan` and `compare` share: the options, and the model that they describe."""
