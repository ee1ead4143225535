"""On the CPU device, lets one unit's gradients reuse the pages of the last unit's."""

from __future__ import annotations

import ctypes
import os
from collections import Counter
from collections.abc import Iterable

from overspill._library.parameters.held import Held

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
#: glibc maps anything larger afresh each time, whatever it is told.
_LARGEST_IN_HEAP = 32 << 20
_LEAST_WORTH_KEEPING, _MOST_KEPT = 8 << 20, 256 << 20


def keep_room_for_gradients(weights: Iterable[Held]) -> None:
    """Backward frees each unit's gradients before it makes the next. glibc would hand those pages
    back each time, and faulting them in again costs more than all of the engine's copies."""
    by_unit: Counter[int] = Counter()
    for held in weights:
        if held.trainable and held.meta.nbytes < _LARGEST_IN_HEAP:
            by_unit[held.unit] += held.meta.nbytes
    most = max(by_unit.values(), default=0)
    libc = ctypes.CDLL(None)
    tuned = "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "MALLOC_TOP")) for name in os.environ
    )
    if most < _LEAST_WORTH_KEEPING or tuned or not hasattr(libc, "gnu_get_libc_version"):
        return
    # Setting either stops glibc from raising both, which it does up to this limit and twice that.
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, min(max(2 * most, 2 * _LARGEST_IN_HEAP), _MOST_KEPT))
