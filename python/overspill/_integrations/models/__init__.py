"""Reads the structure of transformers' and PEFT's models."""
