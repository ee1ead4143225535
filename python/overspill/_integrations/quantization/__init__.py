"""Opens quantised models."""
