"""Divides a step's micro-batches into groups."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, TypeVar

from torch import nn

from overspill._library.lockstep.group import Group, OwnAttributes
from overspill._library.lockstep.threads import Threads
from overspill._library.parameters.units import Unit
from overspill._library.passes.parts import Parts
from overspill._library.passes.turns import in_a_group

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")


class Lockstep:
    def __init__(self, parts: Parts, model: nn.Module, units: list[Unit], timeout: float) -> None:
        self.parts = parts
        self.model = model
        self._blocks = [unit.part_of for unit in units if unit.parameters]
        self._timeout = timeout
        self._threads = Threads()
        #: The plan's count, or 1 once a trial has shown that lockstep changes the results.
        self.size: int = parts.core.plan.lockstep

    def accumulate(
        self,
        function: Callable[[_Batch], _Result],
        batches: Iterable[_Batch],
        own: OwnAttributes = (),
    ) -> list[_Result]:
        passes = self.parts.passes
        # Inside a pass or a group, the micro-batches' threads would wait for the caller's lock.
        if self.size == 1 or in_a_group() or passes.active or passes.has_lock():
            return [function(batch) for batch in batches]
        results: list[Any] = []
        rest = iter(batches)
        while jobs := [functools.partial(function, batch) for batch in islice(rest, self.size)]:
            passes.with_all_ranks("accumulate", self.parts.gradients.apply_resets)
            group = Group(self.parts, self._threads, self.model, self._blocks, jobs, own)
            results += group.run(self._timeout)
        return results

    def close(self) -> None:
        self._threads.close(wait=self.parts.turns.running is None)
