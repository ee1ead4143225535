"""Tells when a backward pass has finished with a unit, so that it can be updated at once."""

from __future__ import annotations

from collections import Counter

from torch import Tensor

from overspill import _core
from overspill._library.parameters.held import Held


class LastUses:
    """Counts the calls of each unit that backward has yet to reach.

    When in doubt it reports no last use, which only delays the update. If it reported one too
    early, the engine would refuse the later use.
    """

    def __init__(self, core: _core.Engine) -> None:
        self._core = core
        #: Units that were read outside their calls, and so may be read again at any time.
        self.unpredictable: set[int] = set()
        #: Calls under reentrant checkpointing, which no graph shows until they are run again.
        self.hidden: Counter[int] = Counter()
        self._in_graph: Counter[int] | None = None

    def reset(self) -> None:
        self._in_graph = None
        self.unpredictable.clear()
        self.hidden.clear()

    def count_calls(self, loss: Tensor, of_others: Counter[int]) -> None:
        """`of_others` has the calls in the graphs of a group's other micro-batches."""
        self._in_graph = Counter(of_others)
        nodes = [loss.grad_fn]
        seen = {None, loss.grad_fn}
        while nodes:
            node = nodes.pop()
            if node is None:
                continue
            if weights := getattr(node, "taken_weights", None):
                self._in_graph[weights[0].unit] += weights[0].core is self._core
                continue
            held = Held.of(getattr(node, "variable", None))
            if held is not None and held.core is self._core:
                self.unpredictable.add(held.unit)
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)

    def finish_call(self, unit: int, *, recomputed: bool) -> bool:
        """Returns whether this was the unit's last use in the step."""
        if recomputed:
            self.hidden[unit] -= 1
        if self._in_graph is None:
            return False
        self._in_graph[unit] -= not recomputed
        return self._in_graph[unit] == self.hidden[unit] == 0 and unit not in self.unpredictable
