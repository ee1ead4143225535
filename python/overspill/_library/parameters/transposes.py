"""Two parameters over one matrix, of which one is the other's transpose.

PEFT ties an embedding's adapter to the head's in this way. PyTorch gives each its own gradient and
moments, and both updates land in the shared memory. The engine holds two tensors, so it adds the
updates up after each step.
"""

from __future__ import annotations

import torch
from torch import Tensor

from overspill._core import Field
from overspill._library.parameters.held import Held


def are_transposes(first: Tensor, second: Tensor) -> bool:
    return (
        first.dim() == 2
        and (first.data_ptr(), first.dtype) == (second.data_ptr(), second.dtype)
        and (first.shape, first.stride()) == (second.shape[::-1], second.stride()[::-1])
    )


class Transposes:
    """Every rank makes the same calls. Each can be repeated after Ctrl-C."""

    def __init__(self, weights: list[Held]) -> None:
        self._weights = weights
        #: By the first of each pair in the running step, the result once it is known.
        self._sums: dict[Held, Tensor | None] = {}

    def before_step(self) -> None:
        for held in self._weights:
            other = held.transpose
            if other and held.id < other.id and (held.trainable or other.trainable):
                self._sums[held] = None
                held.before_step = _values(held)

    def after_step(self) -> None:
        for held, total in list(self._sums.items()):
            if held.transpose and held.before_step is not None:  # An edit since has set both.
                if total is None:
                    update = _values(held.transpose).T - held.before_step
                    total = self._sums[held] = _values(held) + update
                held.store(total.to(held.dtype))
        self.forget()

    def forget(self) -> None:
        self._sums.clear()


def _values(held: Held) -> Tensor:
    return held.read_field(Field.WEIGHT, torch.float32)
