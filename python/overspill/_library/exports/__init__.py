"""Writes tensors as safetensors files."""
