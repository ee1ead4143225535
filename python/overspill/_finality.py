"""Tells when a backward pass has finished with a unit, so that it can be updated at once."""

from __future__ import annotations

from collections import Counter

from torch import Tensor

from overspill._held import Held


class Finality:
    """A doubt only delays a unit's update, and the engine refuses any use after it."""

    def __init__(self) -> None:
        #: Units that were read outside their calls, and so may be read again at any time.
        self.doubtful: set[int] = set()
        #: Calls under reentrant checkpointing, which no graph shows until they are run again.
        self.hidden: Counter[int] = Counter()
        self._in_graph: Counter[int] | None = None

    def survey(self, loss: Tensor, owner: object) -> None:
        self._in_graph = Counter()
        nodes = [loss.grad_fn]
        seen = {None, loss.grad_fn}
        while nodes:
            node = nodes.pop()
            if node is None:
                continue
            if homes := getattr(node, "taken_homes", None):
                self._in_graph[homes[0].unit] += homes[0].passes is owner
                continue
            home = Held.of(getattr(node, "variable", None))
            if home is not None and home.passes is owner:
                self.doubtful.add(home.unit)
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)

    def finish_call(self, unit: int, *, recomputed: bool) -> bool:
        """Whether that was the last."""
        if recomputed:
            self.hidden[unit] -= 1
        if self._in_graph is None:
            return False
        self._in_graph[unit] -= not recomputed
        return self._in_graph[unit] == self.hidden[unit] == 0 and unit not in self.doubtful
