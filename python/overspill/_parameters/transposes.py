"""Two parameters over one matrix, of which one is the other's transpose.

PEFT ties an embedding's adapter to the head's in this way. PyTorch gives each its own gradient and
moments, and both updates land in the shared memory. The engine holds two tensors, so it adds the
updates up after each step.
"""

from __future__ import annotations

import torch
from torch import Tensor

from overspill._core import Field
from overspill._parameters.held import Held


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
        #: For the first of each pair, its values before the step.
        self._before: dict[Held, Tensor] = {}
        self._sums: dict[Held, Tensor] = {}

    def before_step(self) -> None:
        self._before = {
            held: _values(held)
            for held in self._weights
            if (other := held.transpose) and held.id < other.id
            if held.trainable or other.trainable
        }

    def after_step(self) -> None:
        for held, before in list(self._before.items()):
            assert held.transpose is not None
            if held not in self._sums:
                self._sums[held] = _values(held) + (_values(held.transpose).T - before)
            held.store(self._sums[held].to(held.dtype))
            del self._before[held]
        self._sums.clear()

    def forget(self) -> None:
        self._before, self._sums = {}, {}


def _values(held: Held) -> Tensor:
    return held.read_field(Field.WEIGHT, torch.float32)
