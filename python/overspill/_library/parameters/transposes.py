"""Two parameters over one matrix, of which one is the other's transpose.

PEFT ties an embedding's adapter to the head's in this way. PyTorch gives each its own gradient and
moments, and both updates land in the shared memory. The engine holds two tensors, so `Transposes`
adds the two updates after each step, and `Held.store` writes an edit of either to both.
"""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

from overspill._core import ConfigError, Field
from overspill._library.parameters.guard import Guard
from overspill._library.parameters.held import Held


def transposed_pairs(model: nn.Module) -> dict[str, str]:
    """The names of parameters that are each other's transpose. Other sharing is refused."""
    parameters = dict(model.named_parameters())
    spans = sorted((p.data_ptr(), p.nbytes, name) for name, p in parameters.items() if _is_dense(p))
    pairs: dict[str, str] = {}
    for (start, size, name), (next_start, _, other) in itertools.pairwise(spans):
        if next_start >= start + size:
            continue
        if name in pairs or not _are_transposes(parameters[name], parameters[other]):
            raise ConfigError(
                f"'{name}' and '{other}' share memory but are two parameters. To tie them, assign "
                "one parameter to both places."
            )
        pairs |= {name: other, other: name}
    return pairs


def tie_transposes(weights: list[Held], pairs: dict[str, str]) -> None:
    by_name = {held.name: held for held in weights}
    for name, other in pairs.items():
        by_name[name].transpose = by_name[other]


def _is_dense(parameter: Tensor) -> bool:
    """Whether it fills one range of memory, in any order."""
    if isinstance(parameter, Guard) or not parameter.data_ptr():
        return False
    order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    return parameter.detach().permute(order).is_contiguous()


def _are_transposes(first: Tensor, second: Tensor) -> bool:
    return (
        first.dim() == 2
        and (first.data_ptr(), first.dtype) == (second.data_ptr(), second.dtype)
        and (first.shape, first.stride()) == (second.shape[::-1], second.stride()[::-1])
    )


class Transposes:
    """Every rank makes the same calls. Each call can be repeated after an exception."""

    def __init__(self, weights: list[Held]) -> None:
        self._weights = weights
        #: For the first weight of each pair in the running step, the new values once known.
        self._sums: dict[Held, Tensor | None] = {}

    def before_step(self) -> None:
        for held in self._weights:
            other = held.transpose
            if other and held.id < other.id and (held.trainable or other.trainable):
                self._sums[held] = None
                held.before_step = _values(held)

    def after_step(self) -> None:
        for held, total in list(self._sums.items()):
            if held.transpose and held.before_step is not None:  # Else an edit has set both.
                if total is None:
                    update = _values(held.transpose).T - held.before_step
                    total = self._sums[held] = _values(held) + update
                held.store(total.to(held.dtype))
        self.forget()

    def forget(self) -> None:
        self._sums.clear()


def _values(held: Held) -> Tensor:
    return held.read_field(Field.WEIGHT, torch.float32)
