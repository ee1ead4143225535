"""Which sequences each step of a run takes, and at what learning rate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from overspill._commands.data.sequences import Batch, Sequences, Whole
from overspill._commands.jobs.options import TrainOptions
from overspill._commands.runs.resume import Position
from overspill._library.api.engine import Engine


def micro_batches(
    data: Sequences, numbers: Sequence[int], engine: Engine, size: int
) -> Iterator[Batch]:
    """This rank's micro-batches of these sequences. Every rank gets the same number."""
    offset = engine.rank * size
    for first in range(offset, offset + len(numbers), engine.world_size * size):
        yield data.batch(numbers[first : first + size])


class Schedule:
    def __init__(
        self, options: TrainOptions, data: Sequences, position: Position, ranks: int
    ) -> None:
        self._options, self._data, self._position = options, data, position
        self.per_step: int = options.batch_size * ranks * options.accumulate
        #: Whether an epoch ends with a short step. Otherwise the next epoch fills that step.
        self._aligned = bool(options.epochs) or isinstance(data, Whole)
        epoch, place = divmod(position.sequences, data.count)
        left = 0
        if (epochs := (options.epochs or 1) - epoch) > 0:
            left = math.ceil((data.count - place) / self.per_step)
            left += (epochs - 1) * math.ceil(data.count / self.per_step)
        self.steps: int = options.steps or position.step + left

    def advance(self) -> list[int]:
        """Moves the position one step on, and returns that step's sequences."""
        position, count = self._position, self.per_step
        if self._aligned:
            count = min(count, self._data.count - position.sequences % self._data.count)
        position.step += 1
        position.sequences += count
        return self._data.shuffled(self._options.seed, position.sequences - count, count)

    def rate(self, step: int) -> float:
        """The learning rate for a step, counted from 1."""
        warmup = self._options.warmup_steps
        through = (step - 1 - warmup) / max(1, self.steps - warmup)
        cosine = (1 + math.cos(math.pi * through)) / 2
        decay = {"constant": 1, "linear": 1 - through, "cosine": cosine}[self._options.schedule]
        return float(self._options.lr * (step / warmup if step <= warmup else decay))
