"""Turns guards into tensors over the engine's slots, for one operation at a time."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from overspill import _core
from overspill._parameters.guard import Geometry, Guard, Loan
from overspill._parameters.held import Held
from overspill._support.tensors import ELEMENT_TYPES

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
            size = len(memory)
            typed = {t: memory[: size - size % t.itemsize].view(t) for t in ELEMENT_TYPES}
        start = self._start = memory.data_ptr()

        def view(address: int, dtype: torch.dtype, geometry: Geometry) -> Tensor:
            return geometry.within(typed[dtype], (address - start) // dtype.itemsize)

        self._new_view = view
        # Only for products. Others may re-point their arguments, as cuDNN's recurrent layers do.
        self._shared_view = functools.lru_cache(_REMEMBERED_VIEWS)(view)
        self._stream = 0
        self.operations = 0
        # A unit has addresses only while it has a lease. See Note [Ctrl-C].
        self._leases: dict[int, _core.Lease] = {}
        self._addresses: dict[int, list[int]] = {}

    def lend(self, guards: list[tuple[Guard, Held]], loan: Loan) -> None:
        units = {held.unit for _, held in guards}
        too_many = len(units) > self._limit
        self._keep_only(units)
        loan.borrowed_storages.append(self._start)
        for guard, held in guards:
            if too_many:
                self.release(keep={held.unit})
            values = self._new_view(self._address(held), held.dtype, guard.geometry)
            loan.values[id(guard)] = values.clone() if too_many or loan.needs_copies else values

    def lend_one(self, guard: Guard, held: Held, first: bool) -> Tensor | None:
        """Only a product's first guard may change the leases: a later one could take its slot."""
        if first:
            self._keep_only({held.unit})
        elif held.unit not in self._addresses or current_stream(self._device) != self._stream:
            return None
        return self._shared_view(self._address(held), held.dtype, guard.geometry)

    def release(self, keep: set[int] | None = None) -> None:
        for unit in list(self._leases):
            if keep is None or unit not in keep:
                self._addresses.pop(unit, None)
                self._leases.pop(unit).release()  # If Ctrl-C comes first, its destructor does.

    def _keep_only(self, units: set[int]) -> None:
        self.operations += 1
        stream = current_stream(self._device)
        if stream and torch.cuda.is_current_stream_capturing():  # Stream 0 cannot be captured.
            raise _core.UsageError(
                "An offloaded weight cannot be captured in a CUDA graph, since a replay would "
                "read whatever is in its place by then. Run the model without CUDA graphs, which "
                "torch.compile uses in the modes reduce-overhead and max-autotune."
            )
        if self._leases.keys() != units or stream != self._stream:
            self.release(keep=units if stream == self._stream else None)
            self._stream = stream

    def _address(self, held: Held) -> int:
        unit = held.unit
        if unit not in self._addresses:
            if unit not in self._leases:
                self._leases[unit] = self._core.fetch(unit, self._stream)
            self._addresses[unit] = self._leases[unit].addresses()
        return self._addresses[unit][held.index]
