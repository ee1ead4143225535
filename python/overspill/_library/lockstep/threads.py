"""The threads that micro-batches run on, and what they take over from their caller."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils import _python_dispatch

from overspill._library.activations.saved_tensors import current_hooks

_Jobs = queue.SimpleQueue[Callable[[], None] | None]


class Threads:
    """They last as long as the engine, since cuDNN and OpenMP keep plans and pools by thread."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._jobs: list[_Jobs] = []
        self._stop = weakref.finalize(self, _stop, self._jobs)
        self._stop.atexit = False

    def reserve(self, count: int) -> None:
        while len(self._jobs) < count:
            jobs = _Jobs()
            name = f"overspill micro-batch {len(self._jobs)}"
            thread = threading.Thread(target=_serve, args=(jobs,), name=name, daemon=True)
            thread.start()
            self._jobs.append(jobs)
            self._threads.append(thread)

    def start(self, index: int, job: Callable[[], None]) -> None:
        self._jobs[index].put(job)

    def close(self, *, wait: bool) -> None:
        self._stop()
        for thread in self._threads if wait else ():
            thread.join()


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # It would keep the model and its engine alive.


def _stop(queues: list[_Jobs]) -> None:
    for jobs in queues:
        jobs.put(None)


class ThreadSettings:
    """What PyTorch keeps for each thread, as the thread that made this object has it."""

    def __init__(self, device: torch.device) -> None:
        self._inference = torch.is_inference_mode_enabled()
        self._grad = torch.is_grad_enabled()
        self._autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", device.type}
            if torch.is_autocast_enabled(kind)
        }
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._threads = torch.get_num_threads()
        self._hooks = current_hooks()
        self._function_modes = torch.overrides._get_current_function_mode_stack()
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
        self._gpu: tuple[int, torch.cuda.Stream] | None = None
        if device.type == "cuda":
            self._gpu = torch.cuda.current_device(), torch.cuda.current_stream(device)

    @contextmanager
    def applied(self) -> Iterator[None]:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if self._gpu:
            torch.cuda.set_stream(self._gpu[1])
            torch.cuda.set_device(self._gpu[0])
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))  # It resets the next two.
            stack.enter_context(torch.set_grad_enabled(self._grad))
            # A GPU has one autograd thread, and a micro-batch that waited there would block all.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._caches_casts))
            if self._hooks:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*self._hooks))
            # The caller has entered these modes, and entering one again could reset its state.
            for mode in self._function_modes:
                torch.overrides._push_mode(mode)
                stack.callback(torch.overrides._pop_mode)
            for mode in self._dispatch_modes:
                _python_dispatch._push_mode(mode)
                stack.callback(_python_dispatch._pop_mode)
            yield
