"""Exports a model as files that transformers, diffusers or PEFT loads."""
