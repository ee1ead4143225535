"""Decides which micro-batch of a group runs, so that all of them use a unit on one fetch.

Note [Lockstep]
Each micro-batch runs the user's forward and backward on a thread of its own, and only one thread
runs at a time. A micro-batch hands over when it is about to use another unit than the group's.
Once all are waiting, the group moves to the unit of the micro-batch that is furthest behind.

A hand-over only saves fetches. A micro-batch that skips one still gets its weights, and the engine
still adds up its gradients. So it is skipped wherever waiting would be unsafe.

A micro-batch usually waits as a unit's forward or backward begins, where it holds little but its
hidden state. Its loss and the head's backward use the same unit, so it frees its logits first.
If it calls the model again before backward, as DPO does for its reference, it still has those
logits. So it runs that pass alone.
"""

from __future__ import annotations

import bisect
import enum
import math
import queue
import threading
from collections import Counter
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Protocol

import torch

from overspill import _core
from overspill._library.parameters.lent import LentWeights
from overspill._library.passes.backward import in_backward
from overspill._library.passes.lock import Caller, EngineLock

#: `turns` and `caller` are set on the thread of a micro-batch.
_this_thread = threading.local()


class Ended(BaseException):
    """Unwinds a micro-batch after another one has failed."""


class _Gate(enum.Enum):
    """What a micro-batch may wait for besides a unit."""

    #: Passes end in the micro-batches' order, so the user's code after them runs in that order.
    END_OF_PASS = enum.auto()
    #: Collectives keep one order on all ranks, whichever units the micro-batches use.
    COLLECTIVE = enum.auto()
    #: All other micro-batches have returned.
    ALONE = enum.auto()


class MicroBatch:
    def __init__(self, index: int) -> None:
        self.index = index
        #: Its thread, once it has started.
        self.ident: int | None = None
        self.wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.forwards = self.backwards = 0
        #: 0 before a forward pass, 1 from then on, and 2 in backward. The same on all ranks.
        self.phase = 0
        self.waits_for: Set[int] | _Gate = frozenset()
        #: Where in its pass it waits. The lowest place is the furthest behind.
        self.place: tuple[int, ...] = ()
        #: By unit, the group's depth at the latest call. Backward goes through those in reverse.
        self.depths: dict[int, int] = {}
        #: The depth of the last call that its backward has reached.
        self.reached = 0
        #: The depths of the calls that its backward has yet to enter, in rising order.
        self.unreached: list[int] = []
        #: While it waits to enter a call's backward, that call's depth.
        self.enters = math.inf
        #: By unit, the calls whose gradients are still to come.
        self.open_calls: Counter[int] = Counter()
        self.hands_over = True
        #: What its passes have called since its last backward, and whether they recorded a graph.
        self.called: list[tuple[object, bool]] = []
        #: Whether it is in a pass that repeats one of those, and whether that one has a graph. A
        #: second graph's backward runs alone too, since the first graph holds logits meanwhile.
        self.repeats = self.has_two_graphs = False

    def progress(self) -> tuple[int, int, int]:
        return self.backwards, self.phase, self.forwards


class Switch(Protocol):
    """Exchanges the state that each micro-batch has to itself."""

    def hand_over(self, batch: MicroBatch) -> None:
        """Runs `next_to_run`, and returns once that is `batch`."""


class Turns:
    """See Note [Lockstep]. Outside a group, and on other threads, its waits do nothing."""

    def __init__(self, core: _core.Engine, lock: EngineLock, lent: LentWeights) -> None:
        self._core = core
        self._ranks = core.plan.ranks
        self._lock = lock
        self._lent = lent
        self.running: MicroBatch | None = None
        self._switch: Switch | None = None
        self.begin([], None)

    def begin(self, batches: list[MicroBatch], switch: Switch | None) -> None:
        #: The micro-batches that have not returned.
        self.live = list(batches)
        self._count = len(batches)
        self._switch = switch
        self._units: Set[int] = frozenset()
        #: How often the group has moved to other units.
        self.depth = 0
        self.has_failed = self.has_gradients = False
        #: Whether the ranks have learnt of a failure, so that `meet_ranks` does nothing more.
        self.ranks_have_parted = False

    @contextmanager
    def running_as(self, batch: MicroBatch, caller: Caller) -> Iterator[None]:
        batch.ident, _this_thread.turns, _this_thread.caller = threading.get_ident(), self, caller
        try:
            yield
        finally:
            _this_thread.turns = None

    def mine(self) -> MicroBatch | None:
        """The running micro-batch, if this is its thread."""
        batch = self.running
        return batch if batch is not None and batch.ident == threading.get_ident() else None

    def next_to_run(self) -> MicroBatch:
        if self.has_failed:
            return self.live[0]
        deepest = self._deepest_unreached()

        def urgency(batch: MicroBatch) -> tuple[object, ...]:
            wanted = batch.waits_for
            if batch.ident is None:
                return (0,)
            if isinstance(wanted, _Gate):
                return (1,) if self._is_open(wanted, batch) else (4,)
            is_due = wanted <= self._units and batch.enters >= deepest
            return (2,) if is_due else (3, batch.progress(), batch.place)

        return min(self.live, key=urgency)

    def wait_for_units(self, units: Set[int]) -> None:
        """Before a use of the units."""
        if (batch := self.mine()) is None or (units <= self._units and not self.has_failed):
            return
        if not in_backward():
            batch.place = (min(units),)
            self._wait(batch, units)
            batch.depths.update(dict.fromkeys(units, self.depth))
        elif not _keeps_graph():
            batch.reached = max(batch.depths.get(unit, 0) for unit in units)
            batch.place = -batch.reached, 0
            self._wait(batch, units)

    def expect_backward(self, depth: int) -> bool:
        """Whether the backward of the call that has just run must call `wait_for_backward`."""
        if (batch := self.mine()) is None or batch.has_two_graphs:
            return False
        if not in_backward():
            batch.unreached.append(depth)
        return True

    def wait_for_backward(self, units: Set[int], depth: int) -> None:
        """Before the backward of the call at this depth.

        The group may hold the units only to recompute them, on its way to experts that this
        micro-batch does not use. If it went ahead, the units' gradients would leave twice.
        """
        if (batch := self.mine()) is None:
            return
        del batch.unreached[bisect.bisect_right(batch.unreached, depth) :]
        batch.reached, batch.place, batch.has_two_graphs = depth, (-depth, 0), False
        if not units <= self._units or self.has_failed or depth < self._deepest_unreached():
            batch.enters = depth
            self._wait(batch, units)
            batch.enters = math.inf
        del batch.unreached[bisect.bisect_left(batch.unreached, depth) :]

    def wait_for_call(self, units: Set[int]) -> None:
        """Before a call of a module, perhaps one that backward recomputes."""
        if (batch := self.mine()) is None:
            return
        if not (units <= self._units or (in_backward() and _keeps_graph())):
            batch.place = (-batch.reached, 1, min(units)) if in_backward() else (min(units),)
            self._wait(batch, units)
        batch.depths.update(dict.fromkeys(units, self.depth))

    def begin_forward(self, called: object) -> None:
        """`called` is the same object for each call of one module."""
        if (batch := self.mine()) and batch.hands_over:
            graphs = [has_graph for each, has_graph in batch.called if each is called]
            batch.phase, batch.repeats = 1, bool(graphs)
            batch.has_two_graphs |= any(graphs) and torch.is_grad_enabled()

    def end_forward(self, called: object) -> None:
        if (batch := self.mine()) and batch.hands_over:
            if not batch.repeats:
                self._wait(batch, _Gate.END_OF_PASS)
                batch.forwards += 1
            if torch.is_grad_enabled() or not batch.repeats:
                batch.called.append((called, torch.is_grad_enabled()))
            batch.repeats = False

    def end_backward(self) -> None:
        if batch := self.mine():
            self._wait(batch, _Gate.END_OF_PASS)
            batch.backwards, batch.phase, batch.forwards = batch.backwards + 1, 0, 0
            batch.unreached, batch.called = [], []
            batch.repeats = batch.has_two_graphs = False

    def wait_for_collective(self) -> None:
        """Before a call that all ranks make. It may be made in another engine's group."""
        turns: Turns | None = getattr(_this_thread, "turns", None)
        if self._ranks > 1 and turns and (batch := turns.mine()):
            turns._wait(batch, _Gate.COLLECTIVE)
            if turns is self:
                self.meet_ranks(batch.index)

    def wait_for_other_backwards(self, purpose: str) -> Counter[int]:
        """Before a step inside backward. Returns the calls that the others have yet to reach."""
        if (batch := self.mine()) is None:
            return Counter()
        self._wait_as_last(batch, _Gate.COLLECTIVE, purpose)
        self.meet_ranks(batch.index)
        return sum((other.open_calls for other in self.live if other is not batch), Counter())

    def wait_until_alone(self, purpose: str) -> None:
        """Before a call that needs all gradients of the earlier micro-batches, and no others."""
        if batch := self.mine():
            self._wait_as_last(batch, _Gate.ALONE, purpose)
            self._core.submit_held()

    def meet_ranks(self, index: int | None) -> None:
        """Raises if another rank has failed. None is the end of the group.

        The failed rank waits here too, so its peers hear of it before any other collective.
        """
        if self._ranks == 1 or self.ranks_have_parted:
            return
        # A mean of different square roots is none of them.
        failed = self.has_failed  # Ctrl-C may set it meanwhile.
        mine = math.inf if failed else -1 if index is None else math.sqrt(index)
        self.ranks_have_parted = True
        mean = self._core.mean(mine)
        if failed:
            return
        if math.isinf(mean):
            raise _core.RankError("Another rank failed on its batch.")
        if not math.isclose(mean, mine):
            raise _core.RankError(
                "The ranks are in different micro-batches at a call that all of them make. Give "
                "every rank as many batches, with the same such calls, or set lockstep=1."
            )
        self.ranks_have_parted = False

    def _wait_as_last(self, batch: MicroBatch, gate: _Gate, purpose: str) -> None:
        if batch.index < self._count - 1 or not self._wait(batch, gate):
            raise _core.UsageError(
                f"Micro-batches in lockstep add their gradients together, so {purpose} cannot "
                "come between them. Do it before or after accumulate, or set lockstep=1."
            )

    def _deepest_unreached(self) -> int:
        return max((batch.unreached[-1] for batch in self.live if batch.unreached), default=0)

    def _is_open(self, gate: _Gate, batch: MicroBatch) -> bool:
        if gate is _Gate.ALONE:
            return len(self.live) == 1
        others = [other for other in self.live if other.waits_for is not _Gate.ALONE]
        if gate is _Gate.COLLECTIVE:  # Ranks may run different numbers of forward passes.
            return batch is min(others, key=lambda other: other.progress()[:2])
        others = [other for other in others if other.waits_for is not _Gate.COLLECTIVE]
        return batch is min(others, key=MicroBatch.progress)

    def _wait(self, batch: MicroBatch, wanted: Set[int] | _Gate) -> bool:
        """Returns False if it could not wait."""
        if self.has_failed:
            raise Ended
        batch.phase = 2 if in_backward() else batch.phase
        if not isinstance(wanted, _Gate) and (batch.repeats or batch.has_two_graphs):
            return False
        batch.waits_for = wanted
        if not (isinstance(wanted, _Gate) and self._is_open(wanted, batch)):
            self._lent.end_passed_units(() if isinstance(wanted, _Gate) else wanted)
            # The others could need the slot of a lent unit, or the lock of that other engine.
            if not batch.hands_over or self._lent.any() or self._lock.thread_holds_another():
                return False
            assert self._switch is not None
            self._switch.hand_over(batch)
            if self.has_failed:
                raise Ended
        if not (isinstance(wanted, _Gate) or wanted <= self._units):
            self._units, self.depth = frozenset(wanted), self.depth + 1
            self._core.submit_held()
        return True


def _keeps_graph() -> bool:
    """A retained graph may be shared, and its running node holds a mutex. So that cannot wait."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def in_a_group() -> bool:
    """Whether this thread runs a micro-batch, of any engine."""
    return getattr(_this_thread, "turns", None) is not None


def users_thread() -> Caller:
    """This thread, or for a micro-batch the one that called `accumulate`."""
    caller: Caller = _this_thread.caller if in_a_group() else Caller()
    return caller


@contextmanager
def without_handing_over() -> Iterator[None]:
    """In the block, this thread's micro-batch runs on, and fetches what it needs for itself."""
    batch = _this_thread.turns.mine() if in_a_group() else MicroBatch(0)
    before, batch.hands_over = batch.hands_over, False
    try:
        yield
    finally:
        batch.hands_over = before
