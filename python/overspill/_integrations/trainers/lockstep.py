"""Makes the Trainer's loops run their micro-batches in lockstep. See Note [Lockstep].

The stock loops stay. When one asks for the first batch of a group, the whole group runs, and the
later calls return the results that it has left.
"""

from __future__ import annotations

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from overspill._library.api.engine import Engine
from overspill._library.api.trainers import accumulate, group_size, try_lockstep

#: TRL's online trainers count their micro-batches, and choose each one's rows by that count.
_COUNT, _SECONDS = "_step", "_current_train_step_time"

#: A longer list is a dataset, whose rows a trial does not change.
_LONGEST_SEARCHED = 64

#: For each engine, the methods of its trainer that have had their trial.
_tried: weakref.WeakKeyDictionary[Engine, set[str]] = weakref.WeakKeyDictionary()


class _SharedCalls:
    """Stands in for `training_step` or `prediction_step`, and knows the batches that come next."""

    def __init__(self, trainer: Any, name: str, flag: tuple[object, str]) -> None:
        """`flag` is the attribute by which the loop marks its last batch."""
        self._trainer = trainer
        self._name = name
        self._method = getattr(trainer, name)
        self._trains = name == "training_step"
        self._flag = flag
        self._upcoming: deque[tuple[Any, bool]] = deque()
        self._results: deque[tuple[Any, Any]] = deque()
        self._is_running = False

    def expect(self, batches: list[Any], flags: list[bool]) -> None:
        self._upcoming, self._results = deque(zip(batches, flags, strict=True)), deque()

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def call(batch: Any) -> Any:
            return self._method(model, batch, *args, **kwargs)

        if not self._is_running and not self._results and _is_next(inputs, self._upcoming):
            self._is_running, flag = True, getattr(*self._flag)
            try:
                self._run_group(call)
            finally:
                self._is_running = False
                setattr(*self._flag, flag)
        return self._results.popleft()[1] if _is_next(inputs, self._results) else call(inputs)

    def _run_group(self, call: Callable[[Any], Any]) -> None:
        engine = self._trainer.engine
        tried = _tried.setdefault(engine, set())
        if len(self._upcoming) > 1 and self._name not in tried:
            self._try(call)
            tried.add(self._name)
        count = min(group_size(engine), len(self._upcoming))
        group = [self._upcoming.popleft() for _ in range(count)]
        if count > 1:
            results = accumulate(engine, self._runner(call, group), range(count), self._own())
            self._results.extend(zip((batch for batch, _ in group), results, strict=True))

    def _try(self, call: Callable[[Any], Any]) -> None:
        # Neither is marked as the last, or a subclass might take its step in the trial.
        pair = [(self._upcoming[index][0], False) for index in (0, 1)]
        runners = []

        def run(index: int) -> Any:
            if index == 0:  # A trainer may take the labels out of its batch.
                runners.append(self._runner(call, copy.deepcopy(pair)))
            return runners[-1](index)

        try_lockstep(
            self._trainer.engine,
            run,
            trains=self._trains,
            undoing=lambda: _restoring(self._trainer, self._trainer.state),
            own=self._own(),
        )

    def _own(self) -> list[tuple[object, str]]:
        names = [name for name in (_COUNT, _SECONDS) if name in vars(self._trainer)]
        return [self._flag, *((self._trainer, name) for name in names if self._counts())]

    def _counts(self) -> bool:
        return self._trains and {_COUNT, "_buffered_inputs"} <= vars(self._trainer).keys()

    def _runner(
        self, call: Callable[[Any], Any], group: list[tuple[Any, bool]]
    ) -> Callable[[int], Any]:
        returned = {-1}

        def run(index: int) -> Any:
            batch, flag = group[index]
            setattr(*self._flag, flag)
            if self._counts() and index - 1 not in returned:  # It will count itself at its end.
                vars(self._trainer)[_COUNT] += 1
            result = call(batch)
            returned.add(index)
            return result

        return run


def _is_next(inputs: Any, queue: deque[tuple[Any, Any]]) -> bool:
    return bool(queue) and queue[0][0] is inputs


@contextmanager
def sharing_training_steps(trainer: Any) -> Iterator[None]:
    flag = trainer.accelerator.gradient_state, "sync_gradients"
    calls, take_batches = _SharedCalls(trainer, "training_step", flag), trainer.get_batch_samples

    def get_batch_samples(*args: Any, **kwargs: Any) -> Any:
        batches, items = take_batches(*args, **kwargs)
        calls.expect(batches, [number == len(batches) for number in range(1, len(batches) + 1)])
        return batches, items

    with _overriding(trainer, training_step=calls, get_batch_samples=get_batch_samples):
        yield


@contextmanager
def sharing_prediction_steps(trainer: Any, loader: Any) -> Iterator[Any]:
    """Yields the loader that the evaluation loop must read."""
    calls = _SharedCalls(trainer, "prediction_step", (loader, "end_of_dataloader"))
    with _overriding(trainer, prediction_step=calls):
        yield _ReadingAhead(loader, calls, group_size(trainer.engine))
    trainer.callback_handler.eval_dataloader = loader


class _ReadingAhead:
    """Reads a group at a time from one of accelerate's loaders.

    `gather_for_metrics` drops the padding of the batch that the loader calls its last, and only
    until the loader's iterator ends. So each batch is yielded with the loader's flag as it was.
    """

    def __init__(self, loader: Any, calls: _SharedCalls, count: int) -> None:
        self._loader, self._calls, self._count = loader, calls, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches, flags = [], []
        for batch in self._loader:
            batches.append(batch)
            flags.append(self._loader.end_of_dataloader)
            if len(batches) == self._count or flags[-1]:
                yield from self._announced(batches, flags)
                batches, flags = [], []
        yield from self._announced(batches, flags)

    def _announced(self, batches: list[Any], flags: list[bool]) -> Iterator[Any]:
        self._calls.expect(batches, flags)
        for batch, self._loader.end_of_dataloader in zip(batches, flags, strict=True):
            yield batch


@contextmanager
def _overriding(trainer: Any, **methods: Any) -> Iterator[None]:
    """On the instance, since a user's subclass may come before the mixin."""
    before = {name: vars(trainer)[name] for name in methods if name in vars(trainer)}
    try:
        vars(trainer).update(methods)
        yield
    finally:
        for name in methods:
            vars(trainer).pop(name, None)
        vars(trainer).update(before)


@contextmanager
def _restoring(*owners: object) -> Iterator[None]:
    """Undoes changes to the owners' attributes and to the containers in them, such as metrics."""
    copies: dict[int, tuple[Any, Any]] = {}
    found: list[Any] = [vars(owner) for owner in owners]
    while found:
        container = found.pop()
        if isinstance(container, dict | list | set | deque) and id(container) not in copies:
            is_dict = isinstance(container, dict)
            contents = dict(container) if is_dict else list(container)
            copies[id(container)] = container, contents
            if not is_dict and len(contents) > _LONGEST_SEARCHED:
                continue
            found += contents.values() if isinstance(contents, dict) else contents
    try:
        yield
    finally:
        for container, contents in copies.values():
            with suppress(Exception):  # It is read-only, as a model's output is.
                _refill(container, contents)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        container.update(contents)
        return
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(contents)
