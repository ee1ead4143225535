"""Turns guards into tensors over the engine's slots, for one operation at a time."""

from __future__ import annotations

import functools
from collections import deque

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from overspill import _core
from overspill._guard import Geometry, Guard, Loan
from overspill._held import DTYPES, Held

#: More than any kernel takes at once.
_KERNEL_ARGUMENTS = 8
_REMEMBERED_VIEWS = 1 << 14


def current_stream(device: torch.device) -> int:
    index = device.index  # The CPU has none.
    # As torch.cuda.current_stream, without building an object for every operation.
    return 0 if index is None else torch._C._cuda_getCurrentRawStream(index)


class Leases:
    """Keeps only the units that the last operation used, so the other slots can prefetch."""

    def __init__(self, core: _core.Engine, device: torch.device) -> None:
        self._core = core
        self._device = device
        self._limit = core.plan._weight_leases
        with torch.inference_mode(False):
            memory = from_dlpack(core.device_memory())
            typed = {dtype: memory.view(dtype) for dtype in DTYPES}
        start = self._start = memory.data_ptr()

        # These never leave an operation, and units come back to the same few slots.
        @functools.lru_cache(_REMEMBERED_VIEWS)
        def view(address: int, dtype: torch.dtype, geometry: Geometry) -> Tensor:
            return geometry.within(typed[dtype], (address - start) // dtype.itemsize)

        self._view = view
        self._stream = 0
        self._held: dict[int, tuple[_core.Lease, list[int]]] = {}
        self._kernel_arguments: deque[Tensor] = deque(maxlen=_KERNEL_ARGUMENTS)

    def lend(self, guards: list[tuple[Guard, Held]], loan: Loan) -> None:
        units = {home.unit for _, home in guards}
        too_many = len(units) > self._limit
        self._keep_only(units)
        loan.borrowed_storages.append(self._start)
        for guard, home in guards:
            if too_many:
                self.release(keep={home.unit})
            values = self._values(guard, home)
            loan.values[id(guard)] = values.clone() if too_many else values

    def lend_one(self, guard: Guard, home: Held, first: bool) -> Tensor | None:
        """Only an operation's first guard may change the leases, since it needs them all."""
        if first:
            self._keep_only({home.unit})
        elif home.unit not in self._held or current_stream(self._device) != self._stream:
            return None
        return self._values(guard, home)

    def _keep_only(self, units: set[int]) -> None:
        stream = current_stream(self._device)
        if self._held.keys() != units or stream != self._stream:
            self.release(keep=units if stream == self._stream else None)
            self._stream = stream

    def _values(self, guard: Guard, home: Held) -> Tensor:
        if home.unit not in self._held:
            lease = self._core.fetch(home.unit, self._stream)
            self._held[home.unit] = lease, lease.addresses()
        return self._view(self._held[home.unit][1][home.index], home.dtype, guard.geometry)

    def release(self, keep: set[int] | None = None) -> None:
        for unit in list(self._held):
            if keep is None or unit not in keep:
                self._held.pop(unit)[0].release()

    def keep_for_kernel(self, values: Tensor, guard: Guard) -> int:
        """A slot could be refilled under a kernel that only has its address, so it gets a copy."""
        if values.stride() != guard.stride():
            raise _core.UsageError(
                f"A kernel wants the address of a view of '{guard.home.name}' that has gaps. "
                "Give it the view's contiguous()."
            )
        self._kernel_arguments.append(values)
        return values.data_ptr()

    def end_pass(self) -> None:
        self.release()
        self._kernel_arguments.clear()
