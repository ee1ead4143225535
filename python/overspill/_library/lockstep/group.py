"""Runs one group of micro-batches, from the caller's request until all of them have returned.

The caller only waits. Python raises KeyboardInterrupt in the main thread alone, so Ctrl-C cannot
land inside a hand-over: the running micro-batch hears of it at its next use of a weight.
"""

from __future__ import annotations

import contextvars
import functools
import threading
import time
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from overspill import _core
from overspill._library.lockstep.own_state import Changes, ModuleAttributes, RandomStates
from overspill._library.lockstep.threads import Threads, ThreadSettings
from overspill._library.parameters.leases import current_stream
from overspill._library.passes.calls import Scope
from overspill._library.passes.lock import Caller
from overspill._library.passes.parts import Parts
from overspill._library.passes.passes import Paused
from overspill._library.passes.turns import Ended, MicroBatch

#: Objects and the names of their attributes that each micro-batch has to itself.
OwnAttributes = Sequence[tuple[object, str]]

#: A signal that reaches another thread does not wake the caller.
_POLL_SECONDS = 0.05


class _Waiting(NamedTuple):
    passes: Paused
    changes: Changes
    attributes: list[Any]


class Group:
    def __init__(
        self,
        parts: Parts,
        threads: Threads,
        model: nn.Module,
        blocks: Sequence[nn.Module | None],
        jobs: Sequence[Callable[[], Any]],
        own: OwnAttributes,
    ) -> None:
        """`blocks` has, for each unit, the split block that it is a part of."""
        self._parts = parts
        self._blocks = blocks
        #: The split block in which the running micro-batch's turn began, and its progress then.
        self._began_in: tuple[nn.Module | None, object] | None = None
        self._turns = parts.turns
        self._threads = threads
        self._model = model
        self._jobs = jobs
        self._own = own
        self._settings = ThreadSettings(parts.device)
        self._users_thread = Caller()
        self._context = contextvars.copy_context()
        self._batches = [MicroBatch(index) for index in range(len(jobs))]
        self._results: list[Any] = [None] * len(jobs)
        self._left: dict[int, Changes] = {}
        self._scope = Scope()
        self._caller: Caller | None = None
        self._failures: list[BaseException] = []
        self._has_started = self._has_turns = False
        self._done = threading.Event()

    def run(self, timeout: float) -> list[Any]:
        self._threads.reserve(len(self._jobs))
        try:
            self._threads.start(0, self._begin)
            self._await_end(timeout)
        except _Stuck:
            raise self._stuck(timeout) from None
        except BaseException as error:
            self._fail(error)
            # After a second Ctrl-C the group ends by itself, and holds the lock until then.
            if self._has_started:
                with suppress(_Stuck):
                    self._await_end(timeout)
            self._failures.clear()
            raise
        if self._failures:
            try:
                raise self._failures[0]
            finally:
                self._failures.clear()  # Its frames refer to this group, and hold activations.
        return self._results

    def hand_over(self, batch: MicroBatch) -> None:
        self._parts.gradients.submit_loose()
        place = self._block_of(batch), batch.progress()
        self._began_in = place if place == self._began_in else None
        if (following := self._turns.next_to_run()) is batch:
            return
        self._random.take(batch.index)
        attributes = [getattr(owner, name) for owner, name in self._own]
        changes = self._modules.take(place[0] if self._began_in else None)
        waiting = _Waiting(self._parts.passes.pause(self._scope), changes, attributes)
        caller = self._caller
        self._wake(following)
        batch.wakeup.get()
        self._resume(batch, caller, waiting.passes)
        self._began_in = place
        self._modules.put_back(waiting.changes)
        for (owner, name), value in zip(self._own, waiting.attributes, strict=True):
            setattr(owner, name, value)

    def _block_of(self, batch: MicroBatch) -> nn.Module | None:
        units = batch.waits_for if isinstance(batch.waits_for, Set) else ()
        blocks = {self._blocks[unit] for unit in units}
        return blocks.pop() if len(blocks) == 1 else None

    def _await_end(self, timeout: float) -> None:
        watched, seconds, since = None, None, time.monotonic()
        while not self._done.wait(_POLL_SECONDS):
            caller = self._caller
            if caller is None or caller is not watched or caller.has_worked_since(seconds):
                watched, since = caller, time.monotonic()
                seconds = caller.cpu_seconds() if caller else None
            elif time.monotonic() - since > timeout and not caller.waits_in_engine():
                raise _Stuck

    def _stuck(self, timeout: float) -> Exception:
        error = _core.UsageError(
            f"A micro-batch has waited for {timeout:g} s, perhaps for a lock that another one "
            "holds. Only one runs at a time, so hold no lock across a pass, or set lockstep=1."
        )
        self._fail(error)
        return error

    def _fail(self, error: BaseException) -> None:
        self._failures.append(error)
        if self._has_turns:
            self._turns.has_failed = True

    def _begin(self) -> None:
        self._has_started = True
        try:
            self._parts.passes.open(self._scope, "accumulate", None)
            self._modules = ModuleAttributes(self._model)
            self._random = RandomStates(self._parts.device, len(self._jobs))
            self._turns.begin(self._batches, self)
        except BaseException as error:
            self._fail(error)
            self._parts.passes.close(self._scope)
            self._done.set()
            return
        self._has_turns = True
        if self._failures:
            self._turns.has_failed = True
        self._run(self._batches[0])

    def _wake(self, batch: MicroBatch) -> None:
        if batch.ident is None:
            self._threads.start(batch.index, functools.partial(self._run, batch))
        else:
            batch.wakeup.put(None)

    def _resume(self, batch: MicroBatch, caller: Caller | None, passes: Paused) -> None:
        self._caller = caller or Caller()
        self._parts.passes.resume(self._scope, self._caller, passes)
        self._turns.running, self._began_in = batch, None
        self._random.put_back(batch.index)

    def _run(self, batch: MicroBatch) -> None:
        """Whatever fails, another micro-batch runs next, or the caller does."""

        def run_job() -> None:
            self._resume(batch, None, Paused([], None, []))
            with self._settings.applied(), self._turns.running_as(batch, self._users_thread):
                if not self._turns.has_failed:
                    self._results[batch.index] = self._context.copy().run(self._jobs[batch.index])

        def leave() -> None:
            self._parts.passes.exclusively("accumulate", lambda: None)  # It clears a failed pass.
            self._random.take(batch.index)
            self._left[batch.index] = self._modules.take()

        self._attempt(run_job)
        self._attempt(leave)
        self._turns.live.remove(batch)
        if self._turns.live:
            self._wake(self._turns.next_to_run())
            return
        for work in (self._keep_state, self._end_passes, self._note_failure):
            self._attempt(work)
        self._has_turns, self._turns.running = False, None
        self._turns.begin([], None)
        self._parts.passes.close(self._scope)
        self._done.set()

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Ended:
            pass
        except BaseException as error:
            self._fail(error)

    def _keep_state(self) -> None:
        self._random.keep()
        self._modules.keep([self._left[index] for index in sorted(self._left)])

    def _end_passes(self) -> None:
        parts = self._parts
        with self._settings.applied():
            parts.leases.release()
            parts.core.submit_held()
            self._attempt(lambda: self._turns.meet_ranks(None))
            if self._turns.ranks_have_parted:
                self._fail(_core.RankError("Another rank failed on its batch."))
                parts.core.barrier()  # A rank that heard of it early still had a sum to submit.
            elif any(batch.backwards for batch in self._batches):
                parts.passes.buffers.follow_rank_0()
            parts.core.fence(current_stream(parts.device))

    def _note_failure(self) -> None:
        if self._failures and (self._turns.has_gradients or self._turns.ranks_have_parted):
            self._parts.gradients.mark_incomplete()


class _Stuck(Exception):
    """The running micro-batch has slept for the whole timeout."""
