"""Hands gradients to the engine, scales them and drops them."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from threading import get_ident

import torch
from torch import Tensor

from overspill import _core
from overspill._library.parameters.guard import Guard
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import current_stream
from overspill._library.passes.turns import Turns


def _as_the_engine_reads(held: Held, gradient: Tensor) -> Tensor:
    """Converts to the weight's dtype, device and layout, since the engine gets only an address."""
    if type(gradient) is not Tensor:
        gradient = gradient.clone() if isinstance(gradient, Guard) else gradient.detach()
    if gradient.layout is not torch.strided:
        gradient = gradient.detach().to_dense()
    wrapped = type(gradient).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wrapped or gradient.shape != held.meta.shape or gradient.is_meta or gradient.is_complex():
        raise _core.UsageError(
            f"The gradient of '{held.name}' is a {type(gradient).__name__} of {gradient.dtype} "
            f"{list(gradient.shape)} on {gradient.device}. Make its hook or autograd function "
            f"return a plain tensor of {held.dtype} {list(held.meta.shape)} on {held.device}."
        )
    alike = gradient.dtype is held.dtype and gradient.device == held.device
    if alike and gradient.is_contiguous() and not gradient.is_neg() and gradient.data_ptr():
        return gradient
    # Autograd's zeros may have no memory.
    return torch.empty_like(held.meta, device=held.device).copy_(gradient.detach())


class Gradients:
    def __init__(
        self,
        core: _core.Engine,
        device: torch.device,
        unit_sizes: list[int],
        weights: list[Held],
        turns: Turns,
    ) -> None:
        self._turns = turns
        self._weights = weights
        self._core = core
        self._device = device
        self._unit_sizes = unit_sizes
        # The engine works on whole units, so resets are batched. So are loose gradients, which
        # come one at a time from uses outside the unit's module.
        self._resets: dict[Held, bool] = {}
        self._factors: dict[Held, float] = {}
        self._resetter: int | None = None
        self._loose: dict[Held, Tensor] = {}
        #: The parameters whose gradients are partial, because the last backward pass failed.
        self.incomplete: set[Held] = set()
        #: The gradients that a step has consumed and nothing has zeroed. True if its optimizer was
        #: adopted: a script for PyTorch expects the next backward pass to add to those.
        self.consumed: dict[Held, bool] = {}
        #: How often each `grad` has been dropped or replaced.
        self.drops: Counter[Held] = Counter()
        self.closed = False

    def exists(self, held: Held) -> bool:
        return not (self.closed or self._resets.get(held)) and self._core.has_gradient(held.id)

    def is_defined(self, held: Held) -> bool:
        """Whether `grad` would be set in plain PyTorch, where a step does not consume it."""
        is_dropped = self.closed or self._resets.get(held)
        return not is_dropped and self._core.gradient_is_defined(held.id)

    def is_consumed(self, held: Held) -> bool:
        return held in self.consumed and (self.consumed[held] or not self.exists(held))

    def scale(self, held: Held, factor: float) -> None:
        """Only records the factor. One that is common to a whole unit then moves no bytes."""
        self._resetter = get_ident()
        self._factors[held] = factor * self._factors.get(held, 1)

    def reset(self, held: Held, *, drop: bool) -> None:
        """Only records the reset, so it needs no lock. `apply_resets` tells the engine."""
        if (batch := self._turns.mine()) and (batch.index > 0 or self._turns.has_gradients):
            self._turns.wait_until_alone("zero_grad")
        self._resetter = get_ident()
        self._resets[held] = drop or self._resets.get(held, False)
        self._factors.pop(held, None)
        self.consumed.pop(held, None)
        self.drops[held] += drop
        self.incomplete.discard(held)
        held.take_accumulated()  # A pass that was cut short may have left one there.

    def apply_own_resets(self) -> None:
        """Skips those of another thread, whose `zero_grad` may be half done on some ranks."""
        if self._resetter == get_ident():
            self.apply_resets()

    def apply_resets(self) -> None:
        """It also applies the factors."""
        if self._factors:
            factors, self._factors = self._factors, {}
            self._core.scale_gradients([held.id for held in factors], list(factors.values()))
        if not self._resets:
            return
        resets = self._resets.copy()
        for drop in (True, False):
            if ids := [held.id for held, dropped in resets.items() if dropped == drop]:
                self._core.zero_grad(ids, drop)
        for held in resets:  # Forget them last, so that an exception loses none.
            del self._resets[held]

    def submit(self, unit: int, gradients: dict[Held, Tensor], *, last: bool) -> None:
        self.submit_loose()
        self.apply_resets()
        # They are copied on the current stream, so PyTorch may free them as soon as this returns.
        dense = {held: _as_the_engine_reads(held, g) for held, g in gradients.items()}
        addresses = [0] * self._unit_sizes[unit]
        for held, gradient in dense.items():
            addresses[held.index] = gradient.data_ptr() or 1  # Empty tensors have no address.
        kind = _core.Submission.MORE_MAY_FOLLOW
        if self._turns.running:
            kind, self._turns.has_gradients = _core.Submission.HOLD, True
        kind = _core.Submission.LAST if last else kind
        self._core.submit(unit, addresses, current_stream(self._device), kind)

    def add_loose(self, held: Held, gradient: Tensor) -> None:
        """Takes a gradient from a use outside the unit's module."""
        if held in self._loose or any(other.unit != held.unit for other in self._loose):
            self.submit_loose()
        self._loose[held] = gradient

    def submit_loose(self) -> None:
        loose, self._loose = self._loose, {}
        if loose:
            self.submit(next(iter(loose)).unit, loose, last=False)

    def mark_incomplete(self) -> None:
        """Notes which parameters a failed backward pass has left a gradient in."""
        self._loose.clear()
        with suppress(_core.Error):  # An engine that has failed can still be closed.
            self.incomplete = {
                held for held in self._weights if held not in self._resets and self.exists(held)
            }
