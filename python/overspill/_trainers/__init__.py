"""Only for pickles that users stored with releases 0.2.0 and 0.3.0. See `_hooks.py`."""
