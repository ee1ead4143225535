"""Turns guards into tensors over the engine's slots. See Note [Asking for a unit]."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from overspill import _core
from overspill._library.parameters.guard import Geometry, Guard, Loan
from overspill._library.parameters.held import Held
from overspill._support.tensors import ELEMENT_TYPES

_REMEMBERED_VIEWS = 1 << 14

#: None in older PyTorch. An operation that might keep its argument then gets a copy.
_SWAP = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


def is_shared(storage: torch.UntypedStorage) -> bool:
    """Whether the storage has other users than this Python object and one tensor."""
    return torch._C._storage_Use_Count(storage._cdata) > 2


def move_out_of_slot(storage: torch.UntypedStorage) -> None:
    """Copies the storage to new memory, and points all of its tensors there."""
    assert _SWAP is not None
    _SWAP(storage, storage.clone())


def current_stream(device: torch.device) -> int:
    index = device.index  # The CPU has none.
    # As torch.cuda.current_stream, without building an object for every operation.
    return 0 if index is None else torch._C._cuda_getCurrentRawStream(index)


class Leases:
    """Holds only pinned units and the last operation's, so that the other slots can prefetch."""

    def __init__(self, core: _core.Engine, device: torch.device, units: int) -> None:
        self._core = core
        self.device = device
        self._limit = core.plan._weight_leases
        # One lease is left for single operations.
        self.most_pins = units if self._limit >= units else self._limit - 1
        with torch.inference_mode(False):
            memory = from_dlpack(core.device_memory())
            size = len(memory)
            typed = {t: memory[: size - size % t.itemsize].view(t) for t in ELEMENT_TYPES}
        start = self._start = memory.data_ptr()
        self._memory = memory.untyped_storage()
        self._typed = typed

        def view(address: int, dtype: torch.dtype, geometry: Geometry) -> Tensor:
            return geometry.within(typed[dtype], (address - start) // dtype.itemsize)

        self._new_view = view
        # Only products share views. Other operations may re-point their arguments, as cuDNN's do.
        self._shared_view = functools.lru_cache(_REMEMBERED_VIEWS)(view)
        self._stream = 0
        #: Counts uses, so that a thread that waits for the lock sees progress.
        self.operations = 0
        # A unit has addresses only while it has a lease. See Note [Ctrl-C].
        self._leases: dict[int, _core.Lease] = {}
        self._addresses: dict[int, list[int]] = {}
        #: Each pinned unit's lease, which `release` leaves alone, and that lease's stream.
        self._pins: dict[int, tuple[_core.Lease, int]] = {}
        #: While any unit is pinned, this is called with the units that are about to be used.
        self.before_use: Callable[[set[int]], None] = lambda units: None

    def lend(self, guards: list[tuple[Guard, Held]], loan: Loan) -> None:
        units = {held.unit for _, held in guards}
        self._switch_to(units)
        too_many = len(units | self._pins.keys()) > self._limit
        loan.borrowed_storages.append(self._start)
        for guard, held in guards:
            if too_many:
                self.release(keep={held.unit})
            if loan.may_keep_arguments and _SWAP and not too_many:
                whole = self._own_view(held, self._address(held))
                loan.afterwards.append(functools.partial(_move_out_if_kept, whole))
                loan.values[id(guard)] = guard.geometry.within(whole)
                continue
            values = self._new_view(self._address(held), held.dtype, guard.geometry)
            needs_copy = too_many or loan.may_keep_arguments
            loan.values[id(guard)] = values.clone() if needs_copy else values

    def lend_one(self, guard: Guard, held: Held, first: bool) -> Tensor | None:
        """Only a product's first guard may change the leases: a later one could take its slot."""
        stream = current_stream(self.device)
        is_leased = held.unit in self._addresses and stream == self._stream
        if not first and not is_leased:
            return None
        is_alone = is_leased and len(self._leases) == 1 and not self._pins
        if first and (not is_alone or (stream and torch.cuda.is_current_stream_capturing())):
            self._switch_to({held.unit})
        self.operations += 1
        return self._shared_view(self._address(held), held.dtype, guard.geometry)

    def release(self, keep: set[int] | None = None) -> None:
        for unit in list(self._leases):
            if keep is None or unit not in keep:
                self._addresses.pop(unit, None)
                lease = self._leases.pop(unit)  # After an exception, its destructor releases it.
                if unit not in self._pins or self._pins[unit][0] is not lease:
                    lease.release()

    def pin(self, unit: int) -> bool:
        """Holds the unit's lease until `unpin`. Returns False if it cannot."""
        if not _SWAP or unit in self._pins or len(self._pins) >= self.most_pins:
            return False
        self._switch_to({unit})
        self._pins[unit] = self._lease(unit), self._stream
        self._addresses[unit] = self._leases[unit].addresses()
        return True

    def unpin(self, unit: int, stream: int) -> None:
        if unit in self._pins and self._pins[unit][1] == stream:
            lease = self._pins.pop(unit)[0]
            if self._leases.get(unit) is not lease:
                lease.release()

    def own_view(self, held: Held) -> Tensor:
        """A pinned unit's weight in its slot, with a storage that `move_out_of_slot` takes."""
        addresses = self._addresses.get(held.unit) or self._pins[held.unit][0].addresses()
        return self._own_view(held, addresses[held.index])

    def _own_view(self, held: Held, address: int) -> Tensor:
        first = address - self._start
        storage = self._memory[first : first + held.meta.nbytes]
        shape, strides, _ = held.whole
        return self._typed[held.dtype].new_empty(0).set_(storage, 0, shape, strides)

    def _switch_to(self, units: set[int]) -> None:
        """Gives up the leases of all other units, and any that were taken on another stream."""
        self.operations += 1
        stream = current_stream(self.device)
        if stream and torch.cuda.is_current_stream_capturing():  # Stream 0 cannot be captured.
            raise _core.UsageError(
                "An offloaded weight cannot be captured in a CUDA graph, since a replay would "
                "read whatever is in its place by then. Run the model without CUDA graphs, which "
                "torch.compile uses in the modes reduce-overhead and max-autotune."
            )
        if self._pins:
            self.before_use(units)
        if self._leases.keys() != units or stream != self._stream:
            self.release(keep=units if stream == self._stream else None)
            self._stream = stream

    def _address(self, held: Held) -> int:
        unit = held.unit
        if unit not in self._addresses:
            self._addresses[unit] = self._lease(unit).addresses()
        return self._addresses[unit][held.index]

    def _lease(self, unit: int) -> _core.Lease:
        if unit not in self._leases:
            lease, stream = self._pins.get(unit, (None, None))
            if lease is None or stream != self._stream:
                lease = self._core.fetch(unit, self._stream)
            self._leases[unit] = lease
        return self._leases[unit]


def _move_out_if_kept(whole: Tensor) -> None:
    if is_shared(storage := whole.untyped_storage()):
        move_out_of_slot(storage)
