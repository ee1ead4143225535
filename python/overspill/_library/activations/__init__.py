"""Moves the tensors that forward saves for backward off the device."""
