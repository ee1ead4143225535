"""Copies of weights, for kernels that take addresses. A slot could be refilled under those."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from overspill._core import UsageError
from overspill._guard import Geometry, Guard
from overspill._held import Held


@dataclass
class _Copy:
    values: Tensor
    #: The module call, or else the backward pass, whose end frees it.
    owner: object
    #: In backward, the last node of the graph that asked for it.
    node: object = None


class KernelCopies:
    """One for each view, kept until the unit's call ends, so that tables of addresses stay true."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Held, Geometry], _Copy] = {}

    def get(self, home: Held, geometry: Geometry, owner: object) -> Tensor:
        node = torch._C._current_autograd_node()
        latest = next(reversed(self._copies.values()), None)
        if latest is not None and latest.node is not node:
            # Nothing else marks the end of a frozen unit in backward.
            self._copies = {
                key: copy
                for key, copy in self._copies.items()
                if copy.owner is not owner or copy.node is node or key[0].unit == home.unit
            }
        copy = self._copies.pop((home, geometry), None)
        copy = self._copies[home, geometry] = copy or _Copy(_copy_of(home, geometry), owner)
        copy.node = node
        return copy.values

    def refresh(self, home: Held, whole: Tensor) -> None:
        """After an edit."""
        for (other, geometry), copy in self._copies.items():
            if other is home:
                copy.values.copy_(geometry.within(whole))

    def free(self, owner: object, unit: int | None = None) -> None:
        if self._copies:
            self._copies = {
                key: copy
                for key, copy in self._copies.items()
                if copy.owner is not owner or unit not in (None, key[0].unit)
            }

    def clear(self) -> None:
        self._copies = {}


def _copy_of(home: Held, geometry: Geometry) -> Tensor:
    with torch.inference_mode(False):  # Or `refresh` could not write to it.
        values = Guard(home, geometry).clone()
    strides = zip(geometry.shape, geometry.strides, values.stride(), strict=True)
    if any(size > 1 and wanted != made for size, wanted, made in strides):
        raise UsageError(
            f"A kernel wants the address of a view of '{home.name}' that has gaps. Give it the "
            "view's contiguous()."
        )
    return values
