"""A language model's loss, without ever holding a long sequence's logits whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from overspill._engine import Engine

#: Logits in one chunk: 128 MB in fp32.
CHUNK_LOGITS = 1 << 25


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"
    )


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    original = module.forward
    module.forward = forward
    try:
        yield
    finally:
        module.forward = original


def summed_loss(
    engine: Engine, model: Any, inputs: Tensor, targets: Tensor, chunk_logits: int = CHUNK_LOGITS
) -> Tensor:
    """The sum over the targets that are not ignored."""
    tokens = max(1, chunk_logits // model.config.get_text_config().vocab_size)
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    if inputs.numel() <= tokens or head is None or head in decoder.modules():
        return _cross_entropy(model(input_ids=inputs, use_cache=False).logits, targets)

    outputs = decoder(input_ids=inputs, use_cache=False)
    hidden = outputs.last_hidden_state

    # The model's own forward turns each chunk into logits, since some scale or cap them.
    def chunk_loss(states: Tensor, chunk_inputs: Tensor, chunk_targets: Tensor) -> Tensor:
        answer = copy.copy(outputs)
        answer.last_hidden_state = states
        with _replaced(decoder, lambda *_, **__: answer):
            logits = model(input_ids=chunk_inputs, use_cache=False).logits
        return _cross_entropy(logits, chunk_targets)

    pieces = (t.flatten(0, 1).unsqueeze(0).split(tokens, 1) for t in (hidden, inputs, targets))
    with engine._calling(head):
        losses = [
            checkpoint(chunk_loss, *chunk, use_reentrant=False)
            for chunk in zip(*pieces, strict=True)
        ]
    return torch.stack(losses).sum()
