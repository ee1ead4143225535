"""What the package knows about transformers' models."""
