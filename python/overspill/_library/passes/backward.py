"""One backward pass, from its first use of the engine until it ends or fails."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from threading import get_ident

import torch

from overspill._library.passes.lock import EngineLock, Ticket
from overspill._support.interrupts import with_cleanup

#: Autograd's number for the backward task that this thread is running, or -1.
graph_task: Callable[[], int] = torch._C._current_graph_task_id


def in_transform() -> bool:
    """Whether one of `torch.func`'s transforms is running."""
    return torch._C._are_functorch_transforms_active()


def in_backward() -> bool:
    return graph_task() != -1


class Backward:
    """One pass may span several of autograd's tasks.

    Reentrant checkpointing starts one task inside another, and a GPU's autograd thread alternates
    between the tasks of all callers.
    """

    def __init__(self, lock: EngineLock) -> None:
        self._lock = lock
        self.ticket = Ticket("a backward pass", None)
        self.ticket.frame = self.ticket.caller.backward_frame()
        self.tasks: set[int] = set()
        self.threads = {get_ident()}
        self._failed = False

    def can_adopt(self, new: Backward) -> bool:
        """Whether the new task runs inside this pass, where waiting for the lock would deadlock."""
        running = bool(self.tasks) and self._lock.holder() is self.ticket
        return running and (new.ticket.frame is None or get_ident() in self.threads)

    def is_started_by(self, holder: Ticket, task: int) -> bool:
        if holder.caller.ident == get_ident() or holder.task == task:
            return True
        return self.ticket.frame is None and holder.caller.backward_frame() is not None

    def follow(self, task: int, finish: Callable[[], None]) -> None:
        """Calls `finish` at the end of the last task, unless one has failed."""

        def conclude() -> None:
            self.tasks.discard(task)
            if not self.tasks and not self._failed:
                finish()

        def end() -> None:
            with_cleanup(conclude, lambda: self._leave(task))
            dropped.detach()

        # After an exception, autograd drops its callbacks without calling them. That can be late
        # and on its own thread, so the finalizer only releases the lock. The next holder cleans up.
        dropped = weakref.finalize(end, self._leave, task)
        dropped.atexit = False
        torch.autograd.Variable._execution_engine.queue_callback(end)
        self.tasks.add(task)

    def _leave(self, task: int) -> None:
        self._failed |= task in self.tasks
        self.tasks.discard(task)
        if not self.tasks:
            self._lock.release(self.ticket)
