"""Packs one parameter's optimizer state into the room of the engine's moments.

A *layout* is the state with a marker in place of each tensor. Every rank keeps it. The marker has
the tensor's offset in the room, or for a tiny tensor the values themselves.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overspill._core import ConfigError
from overspill._library.parameters.held import Held
from overspill._support.tensors import bytes_of

State = dict[Any, Any]
Layout = dict[Any, Any]

#: The one key of a marker. Checkpoints store it.
_MARKER = "overspill.tensor"
#: What a layout may hold itself of the tensors that do not fit the room.
_SPARE_BYTES = 1024
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copies the containers. A marker counts as a leaf."""
    if isinstance(value, dict) and _MARKER not in value:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is deque:
        return deque((map_leaves(function, item) for item in value), value.maxlen)
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def pack(state: State, held: Held, shape: torch.Size) -> tuple[Layout, dict[int, Tensor]]:
    """The layout for a parameter of this shape, and the tensors of the room by their offsets."""
    tensors = {id(leaf): leaf for leaf in leaves(state) if isinstance(leaf, Tensor)}
    room = 4 * held.moments * shape.numel()
    offsets: dict[int, int] = {}
    end = spare = 0
    for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].nbytes):
        offset = math.ceil(end / tensor.itemsize) * tensor.itemsize
        if tensor.numel() > 1 and offset + tensor.nbytes <= room:
            offsets[key], end = offset, offset + tensor.nbytes
        else:
            spare += tensor.nbytes
    if spare > _SPARE_BYTES:
        raise no_room(held, (end + spare) / max(1, shape.numel()))

    def marked(leaf: Any) -> Any:
        if isinstance(leaf, PLAIN):
            return leaf
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            raise ConfigError(
                f"The optimizer's state for '{held.name}' has a {type(leaf).__name__} that the "
                "engine cannot store. Keep dense tensors, numbers, strings, lists and dicts there."
            )
        # None stands for the parameter's shape, which differs once its experts are split.
        size = None if leaf.shape == shape else tuple(leaf.shape)
        place = offsets[id(leaf)] if id(leaf) in offsets else leaf.detach().to("cpu", copy=True)
        return {_MARKER: (size, leaf.dtype, leaf.is_cpu and leaf.dim() == 0, place)}

    return map_leaves(marked, state), {offset: tensors[key] for key, offset in offsets.items()}


def no_room(held: Held, needed: float) -> ConfigError:
    remedy = (
        "Set algorithm=adamw, which has room for 8"
        if held.moments == 1
        else "No plan has more, so turn off an option that adds state, such as amsgrad, or choose "
        "another optimizer"
    )
    if held.moments == 0:
        remedy = "Leave the setting moments out, since compact moments are only for Adam and AdamW"
    return ConfigError(
        f"The optimizer's state for '{held.name}' takes {needed:.3g} bytes a parameter, and the "
        f"plan has room for {4 * held.moments}. {remedy}."
    )


def bytes_used(layout: Layout, shape: torch.Size) -> int:
    ends = [0]
    for leaf in leaves(layout):
        if isinstance(leaf, dict):
            size, dtype, _, place = leaf[_MARKER]
            if isinstance(place, int):
                ends.append(place + math.prod(shape if size is None else size) * dtype.itemsize)
    return max(ends)


def joined(tensors: dict[int, Tensor], device: torch.device, old: Tensor | None = None) -> Tensor:
    """The bytes of the room. They are `old` itself if the tensors are still views of it."""
    size = max((offset + tensor.nbytes for offset, tensor in tensors.items()), default=0)
    if old is not None and len(old) == size:
        start = old.data_ptr()
        if all(t.is_contiguous() and t.data_ptr() == start + at for at, t in tensors.items()):
            return old
    room = torch.zeros(size, dtype=torch.uint8, device=device)
    for offset, tensor in tensors.items():
        room[offset : offset + tensor.nbytes] = bytes_of(tensor.detach().contiguous())
    return room


def unpack(layout: Layout, room: Tensor, shape: torch.Size) -> State:
    """The state, with views of `room` and on its device. Scalars of the CPU stay there."""

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, dict):
            return leaf
        size, dtype, stays_on_cpu, place = leaf[_MARKER]
        if not isinstance(place, int):
            return place.to("cpu" if stays_on_cpu or room.is_meta else room.device, copy=True)
        size = shape if size is None else size
        return room[place : place + math.prod(size) * dtype.itemsize].view(dtype).view(size)

    state: State = map_leaves(value, layout)
    return state
