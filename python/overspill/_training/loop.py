"""One step of training, as `train` and `compare` take it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from overspill._engine import Engine
from overspill._optimizer import AdamW
from overspill._training.corpus import IGNORED
from overspill._training.loss import summed_loss


def prepare(model: Any) -> None:
    model.train()
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})


def take_step(
    engine: Engine,
    model: Any,
    optimizer: AdamW,
    batches: list[tuple[Tensor, Tensor]],
    max_grad_norm: float,
) -> tuple[float, float]:
    """Returns the mean loss of all ranks' tokens, and the gradient's norm before clipping."""
    tokens = engine._core.mean(sum(int((targets != IGNORED).sum()) for _, targets in batches)) or 1
    total = torch.zeros((), device=engine.device)
    for number, (inputs, targets) in enumerate(batches, 1):
        loss = (
            summed_loss(engine, model, inputs.to(engine.device), targets.to(engine.device)) / tokens
        )
        total += loss.detach()
        if number == len(batches) and max_grad_norm == 0:
            optimizer.backward_and_step(loss)
        else:
            loss.backward()
    norm = optimizer.grad_norm or 0.0
    if max_grad_norm > 0:
        norm = float(engine.clip_grad_norm_(max_grad_norm))
        optimizer.step()
    return engine._core.mean(float(total)), norm
