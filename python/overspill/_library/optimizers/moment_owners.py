"""Keeps track of which optimizer the moments in an engine belong to."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence

import torch

from overspill import _core
from overspill._core import UsageError
from overspill._library.optimizers.stored_states import StoredStates
from overspill._library.parameters.held import Held

#: Every live optimizer whose state is in an engine, and its number, oldest first. An `AdamW` may be
#: older than its engine.
OPTIMIZERS: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count()

#: For each weight, the numbers of the live optimizers that hold it, with the newest first.
Holders = Mapping[Held, Sequence[int]]

#: Keys are indexes in a `Holders` list of optimizers that do not own the moments. A value says
#: whether that optimizer owned them earlier.
Outsiders = dict[int, bool]


def register(optimizer: torch.optim.Optimizer) -> None:
    OPTIMIZERS[optimizer] = next(_numbers)


class MomentOwners:
    """The engine stores one set of moments for a weight. In PyTorch, each optimizer has its own.

    So an optimizer's first step zeroes the moments that another has left, and that other one is
    refused from then on. Optimizers are known by a number, which does not keep them alive.
    """

    def __init__(self, core: _core.Engine, states: StoredStates) -> None:
        self._core = core
        self.states = states
        #: The optimizers that may use each weight's moments. A weight with no entry is open to any.
        #: An entry has several only after a load.
        self._owners: dict[Held, set[int]] = {}
        self._replaced: set[tuple[Held, int]] = set()

    def outsiders(self, holders: Holders) -> dict[Held, Outsiders]:
        """For a checkpoint. It records order, since a resumed program numbers them differently."""
        found: dict[Held, Outsiders] = {}
        for held, owners in self._owners.items():
            for place, optimizer in enumerate(holders.get(held, ())):
                if optimizer not in owners:
                    found.setdefault(held, {})[place] = (held, optimizer) in self._replaced
        return found

    def restore(self, holders: Holders, outsiders: Mapping[Held, Outsiders]) -> None:
        """For moments that have just been loaded. `holders` lists every weight."""
        owners: dict[Held, set[int]] = {}
        replaced = set()
        has_optimizer = any(holders.values())
        for held, optimizers in holders.items():
            places = outsiders.get(held, {})
            # With no optimizer yet, the next one takes the place of the newest at the save.
            if has_optimizer or 0 in places:
                owners[held] = {each for i, each in enumerate(optimizers) if i not in places}
            replaced |= {(held, each) for i, each in enumerate(optimizers) if places.get(i)}
        self._owners, self._replaced = owners, replaced

    def is_unclaimed(self, held: Held) -> bool:
        return held not in self._owners

    def may_use(self, optimizer: int, held: Held) -> bool:
        return self.is_unclaimed(held) or optimizer in self._owners[held]

    def claim(
        self, optimizer: int, weights: Sequence[Held], kind: str, *, even_frozen: bool = False
    ) -> None:
        """Makes the optimizer the owner, before its step. It can be repeated after Ctrl-C."""
        alone = {optimizer}
        unsettled = [held for held in weights if self._owners.setdefault(held, alone) != alone]
        taken = [held for held in unsettled if even_frozen or self._may_be_stepped(held)]
        of_others = [held for held in taken if optimizer not in self._owners[held]]
        for held in of_others:
            if (held, optimizer) in self._replaced:
                raise UsageError(
                    f"Two optimizers take turns on '{held.name}', and the engine has room for the "
                    "moments of one. This one's were dropped at the other's first step. Give each "
                    "parameter to one optimizer, and change its groups between the steps."
                )
        if stepped := [held for held in of_others if self.states.has_state(held)]:
            self._replaced.update((held, each) for held in stepped for each in self._owners[held])
            self.states.clear(stepped)
        self._owners.update(dict.fromkeys(taken, alone))
        self.states.convert([held for held in weights if self._owners[held] == alone], kind)

    def _may_be_stepped(self, held: Held) -> bool:
        return held.parameter.requires_grad or self._core.gradient_is_defined(held.id)
