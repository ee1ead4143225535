"""Hands gradients to the engine, and drops them."""

from __future__ import annotations

import torch
from torch import Tensor

from overspill import _core
from overspill._held import Held
from overspill._leases import current_stream


def _dense(gradient: Tensor) -> Tensor:
    if gradient.layout is torch.strided and gradient.is_contiguous() and not gradient.is_neg():
        return gradient
    return gradient.detach().to_dense().contiguous().resolve_neg()


class Gradients:
    def __init__(self, core: _core.Engine, device: torch.device, unit_sizes: list[int]) -> None:
        self._core = core
        self._device = device
        self._unit_sizes = unit_sizes
        # Both are batched, since the engine works on whole units.
        self._resets: dict[Held, bool] = {}
        self._loose: dict[Held, Tensor] = {}
        #: Those with only a part of the last backward pass's gradient.
        self.torn: set[Held] = set()
        self.closed = False

    def exists(self, home: Held) -> bool:
        return not (self.closed or self._resets.get(home)) and self._core.has_gradient(home.id)

    def reset(self, home: Held, *, drop: bool) -> None:
        self._resets[home] = drop or self._resets.get(home, False)
        self.torn.discard(home)

    def apply_resets(self) -> None:
        if not self._resets:
            return
        resets, self._resets = self._resets, {}
        for drop in (True, False):
            if ids := [home.id for home, dropped in resets.items() if dropped == drop]:
                self._core.zero_grad(ids, drop)

    def submit(self, unit: int, gradients: dict[Held, Tensor], *, last: bool) -> None:
        self.submit_loose()
        self.apply_resets()
        # They are copied on the current stream, so PyTorch may free them as soon as this returns.
        dense = {home: _dense(gradient) for home, gradient in gradients.items()}
        addresses = [0] * self._unit_sizes[unit]
        for home, gradient in dense.items():
            addresses[home.index] = gradient.data_ptr() or 1  # Empty tensors have no address.
        self._core.submit(unit, addresses, current_stream(self._device), last)

    def add_loose(self, home: Held, gradient: Tensor) -> None:
        """Takes a gradient from a use outside the unit's module."""
        if home in self._loose or any(other.unit != home.unit for other in self._loose):
            self.submit_loose()
        self._loose[home] = gradient

    def submit_loose(self) -> None:
        loose, self._loose = self._loose, {}
        if loose:
            self.submit(next(iter(loose)).unit, loose, last=False)

    def tear(self, homes: list[Held]) -> None:
        self._loose.clear()
        self.torn = {home for home in homes if self.exists(home)}
