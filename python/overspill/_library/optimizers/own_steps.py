"""A step of an optimizer that the kernels do not compute. See Note [Steps in parts].

The tensors of a unit, or of a few, go in *waves*. In a wave each rank gets some of them whole,
with their gradients and state, updates them on its device, and hands them back.
"""

from __future__ import annotations

import itertools
import pickle
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from overspill import _core
from overspill._core import ConfigError, Part, UsageError
from overspill._library.optimizers import layouts
from overspill._library.optimizers.layouts import Layout, map_leaves
from overspill._library.optimizers.shadow import Changes, Member, Shadow, Slot
from overspill._library.optimizers.stored_states import StoredStates
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import current_stream

if TYPE_CHECKING:
    from overspill._core import _Array

#: The rank that updates each of a wave's weights.
Wave = dict[Slot, int]
#: A weight's arrays on the rank that updates it. The first moment stands for the whole room.
Arrays = dict[Part, Tensor]

#: A rank takes this many elements in a wave, or as many as the wave's largest tensor has.
_LEAST_SHARE = 1 << 22


def _batches(slots: list[Slot], ranks: int) -> list[list[Slot]]:
    """Joins units while ranks would otherwise wait for the one with the largest tensor."""
    batches: list[list[Slot]] = [[]]
    in_order = sorted(slots, key=lambda slot: slot.held.unit)
    for _, same_unit in itertools.groupby(in_order, lambda slot: slot.held.unit):
        unit = list(same_unit)
        sizes = [slot.held.meta.numel() for slot in batches[-1] + unit]
        if sum(sizes) > ranks * max(sizes):
            batches.append([])
        batches[-1] += unit
    return [batch for batch in batches if batch]


def waves_of(slots: list[Slot], ranks: int) -> list[Wave]:
    """`Replay::run_muon` predicts a step with the same division."""
    waves: list[Wave] = []
    for batch in _batches(slots, ranks):
        batch.sort(key=lambda slot: -slot.held.meta.numel())
        share = max(_LEAST_SHARE, batch[0].held.meta.numel())
        loads: list[int] = []
        for slot in batch:
            if not loads or min(loads) + slot.held.meta.numel() > share:
                waves.append({})
                loads = [0] * ranks
            least = loads.index(min(loads))
            loads[least] += slot.held.meta.numel()
            waves[-1][slot] = (least + len(waves)) % ranks  # Ranks take turns at a lone tensor.
    return waves


class OwnStep:
    def __init__(
        self, core: _core.Engine, states: StoredStates, shadow: Shadow, device: torch.device
    ) -> None:
        self._core, self._states, self._shadow, self._device = core, states, shadow, device
        #: The weights that have been updated so far.
        self.done: list[Held] = []

    def run(self, slots: list[Slot]) -> Changes:
        """Updates these weights, of which each has a gradient or zeros."""
        changes: Changes = {}
        waves = waves_of(slots, self._core.plan.ranks)
        for wave, following in itertools.pairwise([*waves, {}]):
            self._run_wave(wave, following, changes)
        return changes

    def _run_wave(self, wave: Wave, following: Wave, changes: Changes) -> None:
        core, stream = self._core, current_stream(self._device)
        mine = sorted((slot for slot in wave if wave[slot] == core.rank), key=lambda s: s[1:])
        arrays: dict[Slot, Arrays] = {}
        failure: Exception | None = None
        try:
            arrays = {slot: self._allocate(slot.held) for slot in mine}
        except RuntimeError as error:  # The other ranks still need this one's shards.
            failure = error
        core.copy_out(self._to_read(wave, arrays), self._to_read(following, {}), stream)
        report: Any = {}, {}
        try:
            if mine and failure is None:
                report = self._update(arrays)
        except Exception as error:
            failure = error
        new_layouts = self._agree(report, failure, changes)
        rows = []
        for slot in wave:
            layout = new_layouts[slot.held.id]
            rows += _rows(slot.held, layout, arrays.get(slot), None)
            if layout:
                self._states.layouts[slot.held] = layout
            else:
                self._states.layouts.pop(slot.held, None)
        self.done += [slot.held for slot in wave]
        core.copy_in(rows, stream)

    def _gradient_dtype(self, held: Held) -> torch.dtype | None:
        return held.gradient_dtype if self._core.has_gradient(held.id) else None

    def _to_read(self, wave: Wave, arrays: dict[Slot, Arrays]) -> list[_Array]:
        rows = []
        for slot in wave:
            layout = self._states.layouts.get(slot.held, {})
            rows += _rows(slot.held, layout, arrays.get(slot), self._gradient_dtype(slot.held))
        return rows

    def _allocate(self, held: Held) -> Arrays:
        shape, device = held.meta.shape, self._device
        used = layouts.bytes_used(self._states.layouts.get(held, {}), shape)
        dtypes = {
            Part.WEIGHT: held.dtype,
            Part.REMAINDER: torch.int16 if held.dtype == torch.bfloat16 else None,
            Part.GRADIENT: self._gradient_dtype(held),
        }
        arrays = {k: torch.empty(shape, dtype=t, device=device) for k, t in dtypes.items() if t}
        return arrays | {Part.FIRST_MOMENT: torch.empty(used, dtype=torch.uint8, device=device)}

    def _update(self, arrays: dict[Slot, Arrays]) -> tuple[dict[Any, Layout], Changes]:
        """Replaces the arrays by the new ones. Returns what the other ranks must know."""
        members = [self._member(slot, parts) for slot, parts in arrays.items()]
        changes = self._shadow.step(members)
        new_layouts = {}
        for member in members:
            held, parts = member.slot.held, arrays[member.slot]
            member.parameter.grad = None
            new_layouts[held.id], tensors = layouts.pack(member.state, held, held.meta.shape)
            room = layouts.joined(tensors, self._device, parts[Part.FIRST_MOMENT])
            master = member.parameter.detach().to(self._device, torch.float32).contiguous()
            parts |= {Part.FIRST_MOMENT: room} | _split(master.view(held.meta.shape), held.dtype)
        return new_layouts, changes

    def _member(self, slot: Slot, parts: Arrays) -> Member:
        held = slot.held
        master = parts.pop(Part.WEIGHT).float()
        if Part.REMAINDER in parts:
            master.view(torch.int32).add_(parts.pop(Part.REMAINDER))
        if Part.GRADIENT not in parts:
            gradient = torch.zeros_like(master)
        else:
            gradient = parts.pop(Part.GRADIENT).float()
            if (scale := self._core.gradient_scale(held.id)) != 1:
                gradient.mul_(scale)
        layout = self._states.layouts.get(held, {})
        state = layouts.unpack(layout, parts[Part.FIRST_MOMENT], held.meta.shape)
        return Member.of(slot, master, gradient, state)

    def _agree(self, report: Any, failure: Exception | None, changes: Changes) -> dict[Any, Layout]:
        """Returns the new layouts of all ranks. If one rank has failed, all raise."""
        reports = [report]
        if self._core.plan.ranks > 1:
            try:
                message = pickle.dumps(map_leaves(_on_the_cpu, report))
            except Exception as error:
                failure = error
            if failure is not None:
                message = pickle.dumps(f"{type(failure).__name__}: {failure}")
            reports = [pickle.loads(each) for each in self._core.all_gather(message)]
        if failure is not None:
            raise failure
        new_layouts: dict[Any, Layout] = {}
        for rank, theirs in enumerate(reports):
            if isinstance(theirs, str):
                kind = ConfigError if theirs.startswith("ConfigError") else UsageError
                raise kind(f"The optimizer's step failed on rank {rank}. {theirs}")
        for of_rank, more in reports:
            new_layouts |= of_rank
            self._shadow.merge(changes, more)
        return new_layouts


def _on_the_cpu(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf


def _rows(
    held: Held, layout: Layout, arrays: Arrays | None, gradient: torch.dtype | None
) -> list[_Array]:
    count, used = held.meta.numel(), layouts.bytes_used(layout, held.meta.shape)
    sizes = {
        Part.WEIGHT: held.meta.nbytes,
        Part.REMAINDER: 2 * count * (held.dtype == torch.bfloat16),
        Part.GRADIENT: count * gradient.itemsize if gradient else 0,
        Part.FIRST_MOMENT: min(used, 4 * count),
        Part.SECOND_MOMENT: used - 4 * count,
    }

    def address(part: Part) -> int:
        if arrays is None:
            return 0
        if part == Part.SECOND_MOMENT:
            return arrays[Part.FIRST_MOMENT].data_ptr() + 4 * count
        return arrays[part].data_ptr()

    return [(held.id, part, size, address(part)) for part, size in sizes.items() if size > 0]


def _split(master: Tensor, dtype: torch.dtype) -> Arrays:
    """As `split` in kernels/element.h. It overwrites the master."""
    if dtype == torch.float32:
        return {Part.WEIGHT: master}
    # Rounding must not carry into the sign of a NaN.
    bits = master.nan_to_num_(torch.nan, torch.inf, -torch.inf).view(-1).view(torch.int32)
    remainder = bits.to(torch.int16)
    upper_halves = bits.add_(0x8000).view(torch.int16)[1::2]
    return {Part.WEIGHT: upper_halves.contiguous(), Part.REMAINDER: remainder}
