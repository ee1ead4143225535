"""Admits passes and calls of the engine one at a time, and cleans up after one that failed."""

from __future__ import annotations

from collections.abc import Callable
from inspect import currentframe
from threading import get_ident
from types import FrameType
from typing import NamedTuple, TypeVar

from torch import Tensor

from overspill import _core
from overspill._library.parameters.buffers import FollowedBuffers
from overspill._library.parameters.leases import Leases, current_stream
from overspill._library.parameters.lent import LentWeights
from overspill._library.passes.backward import Backward, graph_task, in_backward, in_transform
from overspill._library.passes.calls import Call, CallStack, Scope
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.lock import Caller, EngineLock, Ticket
from overspill._library.passes.turns import Turns, users_thread
from overspill._support.interrupts import let_ctrl_c_end_waits, with_cleanup

_Result = TypeVar("_Result")


class Paused(NamedTuple):
    """The open passes of a micro-batch that waits for its turn."""

    calls: list[Call]
    backward: Backward | None
    tickets: list[Ticket]


class Passes:
    """`calls` and `backward` are the state of the open pass. See Note [The engine lock]."""

    def __init__(
        self,
        core: _core.Engine,
        lock: EngineLock,
        leases: Leases,
        lent: LentWeights,
        gradients: Gradients,
        buffers: FollowedBuffers,
        turns: Turns,
    ) -> None:
        self._core = core
        self._ranks = core.plan.ranks
        self._lock = lock
        self._leases = leases
        self._lent = lent
        self._gradients = gradients
        self.buffers = buffers
        self.turns = turns
        self.calls = CallStack(lent)
        self.backward: Backward | None = None

    @property
    def active(self) -> bool:
        """Whether this thread is inside a pass."""
        return in_backward() or (bool(self.calls) and self.has_lock())

    @property
    def reporting(self) -> bool:
        """Whether a progress callback is running. The C++ engine is locked meanwhile."""
        holder = self._lock.holder()
        return holder is not None and holder.reporting

    def has_lock(self) -> bool:
        """Whether this thread holds the lock. Call it only outside backward."""
        holder = self._lock.holder()
        return holder is not None and holder.caller.ident == get_ident() and self.backward is None

    def exclusively(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        """Runs the work under the lock. `purpose` names it in errors."""
        scope = Scope()

        def locked() -> _Result:
            if in_backward():
                self.join_backward()
            else:
                self._lock.drop_abandoned()
                self.open(scope, purpose, currentframe())
            return work()

        return with_cleanup(locked, lambda: self.close(scope))

    def with_all_ranks(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        """As `exclusively`, for work that every rank must do in the same order."""
        if self._ranks > 1 and not in_backward() and not self.has_lock():
            self._lock.require_no_other_trainer(purpose, users_thread())
        self.turns.wait_for_collective()
        return self.exclusively(purpose, work)

    def query(self, work: Callable[[], _Result]) -> _Result:
        """Runs work that needs no lock. It still waits while a progress callback runs."""
        return self.exclusively("a query", work) if self.reporting else work()

    def reporting_to(self, progress: Callable[[int, int], None]) -> Callable[[int, int], None]:
        """Wraps the holder's progress callback, so that a use of the engine from it raises."""
        holder = self._lock.holder()
        assert holder is not None

        def report(done: int, total: int) -> None:
            holder.reporting = True
            progress(done, total)

        return report

    def run_backward(self, loss: Tensor) -> None:
        """Runs backward while this thread holds the lock. On a GPU, autograd's thread runs it."""
        holder = self._lock.holder()
        assert holder is not None
        with loss.register_hook(lambda _: setattr(holder, "task", graph_task())):
            loss.backward()
        self.exclusively("the end of a step", lambda: None)

    def release_memory(self) -> None:
        """Gives up all leases, before the engine closes."""
        self._lent.clear()
        self._leases.release()

    def open(self, scope: Scope, purpose: str, frame: FrameType | None) -> None:
        """Acquires the lock, unless an outer scope has. Backward calls `join_backward` instead."""
        lock = self._lock
        ticket = lock.of_this_thread()
        if ticket and (backward := self.backward) and ticket is backward.ticket:
            lock.release(ticket)  # This thread has left that pass, so the pass has failed.
            ticket = lock.of_this_thread()
        if ticket is None:
            scope.ticket = Ticket(purpose, frame)
            lock.acquire(scope.ticket)
            let_ctrl_c_end_waits()
            self._clear_failed_pass(calls=True)
        else:
            ticket.require_no_callback()
            if not self.has_lock():
                lock.wait_for(ticket)
                self._clear_failed_pass(calls=False)

    def close(self, scope: Scope) -> None:
        if scope.ticket is not None:
            self._lock.release(scope.ticket)

    def pause(self, group: Scope) -> Paused:
        """Sets the running micro-batch's passes aside. `group` holds the lock for all of them."""
        assert group.ticket is not None
        paused = Paused(self.calls[:], self.backward, self._lock.set_aside(group.ticket))
        self.calls.clear()
        self.backward = None
        return paused

    def resume(self, group: Scope, caller: Caller, paused: Paused) -> None:
        """Makes this thread the holder of the group's ticket, and opens its passes again."""
        assert group.ticket is not None
        group.ticket.caller = caller
        for ticket in reversed(paused.tickets):
            self._lock.acquire_from_holder(ticket)
        self.calls[:], self.backward = paused.calls, paused.backward

    def join_backward(self) -> None:
        """Adds autograd's running task to the open backward pass, or opens a pass for it."""
        task, running = graph_task(), self.backward
        if running is not None and task in running.tasks:
            running.threads.add(get_ident())
            return
        self._lock.drop_abandoned()
        new = Backward(self._lock)
        if running is not None and running.can_adopt(new):
            running.follow(task, self._finish_backward)
            return
        try:
            holder = self._lock.holder()
            ended = running is not None and holder is running.ticket
            if nested := holder is not None and not ended and new.is_started_by(holder, task):
                assert holder is not None
                holder.require_no_callback()
                self._lock.acquire_from_holder(new.ticket)
            else:
                self._lock.acquire(new.ticket)
            self._clear_failed_pass(calls=not nested)
            self.backward = new
            self._gradients.apply_resets()
            new.follow(task, self._finish_backward)
        except BaseException:
            self._lock.release(new.ticket)
            raise

    def _finish_backward(self) -> None:
        self._gradients.submit_loose()
        self._lent.take_back(self.backward)
        self._leases.release()
        if self.turns.running:  # The ranks meet once, at the end of the group.
            self.turns.end_backward()
            self._core.fence(current_stream(self._leases.device))
        else:
            self._core.end_backward(current_stream(self._leases.device))
            if not in_transform():  # It would wrap the tensors that are sent.
                self.buffers.follow_rank_0()
        self.backward = None

    def _clear_failed_pass(self, *, calls: bool) -> None:
        if calls and self.calls:
            self.calls.unwind(0, self.backward)
        if self.backward is not None:
            self._lent.take_back(self.backward)
            self._leases.release()
            self._gradients.mark_incomplete()
            self.backward = None
