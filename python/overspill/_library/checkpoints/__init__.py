"""Adds PyTorch's state to the engine's checkpoints."""
