"""Real tensors in place of guards, for compiled code and for kernels that take addresses.

Note [Lent weights]
A lent weight is a tensor with a storage of its own, which points into the unit's slot. The unit's
lease is held for as long as the call, or the node of backward, that asked for it. By then autograd
has turned what it saved back into guards. A storage that anything still refers to is moved to new
memory before the lease goes back, so no view of a slot outlives its lease. A unit that cannot keep
its lease is lent as copies, and everything else about it is the same.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from overspill._core import UsageError
from overspill._library.parameters.guard import Geometry, Guard
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import Leases, current_stream, is_shared, move_out_of_slot


@dataclass
class _LentUnit:
    #: The module call or backward pass that has borrowed the unit until it ends.
    owner: object
    #: Whether the owner is a backward pass, which takes the unit back once it uses another.
    in_backward: bool = False
    #: In backward, the last node of the graph that asked for it.
    node: object = None
    in_slot: bool = False
    #: Each weight, and its version before any edit. Only views of these are handed out.
    wholes: dict[Held, tuple[Tensor, int]] = field(default_factory=dict)
    #: The values before any edit, for the weights that earlier calls have edited.
    before: dict[Held, Tensor] = field(default_factory=dict)


class LentWeights:
    """See Note [Lent weights]."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        leases.before_use = self.end_passed_units
        #: By unit and stream.
        self._units: dict[tuple[int, int], _LentUnit] = {}
        self._by_storage: dict[int, Held] = {}
        #: These are compared before a write, since many edits change nothing, as PEFT's `set_`.
        self._ever_edited: set[Held] = set()
        #: The storages that something still referred to when their lease ended.
        self._outlived: dict[Held, weakref.WeakSet[torch.UntypedStorage]] = {}

    def view(self, held: Held, geometry: Geometry, owner: object, *, in_backward: bool) -> Tensor:
        """`in_backward` says that the owner is a backward pass."""
        key = held.unit, current_stream(held.device)
        unit = self._units.get(key)
        if unit is None:
            self.end_passed_units({held.unit})
            unit = self._units[key] = _LentUnit(owner, in_backward)
            unit.in_slot = self._leases.pin(held.unit)
        elif unit.in_backward:
            unit.owner, unit.in_backward = owner, in_backward
        if in_backward:
            unit.node = torch._C._current_autograd_node()
        return geometry.within(self._whole(unit, held)).detach()

    def weight_behind(self, tensor: Tensor) -> Held | None:
        """The lent weight that this tensor is a plain view of, if any."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        held = self._by_storage.get(tensor.untyped_storage()._cdata)
        return held if held and tensor.dtype is held.dtype and not tensor.is_neg() else None

    def newer_values(self, held: Held) -> Tensor | None:
        """A copy of the lent weight, if it has an edit that the engine does not have yet."""
        for unit in self._units.values():
            if held in unit.wholes and unit.wholes[held][0]._version != unit.wholes[held][1]:
                return unit.wholes[held][0].clone()
        return None

    def show_edit(self, held: Held, values: Tensor) -> bool:
        """Copies an edit into the lent tensors. Returns whether one of them is in a slot.

        If so, the edit reaches the engine when the lease ends.
        """
        in_slot = False
        for (number, _), unit in self._units.items():
            if number == held.unit and unit.in_slot:
                # A guard's operations run below autograd, which would have counted the edit.
                torch.autograd.graph.increment_version(self._whole(unit, held).copy_(values))
                in_slot = True
            elif held in unit.wholes:
                whole = unit.wholes[held][0].copy_(values)
                unit.wholes[held] = whole, whole._version
                unit.before.pop(held, None)
        return in_slot

    def hand_over(self, call: object, backward: object) -> None:
        """Keeps a recomputed call's units lent to backward.

        A recomputation ends in an exception, whose frames still refer to the views.
        """
        for unit in self._units.values():
            if unit.owner is call:
                unit.owner, unit.in_backward = backward, True

    def take_back(self, owner: object, number: int | None = None) -> None:
        if self._units:
            for key, unit in list(self._units.items()):
                if unit.owner is owner and number in (None, key[0]):
                    self._end(key)

    def end_passed_units(self, wanted: Collection[int]) -> None:
        """Ends finished loans. Backward is done with a frozen unit once it asks for another."""
        for key, unit in list(self._units.items()):
            if unit.in_backward and key[0] not in wanted:
                node = torch._C._current_autograd_node()
                if unit.node is None or unit.node is not node:
                    self._end(key)

    def any(self) -> bool:
        return bool(self._units)

    def clear(self) -> None:
        """Takes all units back and drops their edits, since the engine is closing."""
        for key in list(self._units):
            self._end(key, keep_edits=False)
        self._outlived.clear()

    def _whole(self, unit: _LentUnit, held: Held) -> Tensor:
        if held not in unit.wholes:
            with torch.inference_mode(False), torch.no_grad():  # Or it would have no version.
                whole = self._leases.own_view(held) if unit.in_slot else Guard(held).clone()
                # A module may have kept a view, which in plain PyTorch would follow the updates.
                for storage in self._outlived.get(held, ()):
                    storage.copy_(whole.untyped_storage())
                if held in self._ever_edited:
                    unit.before[held] = whole.clone()
            unit.wholes[held] = whole, whole._version
            if whole.numel():
                self._by_storage[whole.untyped_storage()._cdata] = held
        return unit.wholes[held][0]

    def _end(self, key: tuple[int, int], *, keep_edits: bool = True) -> None:
        """It may run twice. See Note [Ctrl-C]."""
        unit = self._units[key]
        edits = {}
        for held, (whole, version) in unit.wholes.items():
            storage = whole.untyped_storage()
            self._by_storage.pop(storage._cdata, None)
            if keep_edits and whole._version != version:
                edits[held] = whole.clone()
            if is_shared(storage):
                self._outlived.setdefault(held, weakref.WeakSet()).add(storage)
                if unit.in_slot:
                    move_out_of_slot(storage)
        unit.wholes = {}
        self._leases.unpin(*key)
        del self._units[key]
        if edits:
            self._ever_edited.update(edits)
            self._leases.release()
            _store(edits, unit.before)


def _store(edits: dict[Held, Tensor], before: dict[Held, Tensor]) -> None:
    differing = []
    for held, values in edits.items():
        same = held in before and torch.equal(values, before[held])
        if held.core.mean(not same) == 0:
            continue
        if not held.agrees_with_rank_0(values):
            differing.append(held.name)
        held.store(values)  # In any case, since a slot may hold the edit already.
    if differing:
        raise UsageError(
            f"Compiled code gave '{differing[0]}' other values on some ranks than on rank 0, so "
            "all ranks now have rank 0's. Make the same edit on every rank, with the same seed if "
            "it is random."
        )
