"""One training step of a language model: its loss, and its update."""
