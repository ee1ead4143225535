"""Cuts a call's arguments into slices of tokens, and joins the slices' results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from overspill._library.parameters.guard import Args, Kwargs

_PLAIN = (type(None), bool, int, float, str)


def token_shape(value: object) -> tuple[int, ...] | None:
    """The dimensions of hidden states that count tokens: the first two, or a matrix's rows."""
    if not _is_dense(value) or not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    return tuple(value.shape[: min(2, value.dim() - 1)]) or None


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


class TokenCall:
    """A call whose tensors all have one entry for each token, and whose other values are plain."""

    def __init__(self, values: dict[int | str, Any], shape: tuple[int, ...]) -> None:
        self.shape = shape
        #: The positions and keywords of the tensors.
        self.places = [place for place, value in values.items() if isinstance(value, Tensor)]
        self.tensors: list[Tensor] = [values[place] for place in self.places]
        self._values = values | dict.fromkeys(self.places)

    @staticmethod
    def of(args: Args, kwargs: Kwargs) -> TokenCall | None:
        """None for any other call, such as one with a cache or a tuple of rotary tables."""
        values: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        shape = token_shape(next(iter(values.values())))
        if shape is None:
            return None
        for value in values.values():
            by_token = _is_dense(value) and value.shape[: len(shape)] == shape
            if not by_token and type(value) not in _PLAIN:
                return None
        return TokenCall(values, shape)

    def form(self) -> object:
        """All that tells this call from another, besides the tokens and their number."""
        kinds = tuple((t.shape[len(self.shape) :], t.dtype) for t in self.tensors)
        autocast = torch.is_autocast_enabled(self.tensors[0].device.type)
        has_batch = tuple(size > 1 for size in self.shape[:-1])
        return tuple(self._values.items()), kinds, has_batch, autocast

    def take_tensors(self) -> list[Tensor]:
        """The call then no longer keeps them in memory."""
        tensors, self.tensors = self.tensors, []
        return tensors

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[Args, Kwargs]:
        values = self._values | dict(zip(self.places, tensors, strict=True))
        args = tuple(value for place, value in values.items() if isinstance(place, int))
        return args, {place: value for place, value in values.items() if isinstance(place, str)}

    def split(self, tensors: Sequence[Tensor], count: int) -> list[list[Tensor]]:
        """Each slice's tensors. The slices are of nearly one size, and ignore a batch's rows."""
        last = len(self.shape) - 1
        size, longer = divmod(math.prod(tensors[0].shape[: last + 1]), count)
        sizes = [size + (number < longer) for number in range(count)]
        flat = (t.flatten(0, 1).unsqueeze(0) if last else t for t in tensors)
        return list(map(list, zip(*(t.split(sizes, last) for t in flat), strict=True)))


def joined(results: list[Any], shape: tuple[int, ...]) -> Any:
    """The whole call's result. Each slice's is a tensor, or a tuple of tensors and Nones."""
    if results[0] is None and not any(results):
        return None
    if type(results[0]) is tuple:
        return tuple(joined(list(column), shape) for column in zip(*results, strict=True))
    whole = torch.cat(results, len(shape) - 1)
    return whole.view(*shape, *whole.shape[len(shape) :])
