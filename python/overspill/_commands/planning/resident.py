"""The RAM that this process takes."""

from __future__ import annotations

import re
from pathlib import Path

#: What training adds to the imports: libraries' code as it is used, threads, and a tokenizer.
_LOADED_LATER = 330_000_000


def _status_bytes(key: str) -> int:
    found = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def peak_resident_bytes() -> int:
    """This process's peak. getrusage would also count its parent's, from before the exec."""
    return _status_bytes("VmHWM")


def interpreter_bytes() -> int:
    """The RAM of a rank that has no tensor yet, estimated from this process."""
    return _status_bytes("VmRSS") + _LOADED_LATER
