"""Weights that have been neither read nor initialised yet.

Each records where its values come from, and its later edits. So transformers' own loading and PEFT
run unchanged, and no weight is in memory before the engine has a place for it.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from overspill._core import ConfigError
from overspill._library.parameters.guard import (
    Args,
    Backing,
    Geometry,
    Guard,
    Kwargs,
    Loan,
    become,
    guards_in,
    map_tensors,
    written_arguments,
)
from overspill._support.tensors import DTYPES

_aten = torch.ops.aten
_COPIES = (_aten._to_copy.default, _aten.clone.default)

#: The operations with which loaders convert a file's tensors to a model's.
_CONVERSIONS = (*_COPIES, _aten.cat.default, _aten.stack.default, _aten.constant_pad_nd.default)

#: Gives `count` elements from `first` on.
RangeReader = Callable[[int, int], Tensor]


@dataclass(frozen=True)
class _Edit:
    func: OpOverload
    target: Geometry
    args: Args
    kwargs: Kwargs
    seed: int

    def apply(self, values: Tensor) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            args, kwargs = map_tensors(lambda t: realise(t).cpu(), (self.args, self.kwargs))
            self.func(self.target.within(values), *args, **kwargs)


class Pending(Backing):
    """Records each edit in place with a seed, and replays them when the values are needed."""

    def __init__(
        self,
        name: str,
        like: Tensor,
        *,
        make: Callable[[], Tensor] | None = None,
        read_range: RangeReader | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(name, like.shape, like.dtype, device or torch.device("cpu"))
        self._make = make
        self._read_range = read_range
        self._edits: tuple[_Edit, ...] = ()
        #: The values, once something has asked for their address.
        self.addressed: Tensor | None = None
        #: The file or seed that the values come from. Equal origins mean equal values.
        self.origin: str | None = None

    @property
    def read_range(self) -> RangeReader | None:
        return None if self._edits else self._read_range

    def read(self) -> Tensor:
        with torch.no_grad():
            if self._read_range:
                values = self._read_range(0, self.meta.numel()).view(self.meta.shape)
            elif self._make:
                values = self._make().cpu().contiguous()
            else:
                unset = torch.nan if self.dtype.is_floating_point else 0
                values = torch.full_like(self.meta, unset, device="cpu")
            for edit in self._edits:
                edit.apply(values)
            return values.to(self.device)

    def read_checked(self, name: str) -> Tensor:
        values = self.read()
        if self._read_range or self._make or not values.numel():
            return values
        if not self._edits or (values.max() if self.dtype in DTYPES else values).isnan().any():
            raise ConfigError(
                f"'{name}' has no value: the model's _init_weights does not set all of it. "
                "Initialise it before offload."
            )
        return values

    def write(self, values: Tensor) -> None:
        self._make, self._read_range, self._edits = values.clone, None, ()
        self.origin = None

    def lend(self, guards: list[Guard], loan: Loan) -> None:
        values = self.read()
        loan.values |= {id(g): g.geometry.within(values) for g in guards if g.backing is self}

    def assign(self, guard: Guard, value: Tensor) -> None:
        become(guard, value.detach())

    def real_view(self, geometry: Geometry) -> Tensor:
        with torch.inference_mode(False):
            values = self.read()
            self.addressed = values if self.addressed is None else self.addressed.copy_(values)
        return geometry.within(self.addressed, int(self.addressed.storage_offset()))

    def duplicate(self, guard: Guard) -> Tensor:
        return _snapshot(guard)

    def postpone(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if not all(isinstance(guard.backing, Pending) for guard in guards_in((args, kwargs))):
            return NotImplemented
        if func in _CONVERSIONS:
            return self._convert(func, map_tensors(_snapshot, args), kwargs)
        written = written_arguments(func, args, kwargs)
        simple = len(written) == 1 and written[0] is args[0] and isinstance(args[0], Guard)
        if not simple or kwargs.get("generator") is not None:
            return NotImplemented
        # A dry run raises for bad shapes now, and not when the edit is replayed.
        func(*map_tensors(_on_meta, args), **map_tensors(_on_meta, kwargs))
        random = torch.Tag.nondeterministic_seeded in func.tags
        seed = int(torch.randint(2**62, (), device="cpu")) if random else 0
        rest, options = map_tensors(_snapshot, (args[1:], kwargs))
        self._edits += (_Edit(func, args[0].geometry, rest, options, seed),)
        self.origin = None
        return args[0]

    def _convert(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Guard:
        shape_only = {key: value for key, value in kwargs.items() if key in ("dtype", "dim")}
        like = func(*map_tensors(_on_meta, args), **shape_only)
        device = kwargs.get("device") or self.device

        def make() -> Tensor:
            result: Tensor = func(*map_tensors(lambda t: realise(t).cpu(), args), **shape_only)
            return result

        read_range: RangeReader | None = None
        if func in _COPIES and _keeps_order(args[0].geometry) and (inner := self.read_range):

            def read_range(first: int, count: int) -> Tensor:
                return read_view(inner, args[0].geometry, first, count).to(like.dtype)

        result = Pending(self.name, like, make=make, read_range=read_range, device=device)
        result.origin = self.origin if isinstance(args[0], Guard) else None
        return Guard(result)


def read_view(read: RangeReader, view: Geometry, first: int, count: int) -> Tensor:
    """Gives a range of a view's elements, and reads only the rows that the range touches."""
    shape, strides, offset = view
    if not count or torch.empty_strided(shape, strides, device="meta").is_contiguous():
        return read(offset + first, count)
    row = math.prod(shape[1:])
    top, bottom = first // row, (first + count - 1) // row
    offset, first = offset + top * strides[0], first - top * row
    if top == bottom:
        return read_view(read, Geometry(shape[1:], strides[1:], offset), first, count)
    shape = (bottom - top + 1, *shape[1:])
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return read(offset, span).as_strided(shape, strides).contiguous().view(-1)[first:][:count]


def _keeps_order(view: Geometry) -> bool:
    """False for a transpose, where every range of the view spans most of the array."""
    strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def realise(tensor: Tensor) -> Tensor:
    """The tensor's values, in memory."""
    return tensor.geometry.within(tensor.backing.read()) if isinstance(tensor, Guard) else tensor


def deferred(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Guard:
    """The function's result, computed only when it is read. It must run on the meta device too."""
    like = function(*map_tensors(_on_meta, args), **map_tensors(_on_meta, kwargs))

    def make() -> Tensor:
        return function(*map_tensors(realise, args), **map_tensors(realise, kwargs)).detach()

    return Guard(Pending(function.__name__, like, make=make))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _snapshot(tensor: Tensor) -> Tensor:
    """A copy that later edits of the tensor do not change."""
    if isinstance(tensor, Guard):
        backing = copy.copy(tensor.backing)
        if isinstance(backing, Pending):
            backing.addressed = None
        return Guard(backing, tensor.geometry)
    return tensor.detach().clone()
