"""The optimizer that the setting `algorithm` selects."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, Protocol

import torch
from torch import Tensor

from overspill._library.api.engine import AdamW, Engine
from overspill._library.api.weights import Held


class Optimizer(Protocol):
    """The calls of `overspill.AdamW` that a run makes."""

    param_groups: list[dict[str, Any]]
    grad_norm: float | None

    def step(self) -> Any: ...
    def backward_and_step(self, loss: Tensor) -> None: ...
    def zero_grad(self) -> None: ...


def optimizer_for(
    engine: Engine,
    algorithm: str,
    groups: list[dict[str, Any]],
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> Optimizer:
    if algorithm == "adamw":
        return AdamW(groups, lr, betas, eps, weight_decay)
    if algorithm == "sgd":
        sgd = torch.optim.SGD(groups, lr, momentum=betas[0], weight_decay=weight_decay)
        return _Together(engine, [sgd])

    def part(*, of_matrices: bool) -> list[dict[str, Any]]:
        return [
            group | {"params": [p for p in group["params"] if _is_for_muon(p) == of_matrices]}
            for group in groups
        ]

    # This scaling gives Muon's updates the size of AdamW's, so that one rate serves both.
    settings = {"lr": lr, "weight_decay": weight_decay, "adjust_lr_fn": "match_rms_adamw"}
    adamw = torch.optim.AdamW(part(of_matrices=False), lr, betas, eps, weight_decay)
    return _Together(engine, [Muon(part(of_matrices=True), settings), adamw])


def _is_for_muon(parameter: Tensor) -> bool:
    held = Held.of(parameter)
    return held is not None and held.is_block_matrix


class Muon(torch.optim.Optimizer):
    """Runs PyTorch's Muon on each matrix, also on those of a stack of experts, which it refuses."""

    updates_rows_apart = True

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for stack in group["params"]:
                if stack.grad is not None:
                    self._update(stack, {name: group[name] for name in self.defaults})

    def _update(self, stack: Any, settings: dict[str, Any]) -> None:
        if not (state := self.state[stack]):
            state["momentum_buffer"] = torch.zeros_like(stack)
        arrays = stack.detach(), stack.grad, state["momentum_buffer"]
        matrices = (array.view(-1, *stack.shape[-2:]) for array in arrays)
        buffers = {}
        for weight, gradient, buffer in zip(*matrices, strict=True):
            weight.grad, buffers[weight] = gradient, {"momentum_buffer": buffer}
        stock = torch.optim.Muon(list(buffers), **settings)
        stock.state = defaultdict(dict, buffers)
        stock.step()


class _Together:
    """Adopted optimizers that step as one. Like `overspill.AdamW`, they need no `zero_grad`."""

    def __init__(self, engine: Engine, optimizers: list[Any]) -> None:
        self._engine = engine
        self._parts = [
            engine.adopt(optimizer)
            for optimizer in optimizers
            if any(p.requires_grad for group in optimizer.param_groups for p in group["params"])
        ]
        self.param_groups = [group for part in self._parts for group in part.param_groups]
        self.grad_norm: float | None = None

    def step(self) -> None:
        try:
            self.grad_norm = float(self._engine.clip_grad_norm_(math.inf))
            first, *others = self._parts
            first.step()  # It skips if any gradient of the engine is not finite.
            for other in () if first.step_was_skipped else others:
                other.step()
        finally:
            self.zero_grad()

    def backward_and_step(self, loss: Tensor) -> None:
        first, *others = self._parts
        if others or not hasattr(first, "backward_and_step"):
            loss.backward()
            self.step()
        else:
            first.backward_and_step(loss)
            self.grad_norm = first.grad_norm

    def zero_grad(self) -> None:
        for part in self._parts:
            part.zero_grad()
