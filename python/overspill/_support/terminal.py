"""Keeps what comes from users' files from acting on the terminal."""

from __future__ import annotations


def printable(text: str, keep: str = "\n") -> str:
    """Control characters are spelt out as Python escapes, except for those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
