"""The commands' options, and the model that those of `train`, `plan` and `compare` describe."""
