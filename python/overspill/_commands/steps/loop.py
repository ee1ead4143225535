"""One step of training, as `train` and `compare` take it, and an evaluation."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overspill import _core
from overspill._commands.data.sequences import Batch, batch_of
from overspill._commands.steps.loss import loss_form, same_random_state, summed_loss
from overspill._commands.steps.optimizers import Optimizer
from overspill._integrations.models.row_attention import attends_by_rows
from overspill._library.api.engine import Engine, compile_blocks, compile_layers
from overspill._library.api.trainers import group_size, try_lockstep

#: Tokens in the longer sample of the trial of lockstep.
_SAMPLE = 16


def prepare(model: Any, *, compiles: bool = False, slices: bool = False) -> None:
    model.train()
    if model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    # Attention by rows breaks a block's graph. The slices of a block are compiled singly anyway.
    if compiles and attends_by_rows(model) and not slices:
        compile_layers(model)
    elif compiles:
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

    `catch_up` makes the calls that the other ranks wait for in the block. A group in lockstep
    already fails as a whole.
    """
    alone = group_size(engine) == 1
    try:
        yield
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the batch's activations.
        with suppress(Exception):
            if alone and engine.world_size > 1:
                catch_up()
                engine.mean(True)
        raise
    if alone and engine.mean(False):
        raise _core.RankError("Another rank failed on its batch.")


def take_step(
    engine: Engine, model: Any, optimizer: Optimizer, batches: list[Batch], max_grad_norm: float
) -> tuple[float, float]:
    """Returns the mean loss of all ranks' tokens, and the gradient's norm before clipping.

    A norm that is not finite means a skipped step. Without clipping, only some shards skip it.
    """
    tokens = engine.mean(sum(batch.learned for batch in batches)) or 1
    norm = math.nan

    def backward_of_padding() -> None:
        _loss(engine, model, batch_of([[]]), own_terms=False).backward()

    def run(index: int) -> Tensor:
        nonlocal norm
        steps_in_backward = index == len(batches) - 1 and max_grad_norm == 0
        with _failing_together(engine, tuple if steps_in_backward else backward_of_padding):
            loss = _loss(engine, model, batches[index], own_terms=True) / tokens
            if not steps_in_backward:
                loss.backward()
        if steps_in_backward:
            with suppress(_core.NonFiniteError):  # The engine stays usable, and the caller counts.
                optimizer.backward_and_step(loss)
                norm = optimizer.grad_norm or 0.0
        return loss.detach()

    losses = engine.accumulate(run, range(len(batches)))
    if max_grad_norm > 0:
        with suppress(_core.NonFiniteError):
            norm = float(engine.clip_grad_norm_(max_grad_norm))
            optimizer.step()
    return engine.mean(float(sum(losses, torch.zeros((), device=engine.device)))), norm


def try_lockstep_on(engine: Engine, model: Any) -> None:
    """Turns lockstep off if it changes this model's results. It uses two short samples."""
    if group_size(engine) == 1:
        return
    loss_form(engine, model)
    ids = (3 + np.arange(2 * _SAMPLE)) % model.config.get_text_config().vocab_size
    samples = [batch_of([[row]]) for row in (ids[:_SAMPLE], ids[_SAMPLE + 3 :])]

    def run(index: int) -> Tensor:
        loss = _loss(engine, model, samples[index], own_terms=True)
        loss.backward()
        return loss

    try_lockstep(engine, run, trains=True)


def has_finite_gradients(engine: Engine, model: Any, optimizer: Optimizer, batch: Batch) -> bool:
    """Whether a step on this batch would be taken. It changes nothing."""
    with same_random_state():
        _loss(engine, model, batch, own_terms=True).backward()
    norm = engine.clip_grad_norm_(1)
    optimizer.zero_grad()
    return bool(norm.isfinite())


def mean_loss(engine: Engine, model: Any, batches: Iterable[Batch]) -> float:
    """The mean over all ranks' learned tokens, without a router's loss, which varies by batch."""

    def run(batch: Batch) -> tuple[float, int]:
        with _failing_together(engine):
            return float(_loss(engine, model, batch, own_terms=False)), batch.learned

    with evaluating(model), torch.no_grad():
        sums = engine.accumulate(run, batches)
    total, tokens = (engine.mean(sum(each[column] for each in sums)) for column in (0, 1))
    return total / (tokens or 1)
