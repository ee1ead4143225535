"""Hands freed RAM back to the system."""

from __future__ import annotations

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def release_free_pages() -> None:
    """Autograd's small objects split freed tensors' memory, so malloc cannot use it again."""
    if _TRIM is not None:
        _TRIM(ctypes.c_size_t(0))
