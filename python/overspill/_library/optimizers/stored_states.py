"""What the bytes in the engine's moments mean, and whole copies of them in PyTorch's layout."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._core import ConfigError, DType, Field
from overspill._library.optimizers import layouts
from overspill._library.optimizers.layouts import Layout, State
from overspill._library.optimizers.rules import ADAM
from overspill._library.parameters.held import Held
from overspill._library.parameters.host_copies import HostCopies

_FIELDS = Field.EXP_AVG, Field.EXP_AVG_SQ
_CPU = torch.device("cpu")


class StoredStates:
    """Every rank has the same tables, and makes the same calls."""

    def __init__(self, core: _core.Engine, copies: HostCopies) -> None:
        self._core = core
        self._copies = copies
        #: The kind of optimizer that each weight's state is from, unless that is Adam.
        self.kinds: dict[Held, str] = {}
        #: For the weights of optimizers that run their own `step`.
        self.layouts: dict[Held, Layout] = {}
        #: What those optimizers' steps have changed outside the state of any one parameter.
        self.progress: dict[str, dict[Any, Any]] = {}

    def kind_of(self, held: Held) -> str:
        return self.kinds.get(held, ADAM.kind)

    def has_state(self, held: Held) -> bool:
        return held in self.layouts or self._core.step_count(held.id) > 0

    def clear(self, weights: Iterable[Held]) -> None:
        counted = []
        for held in weights:
            if held in self.layouts:
                self._store(held, [], 0)
                del self.layouts[held]
            else:
                counted.append(held.id)
        if counted:
            self._core.reset_optimizer(counted)

    def convert(self, weights: Iterable[Held], kind: str) -> None:
        """Makes the state that of this kind of optimizer, which cannot use another kind's."""
        others = [held for held in weights if self.kind_of(held) != kind]
        if loaded := [held for held in others if self.has_state(held)]:
            if self._core.rank == 0:
                logging.getLogger("overspill").warning(
                    "The state of '%s' is that of %s, so %s starts afresh.",
                    *(loaded[0].name, self.kind_of(loaded[0]), kind),
                )
            self.clear(loaded)
        self.kinds.update(dict.fromkeys(others, kind))

    def read_moments(self, held: Held, names: tuple[str, ...]) -> State:
        """A kernel's state, with PyTorch's names for its moments."""
        state = {}
        for name, field in zip(names, _FIELDS, strict=False):
            fill = functools.partial(self._core.read, held.id, field, DType.FP32)
            values = self._copies.make(4 * held.meta.numel(), fill)
            state[name] = values.view(torch.float32).view(held.meta.shape)
        return state

    def write_moments(self, held: Held, moments: list[Tensor], steps: int) -> None:
        if any(moment.shape != held.meta.shape for moment in moments):
            raise ConfigError(f"The optimizer's state for '{held.name}' has another shape than it.")
        self._store(held, [m.detach().to(_CPU, torch.float32).reshape(-1) for m in moments], steps)

    def read(self, held: Held) -> State:
        """The state of an optimizer that runs its own `step`."""
        layout, shape = self.layouts[held], held.meta.shape
        used = layouts.bytes_used(layout, shape)

        def fill(out: Tensor) -> None:
            for part, field in zip(out.split(4 * shape.numel()), _FIELDS, strict=False):
                self._core.read(held.id, field, DType.FP32, part)

        return layouts.unpack(layout, self._copies.make(used + -used % 4, fill), shape)

    def write(self, held: Held, state: State) -> None:
        layout, tensors = layouts.pack(state, held, held.meta.shape)
        room, count = layouts.joined(tensors, _CPU), held.meta.numel()
        if len(room):
            whole = torch.nn.functional.pad(room, (0, -len(room) % (4 * count)))
            moments = list(whole.view(torch.float32).split(count))
            self._store(held, moments, self._core.step_count(held.id))
        self.layouts[held] = layout

    def _store(self, held: Held, moments: list[Tensor], steps: int) -> None:
        first, second = [*moments, *2 * [torch.empty(0, dtype=torch.float32, device=_CPU)]][:2]
        self._core.write_moments(held.id, first.contiguous(), second.contiguous(), steps)
