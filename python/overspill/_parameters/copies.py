"""Copies of weights, for kernels that take addresses. A slot may be refilled while they run."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from overspill._core import UsageError
from overspill._parameters.guard import Geometry, Guard
from overspill._parameters.held import Held


@dataclass
class _Copy:
    values: Tensor
    #: The module call, or else the backward pass, whose end frees it.
    owner: object
    #: In backward, the last node of the graph that asked for it.
    node: object = None


class KernelCopies:
    """Keeps one copy of each view until its unit's call ends, so stored addresses stay valid."""

    def __init__(self) -> None:
        self._copies: dict[tuple[Held, Geometry], _Copy] = {}

    def get(self, held: Held, geometry: Geometry, owner: object) -> Tensor:
        node = torch._C._current_autograd_node()
        latest = next(reversed(self._copies.values()), None)
        if latest is not None and latest.node is not node:
            # Backward has moved on. This is the only sign that it has left a frozen unit.
            self._copies = {
                key: copy
                for key, copy in self._copies.items()
                if copy.owner is not owner or copy.node is node or key[0].unit == held.unit
            }
        copy = self._copies.pop((held, geometry), None)
        copy = self._copies[held, geometry] = copy or _Copy(_copy_of(held, geometry), owner)
        copy.node = node
        return copy.values

    def refresh(self, held: Held, whole: Tensor) -> None:
        """Updates the copies of a weight that has been edited."""
        for (other, geometry), copy in self._copies.items():
            if other is held:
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


def _copy_of(held: Held, geometry: Geometry) -> Tensor:
    with torch.inference_mode(False):  # Or `refresh` could not write to it.
        values = Guard(held, geometry).clone()
    strides = zip(geometry.shape, geometry.strides, values.stride(), strict=True)
    if any(size > 1 and wanted != made for size, wanted, made in strides):
        raise UsageError(
            f"A kernel wants the address of a view of '{held.name}' that has gaps. Give it the "
            "view's contiguous()."
        )
    return values
