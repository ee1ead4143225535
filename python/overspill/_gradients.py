"""Hands gradients to the engine, and drops them."""

from __future__ import annotations

from contextlib import suppress
from threading import get_ident

import torch
from torch import Tensor

from overspill import _core
from overspill._guard import Guard
from overspill._held import Held
from overspill._leases import current_stream


def _as_the_engine_reads(home: Held, gradient: Tensor) -> Tensor:
    """The engine gets only an address, and takes the rest from the weight."""
    if type(gradient) is not Tensor:
        gradient = gradient.clone() if isinstance(gradient, Guard) else gradient.detach()
    if gradient.layout is not torch.strided:
        gradient = gradient.detach().to_dense()
    wrapped = type(gradient).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wrapped or gradient.shape != home.meta.shape or gradient.is_meta or gradient.is_complex():
        raise _core.UsageError(
            f"The gradient of '{home.name}' is a {type(gradient).__name__} of {gradient.dtype} "
            f"{list(gradient.shape)} on {gradient.device}. Make its hook or autograd function "
            f"return a plain tensor of {home.dtype} {list(home.meta.shape)} on {home.device}."
        )
    alike = gradient.dtype is home.dtype and gradient.device == home.device
    if alike and gradient.is_contiguous() and not gradient.is_neg() and gradient.data_ptr():
        return gradient
    # Autograd's zeros may have no memory.
    return torch.empty_like(home.meta, device=home.device).copy_(gradient.detach())


class Gradients:
    def __init__(self, core: _core.Engine, device: torch.device, unit_sizes: list[int]) -> None:
        self._core = core
        self._device = device
        self._unit_sizes = unit_sizes
        # Both are batched, since the engine works on whole units.
        self._resets: dict[Held, bool] = {}
        self._resetter: int | None = None
        self._loose: dict[Held, Tensor] = {}
        #: Those with only a part of the last backward pass's gradient.
        self.torn: set[Held] = set()
        self.closed = False

    def exists(self, home: Held) -> bool:
        return not (self.closed or self._resets.get(home)) and self._core.has_gradient(home.id)

    def reset(self, home: Held, *, drop: bool) -> None:
        """It needs no turn, since it only takes a note."""
        self._resetter = get_ident()
        self._resets[home] = drop or self._resets.get(home, False)
        self.torn.discard(home)
        home.take_accumulated()  # A pass that was cut short may have left one there.

    def apply_own_resets(self) -> None:
        """Another thread may be half way through `zero_grad`, and all ranks must batch alike."""
        if self._resetter == get_ident():
            self.apply_resets()

    def apply_resets(self) -> None:
        if not self._resets:
            return
        resets = self._resets.copy()
        for drop in (True, False):
            if ids := [home.id for home, dropped in resets.items() if dropped == drop]:
                self._core.zero_grad(ids, drop)
        for home in resets:  # Only now, so that Ctrl-C loses none.
            del self._resets[home]

    def submit(self, unit: int, gradients: dict[Held, Tensor], *, last: bool) -> None:
        self.submit_loose()
        self.apply_resets()
        # They are copied on the current stream, so PyTorch may free them as soon as this returns.
        dense = {home: _as_the_engine_reads(home, g) for home, g in gradients.items()}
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
        with suppress(_core.Error):  # An engine that has failed can still be closed.
            self.torn = {home for home in homes if home not in self._resets and self.exists(home)}
