"""Lets one thread at a time use an engine.

Note [The engine lock]
A thread holds the lock for a pass, for a call such as `step`, or for one operation outside both.
It is a ticket lock: waiters are served in order, so evaluation cannot starve training.

A `threading.Lock` with a deadline would not do, for two reasons:
- A hook may start a thread that uses the model, and join it. That deadlock must end in seconds,
  yet a healthy holder may compute or compile for minutes. So a waiter reads the holder's CPU clock
  and innermost frame, and gives up only if the holder sleeps outside the engine.
- An exception can skip the release, and autograd releases from a finalizer on any thread. So the
  queue changes only by single list operations, and anyone may drop a ticket whose frame has ended.
"""

from __future__ import annotations

import queue
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from inspect import currentframe
from threading import get_ident
from types import FrameType

from overspill._core import UsageError

#: A thread that uses less than `_IDLE_SHARE` of a core for this long counts as asleep.
_WATCH_SECONDS = 1.0
_IDLE_SHARE = 0.01


def _starts_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


class Caller:
    """Lets other threads watch the thread that made this object."""

    def __init__(self) -> None:
        self.ident = get_ident()
        self._clock = time.pthread_getcpuclockid(self.ident)

    def cpu_seconds(self) -> float | None:
        """None once the thread has ended."""
        try:
            return time.clock_gettime(self._clock)
        except OSError:
            return None

    def has_worked_since(self, seconds: float | None) -> bool:
        now = self.cpu_seconds()
        return now is not None and now - (seconds or 0) > _IDLE_SHARE * _WATCH_SECONDS

    def frames(self) -> list[FrameType]:
        """The stack, innermost first. A generator could swallow an exception as it closed."""
        mine = self.ident == get_ident()
        frame = currentframe() if mine else sys._current_frames().get(self.ident)
        if mine and frame is not None:
            frame = frame.f_back  # With this call's own frame, the list would refer to itself.
        frames = []
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        return frames

    def backward_frame(self) -> FrameType | None:
        """The outermost call of backward. Autograd's own threads run passes without one."""
        return next(filter(_starts_backward, reversed(self.frames())), None)

    def waits_in_engine(self) -> bool:
        """Whether the innermost frame is this package's. A wait for the lock does not count."""
        frames = self.frames()
        module: str = frames[0].f_globals.get("__name__", "") if frames else ""
        return module.startswith("overspill.") and module != __name__


class Ticket:
    """One request for the lock. `purpose` names it in errors."""

    def __init__(self, purpose: str, frame: FrameType | None) -> None:
        self.caller = Caller()
        self.purpose = purpose
        #: The frame that will release the ticket, if it is known.
        self.frame = frame
        #: Whether the holder calls a progress callback, which may not use the engine.
        self.reporting = False
        #: The autograd task that the holder has started, which may run on another thread.
        self.task: int | None = None
        #: Gets an item when this ticket reaches the front of the queue.
        self.wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()

    def is_abandoned(self) -> bool:
        """Whether its frame has ended without releasing it, as after a second Ctrl-C."""
        frame = self.frame
        return frame is not None and frame not in self.caller.frames()

    def require_no_callback(self) -> None:
        if self.reporting:
            raise UsageError(
                "The engine and the model cannot be used from a progress callback. Use them once "
                f"{self.purpose} has returned."
            )


_LOCKS: weakref.WeakSet[EngineLock] = weakref.WeakSet()


class EngineLock:
    """See Note [The engine lock]."""

    def __init__(self, timeout: float, count_operations: Callable[[], int]) -> None:
        self._timeout = timeout
        # A holder that rarely gets the GIL uses little of a core, yet makes progress.
        self._count_operations = count_operations
        self._queue: list[Ticket] = []
        self._trainer = Caller()
        self._trainer_slept_at: float | None = None
        _LOCKS.add(self)

    def holder(self) -> Ticket | None:
        try:
            return self._queue[0]
        except IndexError:
            return None

    def of_this_thread(self) -> Ticket | None:
        ident = get_ident()
        for ticket in self._queue[:]:
            if ticket.caller.ident == ident:
                return ticket
        return None

    def thread_holds_another(self) -> bool:
        """Whether this thread holds another engine's lock."""
        return any(lock is not self and lock.of_this_thread() for lock in list(_LOCKS))

    def set_aside(self, holder: Ticket) -> list[Ticket]:
        """Removes the tickets that were acquired from the holder, newest first."""
        ahead = self._queue[: self._queue.index(holder)]
        for ticket in ahead:
            with suppress(ValueError):
                self._queue.remove(ticket)
        return ahead

    def acquire(self, ticket: Ticket) -> None:
        """The caller must release the ticket even if this raises."""
        self._queue.append(ticket)
        self.wait_for(ticket)

    def acquire_from_holder(self, ticket: Ticket) -> None:
        """Jumps the queue, for a backward pass that the holder has started and waits for."""
        self._queue.insert(0, ticket)

    def release(self, ticket: Ticket) -> None:
        with suppress(ValueError):
            self._queue.remove(ticket)
        ticket.frame = None
        if following := self.holder():
            following.wakeup.put(None)

    def drop_abandoned(self) -> None:
        """Releases the tickets of this thread's calls that have ended."""
        while (ticket := self.of_this_thread()) and ticket.is_abandoned():
            self.release(ticket)

    def wait_for(self, ticket: Ticket) -> None:
        watched, since, sleeps = None, 0.0, 0
        while (holder := self.holder()) is not ticket and holder is not None:
            if holder is not watched:
                watched, since, sleeps = holder, time.monotonic(), 0
            before, operations = holder.caller.cpu_seconds(), self._count_operations()
            with suppress(queue.Empty):
                ticket.wakeup.get(timeout=_WATCH_SECONDS)
                continue
            if holder.is_abandoned():
                self.release(holder)
            if holder is not self.holder():
                continue
            busy = (
                holder.caller.has_worked_since(before)
                or self._count_operations() != operations
                or holder.caller.waits_in_engine()
            )
            # One idle second proves nothing, since the whole process may have been stopped.
            sleeps = 0 if busy else sleeps + 1
            if sleeps == 2 or time.monotonic() - since > self._timeout:
                state = "is itself waiting, perhaps for this one" if sleeps else "has not finished"
                raise UsageError(
                    f"Another thread is in {holder.purpose} of this model and {state}, so "
                    f"{ticket.purpose} cannot run now. Try again afterwards, and do not wait in a "
                    "module, hook or callback for a thread that uses the model."
                )

    def note_trainer(self, thread: Caller) -> None:
        """Records the thread that clips and steps."""
        self._trainer, self._trainer_slept_at = thread, None

    def require_no_other_trainer(self, purpose: str, thread: Caller) -> None:
        """Refuses a collective call while another thread trains.

        The two threads could get the lock in a different order on each rank.
        """
        trainer = self._trainer
        before = trainer.cpu_seconds()
        if trainer.ident == thread.ident or before is None:
            return

        def in_a_pass() -> bool:
            return trainer.waits_in_engine() or trainer.backward_frame() is not None

        if not in_a_pass() and trainer.has_worked_since(self._trainer_slept_at):
            time.sleep(_WATCH_SECONDS)
        if in_a_pass() or trainer.has_worked_since(before):
            raise UsageError(
                f"All ranks must reach {purpose} in the same order, so it cannot run beside the "
                "thread that trains. Call it from that thread, between steps."
            )
        self._trainer_slept_at = before
