"""One step of training, as `train` and `compare` take it, and an evaluation."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from overspill._autograd.compiling import compile_blocks
from overspill._data.sequences import Batch
from overspill._engine import Engine
from overspill._optimizer import AdamW
from overspill._training.loss import same_random_state, summed_loss


def prepare(model: Any, *, compiles: bool = False) -> None:
    model.train()
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    if compiles:
        compile_blocks(model)


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    model.eval()
    try:
        with same_random_state():
            yield
    finally:
        model.train()


def _loss(engine: Engine, model: Any, batch: Batch, *, own_terms: bool) -> Tensor:
    moved: dict[str, Any] = {
        name: tensor.to(engine.device) for name, tensor in vars(batch).items() if tensor is not None
    }
    # A router's loss over no tokens at all would be 0 / 0.
    return summed_loss(engine, model, **moved, own_terms=own_terms and batch.tokens > 0)


def take_step(
    engine: Engine, model: Any, optimizer: AdamW, batches: list[Batch], max_grad_norm: float
) -> tuple[float, float]:
    """Returns the mean loss of all ranks' tokens, and the gradient's norm before clipping."""
    tokens = engine._core.mean(sum(batch.learned for batch in batches)) or 1
    total = torch.zeros((), device=engine.device)
    for number, batch in enumerate(batches, 1):
        loss = _loss(engine, model, batch, own_terms=True) / tokens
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


def has_finite_gradients(engine: Engine, model: Any, optimizer: AdamW, batch: Batch) -> bool:
    """Whether a step on this batch would be taken. It changes nothing."""
    with same_random_state():
        _loss(engine, model, batch, own_terms=True).backward()
    norm = engine.clip_grad_norm_(1)
    optimizer.zero_grad()
    return bool(norm.isfinite())


def mean_loss(engine: Engine, model: Any, batches: Iterable[Batch]) -> float:
    """Over all ranks' learned tokens. A router's loss is left out, since batches change it."""
    total, tokens = 0.0, 0
    with evaluating(model), torch.no_grad():
        for batch in batches:
            total += float(_loss(engine, model, batch, own_terms=False))
            tokens += batch.learned
    return engine._core.mean(total) / (engine._core.mean(tokens) or 1)
