"""Tells glibc's malloc when to keep freed RAM, and when to hand it back to the system."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable

_LIBC = ctypes.CDLL(None)
_TRIM = getattr(_LIBC, "malloc_trim", None)  # Only glibc has it.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
#: glibc maps anything larger afresh each time, whatever its settings.
_LARGEST_IN_HEAP = 32 << 20
_LEAST_WORTH_KEEPING, _MOST_KEPT = 8 << 20, 256 << 20
_MOST_KEPT_BY_THREADS = 1 << 30


def release_free_pages() -> None:
    """Autograd's small objects fragment freed tensors' memory, so malloc cannot use it again."""
    if _TRIM is not None:
        _TRIM(ctypes.c_size_t(0))


def keep_pages_for_gradients(units: Iterable[Iterable[int]], threads: int = 1) -> None:
    """Raises the trim threshold of the whole process. Each unit lists its gradients' bytes.

    On the CPU, backward frees one unit's gradients before it makes the next unit's. Faulting those
    pages in again each time would cost more than all of the engine's copies.
    """
    most = max((sum(size for size in unit if size < _LARGEST_IN_HEAP) for unit in units), default=0)
    tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "MALLOC_TOP")) for name in os.environ
    )
    if most < _LEAST_WORTH_KEEPING or tuned or not hasattr(_LIBC, "gnu_get_libc_version"):
        return
    # glibc raises both thresholds by itself until either is set, so both start at its own limits.
    _LIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    _LIBC.mallopt(_M_TRIM_THRESHOLD, min(max(2 * most, 2 * _LARGEST_IN_HEAP), _MOST_KEPT))
    if threads > 1 and threads * most <= _MOST_KEPT_BY_THREADS:
        # Other threads have heaps of this size. An empty one is unmapped unless it is the padding.
        _LIBC.mallopt(_M_TOP_PAD, 2 * _LARGEST_IN_HEAP)
