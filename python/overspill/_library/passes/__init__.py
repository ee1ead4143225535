"""Follows PyTorch's forward and backward passes, and turns them into calls of the engine."""
