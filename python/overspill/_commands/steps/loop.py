"""One step of training, as `train` and `compare` take it, and an evaluation."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._commands.data.sequences import Batch, batch_of
from overspill._commands.steps.loss import same_random_state, summed_loss
from overspill._library.api.engine import AdamW, Engine, compile_blocks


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


@contextmanager
def _failing_together(engine: Engine, catch_up: Callable[[], object] = tuple) -> Iterator[None]:
    """If the block raises on one rank, it raises on all, so that they can still save together.

    `catch_up` makes the calls that the other ranks wait for in the block.
    """
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the batch's activations.
        with suppress(Exception):
            if engine.world_size > 1:
                catch_up()
                engine.mean(True)
        raise
    if engine.mean(False):
        raise _core.RankError("Another rank failed on its batch.")


def take_step(
    engine: Engine, model: Any, optimizer: AdamW, batches: list[Batch], max_grad_norm: float
) -> tuple[float, float]:
    """Returns the mean loss of all ranks' tokens, and the gradient's norm before clipping.

    A norm that is not finite means a skipped step. Without clipping, only some shards skip it.
    """
    tokens = engine.mean(sum(batch.learned for batch in batches)) or 1
    total = torch.zeros((), device=engine.device)

    def backward_of_padding() -> None:
        _loss(engine, model, batch_of([[]]), own_terms=False).backward()

    for number, batch in enumerate(batches, 1):
        steps_in_backward = number == len(batches) and max_grad_norm == 0
        with _failing_together(engine, tuple if steps_in_backward else backward_of_padding):
            loss = _loss(engine, model, batch, own_terms=True) / tokens
            total += loss.detach()
            if not steps_in_backward:
                loss.backward()
    norm = math.nan
    with suppress(_core.NonFiniteError):  # The engine stays usable, and the caller counts these.
        if max_grad_norm > 0:
            norm = float(engine.clip_grad_norm_(max_grad_norm))
            optimizer.step()
        else:
            optimizer.backward_and_step(loss)
            norm = optimizer.grad_norm or 0.0
    return engine.mean(float(total)), norm


def has_finite_gradients(engine: Engine, model: Any, optimizer: AdamW, batch: Batch) -> bool:
    """Whether a step on this batch would be taken. It changes nothing."""
    with same_random_state():
        _loss(engine, model, batch, own_terms=True).backward()
    norm = engine.clip_grad_norm_(1)
    optimizer.zero_grad()
    return bool(norm.isfinite())


def mean_loss(engine: Engine, model: Any, batches: Iterable[Batch]) -> float:
    """The mean over all ranks' learned tokens, without a router's loss, which varies by batch."""
    total, tokens = 0.0, 0
    with evaluating(model), torch.no_grad():
        for batch in batches:
            with _failing_together(engine):
                total += float(_loss(engine, model, batch, own_terms=False))
            tokens += batch.learned
    return engine.mean(total) / (engine.mean(tokens) or 1)
