"""Sums a weight's gradients over several uses in fp32. Autograd would round every sum to bf16."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

#: Elements of a gradient that a CPU adds at once, since it first copies them to fp32.
_ADDED_AT_ONCE = 1 << 18


def total_of(weight: Tensor) -> Tensor:
    """Stands for the weight, and gives it the sum of its terms once all of them have run."""
    total: Tensor = _Total.apply(weight)
    return total


def term_of(total: Tensor) -> Tensor:
    """Stands for the weight in one use."""
    term: Tensor = _Term.apply(total, total.grad_fn)
    return term


def stand_in(weight: Tensor) -> Tensor:
    """An alias with the weight's attributes. It is no leaf, so it is not a `Parameter`."""
    alias = weight.detach()
    alias.__dict__ = attributes = weight.__dict__.copy()
    attributes.pop("_is_param", None)
    return alias


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.total = None
        return stand_in(weight)

    @staticmethod
    def backward(ctx: Any, others: Tensor | None) -> Tensor | None:
        total: Tensor | None = ctx.total
        ctx.total = None
        if total is None or others is None:
            return others if total is None else total  # Autograd rounds it to the weight's dtype.
        return total + others


class _Term(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, total: Tensor, owner: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.owner = owner
        return stand_in(total)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None or gradient.is_sparse or torch.is_grad_enabled():
            return gradient, None  # Autograd sums these, as it does for a second derivative.
        owner = ctx.owner
        if owner.total is None:
            owner.total = torch.zeros(gradient.shape, dtype=torch.float32, device=gradient.device)
        if not gradient.is_cpu or gradient.numel() <= _ADDED_AT_ONCE:
            owner.total.add_(gradient)
            return None, None
        step = max(1, _ADDED_AT_ONCE * len(gradient) // gradient.numel())
        for part, term in zip(owner.total.split(step), gradient.split(step), strict=True):
            part.add_(term)
        return None, None
