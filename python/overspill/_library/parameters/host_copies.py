"""Whole copies of weights and optimizer state, which PyTorch's ways of saving need.

They want every tensor's address before they write the first. So a large copy is a mapped file with
no name, whose pages the kernel can drop when RAM is short. The ranks of a machine share one file.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from overspill import _core
from overspill._support.world import broadcast_json

_LEAST_MAPPED_BYTES = 1 << 18


class HostCopies:
    def __init__(self, core: _core.Engine, scratch: list[Path]) -> None:
        self._core = core
        self._folder = scratch[0] if scratch else None

    def make(self, size: int, fill: Callable[[Tensor], object]) -> Tensor:
        """The bytes that `fill` writes, which must be alike on all ranks. Every rank calls it."""
        with torch.inference_mode(False), ExitStack() as files:
            is_large = size >= _LEAST_MAPPED_BYTES
            path = self._shared_file(size, files) if is_large else None
            values = _mapped(path, size, shared=True)
            fill(values)
            if path is not None:  # A private mapping keeps a rank's edits from the others.
                values = _mapped(path, size, shared=False)
            if is_large:
                self._core.barrier()  # Rank 0's path lasts only while it has the file open.
            return values

    def _shared_file(self, size: int, files: ExitStack) -> str | None:
        """None if the drive has no space, which RAM may still have, or on another machine."""
        found = None
        if self._core.rank == 0:
            with suppress(OSError):
                file = files.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                os.posix_fallocate(file.fileno(), 0, size)
                path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                found = path, _identity(path)
        if found := broadcast_json(self._core, found):
            with suppress(OSError):
                return found[0] if _identity(found[0]) == found[1] else None
        return None


def _identity(path: str) -> list[object]:
    facts = os.stat(path)
    return [Path("/proc/sys/kernel/random/boot_id").read_text(), facts.st_dev, facts.st_ino]


def _mapped(path: str | None, size: int, *, shared: bool) -> Tensor:
    if path is None:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    return torch.from_file(path, shared, size, dtype=torch.uint8, device="cpu")
