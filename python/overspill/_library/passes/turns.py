"""Lets one thread at a time use an engine.

Note [Turns]
A turn lasts for a pass, for a call such as `step`, or for one operation outside both. Turns are
served in order, so evaluation cannot starve training. A hook may start a thread and join it, and
then that thread's turn would never come. So a waiter watches the holder, and gives up if the holder
sleeps outside the engine.

The queue changes only by single list operations. It needs no lock that Ctrl-C could leave taken,
and a finalizer on any thread may give a turn back.
"""

from __future__ import annotations

import queue
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from inspect import currentframe
from threading import get_ident
from types import FrameType

from overspill._core import UsageError

#: A thread that uses less than `_IDLE_SHARE` of a core for this long is taken to be waiting.
_WATCH_SECONDS = 1.0
_IDLE_SHARE = 0.01


def _is_ours(frame: FrameType) -> bool:
    name: str = frame.f_globals.get("__name__", "")
    return name.startswith("overspill.") and name != __name__


def _starts_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


class Caller:
    """The thread that makes this object, for others to watch."""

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
        """From the innermost call outwards. A generator would swallow a Ctrl-C as it closed."""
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
        innermost = next(iter(self.frames()), None)
        return innermost is not None and _is_ours(innermost)


class Turn:
    def __init__(self, purpose: str, frame: FrameType | None) -> None:
        self.caller = Caller()
        self.purpose = purpose
        #: The call that the turn belongs to, if one is known.
        self.frame = frame
        #: Whether a progress callback is being called, which may not use the engine.
        self.reporting = False
        #: A backward pass that is known to run for this turn, on whatever thread.
        self.task: int | None = None
        #: Wakes the waiter when the turn before it is given back.
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def is_abandoned(self) -> bool:
        """Whether its call has ended without giving it back, as after a second Ctrl-C."""
        frame = self.frame
        return frame is not None and frame not in self.caller.frames()


class Turns:
    """See Note [Turns]."""

    def __init__(self, timeout: float, count_operations: Callable[[], int]) -> None:
        self._timeout = timeout
        # A holder that rarely gets the GIL uses little of a core, yet makes progress.
        self._count_operations = count_operations
        self._queue: list[Turn] = []
        self._trainer = Caller()
        self._trainer_slept_at: float | None = None

    def current(self) -> Turn | None:
        try:
            return self._queue[0]
        except IndexError:
            return None

    def of_this_thread(self) -> Turn | None:
        ident = get_ident()
        for turn in self._queue[:]:
            if turn.caller.ident == ident:
                return turn
        return None

    def take(self, turn: Turn) -> None:
        """Waits for the turn. The caller must give it back even if this raises."""
        self._queue.append(turn)
        self.wait_for(turn)

    def take_from_holder(self, turn: Turn) -> None:
        """Jumps the queue, for a backward pass that the holder has started and waits for."""
        self._queue.insert(0, turn)

    def give_back(self, turn: Turn) -> None:
        with suppress(ValueError):
            self._queue.remove(turn)
        turn.frame = None
        if following := self.current():
            following.bell.put(None)

    def drop_abandoned(self) -> None:
        """Gives back the turns of this thread's calls that are over."""
        while (turn := self.of_this_thread()) and turn.is_abandoned():
            self.give_back(turn)

    def wait_for(self, turn: Turn) -> None:
        watched, since, sleeps = None, 0.0, 0
        while (holder := self.current()) is not turn and holder is not None:
            if holder is not watched:
                watched, since, sleeps = holder, time.monotonic(), 0
            before, operations = holder.caller.cpu_seconds(), self._count_operations()
            with suppress(queue.Empty):
                turn.bell.get(timeout=_WATCH_SECONDS)
                continue
            if holder.is_abandoned():
                self.give_back(holder)
            if holder is not self.current():
                continue
            busy = (
                holder.caller.has_worked_since(before)
                or self._count_operations() != operations
                or holder.caller.waits_in_engine()
            )
            # One look is not enough: the whole process may have been stopped.
            sleeps = 0 if busy else sleeps + 1
            if sleeps == 2 or time.monotonic() - since > self._timeout:
                state = "is itself waiting, perhaps for this one" if sleeps else "has not finished"
                raise UsageError(
                    f"Another thread is in {holder.purpose} of this model and {state}, so "
                    f"{turn.purpose} cannot run now. Try again afterwards, and do not wait in a "
                    "module, hook or callback for a thread that uses the model."
                )

    def note_trainer(self) -> None:
        self._trainer, self._trainer_slept_at = Caller(), None

    def require_no_other_trainer(self, purpose: str) -> None:
        """Guards calls that all ranks make, which two threads could order differently on each."""
        trainer = self._trainer
        before = trainer.cpu_seconds()
        if trainer.ident == get_ident() or before is None:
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
