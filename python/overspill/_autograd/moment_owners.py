"""Keeps track of which optimizer the moments in an engine belong to."""

from __future__ import annotations

from collections.abc import Iterable

from overspill import _core
from overspill._core import UsageError
from overspill._parameters.held import Held


class MomentOwners:
    """The engine has room for one set of moments. In PyTorch, each optimizer has its own.

    So an optimizer's first step zeroes the moments that another has left, and that other one is
    refused from then on. Optimizers are known by a number, which does not keep them alive.
    """

    def __init__(self, core: _core.Engine) -> None:
        self._core = core
        self._owners: dict[Held, int] = {}
        self._replaced: set[tuple[Held, int]] = set()

    def owner_of(self, held: Held) -> int | None:
        """None if the moments go to whichever optimizer steps next."""
        return self._owners.get(held)

    def restore(self, owners: dict[Held, int]) -> None:
        """For moments that have just been loaded."""
        self._owners, self._replaced = owners, set()

    def claim(self, optimizer: int, weights: Iterable[Held]) -> None:
        """Every rank calls it before a step. It can be repeated after Ctrl-C."""
        of_others = [
            held for held in weights if self._owners.setdefault(held, optimizer) != optimizer
        ]
        taken = [held for held in of_others if self._may_be_stepped(held)]
        for held in taken:
            if (held, optimizer) in self._replaced:
                raise UsageError(
                    f"Two optimizers take turns on '{held.name}', and the engine has room for the "
                    "moments of one. This one's were dropped at the other's first step. Give each "
                    "parameter to one optimizer, and change its groups between the steps."
                )
        if stepped := [held for held in taken if self._core.step_count(held.id)]:
            self._replaced.update((held, self._owners[held]) for held in stepped)
            self._core.reset_optimizer([held.id for held in stepped])
        self._owners.update(dict.fromkeys(taken, optimizer))

    def _may_be_stepped(self, held: Held) -> bool:
        return held.parameter.requires_grad or self._core.gradient_is_defined(held.id)
