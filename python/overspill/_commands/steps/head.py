"""Runs a language model's head in chunks, so that a long sequence's logits are never whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from overspill._commands.data.layouts import IGNORED
from overspill._integrations.models.sizes import hidden_size
from overspill._library.api.trainers import calling
from overspill._support.sums import term_of, total_of

if TYPE_CHECKING:
    from overspill._library.api.engine import Engine

#: Logits that are in fp32 at once: 128 MB.
CHUNK_LOGITS = 1 << 25


def chunk_tokens(text_config: Any, *, on_cpu: bool, chunk_logits: int) -> int:
    """Tokens in a chunk. Each chunk writes the head's whole gradient, so a GPU needs long ones."""
    least = 1 if on_cpu else hidden_size(text_config)
    return int(max(least, chunk_logits // text_config.vocab_size))


class CrossEntropy(torch.autograd.Function):
    """Sums a few rows at a time. PyTorch's own would hold three fp32 copies of all the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.rows = rows
        losses = [
            nn.functional.cross_entropy(part.float(), wanted, ignore_index=IGNORED, reduction="sum")
            for part, wanted in zip(logits.split(rows), targets.split(rows), strict=True)
        ]
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        def gradient_of(part: Tensor, wanted: Tensor) -> Tensor:
            counted = (wanted != IGNORED).float()
            softmax = part.float().softmax(1)
            return softmax.scatter_add_(1, wanted.clamp(min=0), -counted).mul_(counted * scale)

        logits, targets = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        pieces = (t.split(ctx.rows) for t in (gradient, logits, targets.unsqueeze(1)))
        for out, part, wanted in zip(*pieces, strict=True):
            out.copy_(gradient_of(part, wanted))
        return gradient, None, None


@contextmanager
def overridden(module: nn.Module, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, function)
    try:
        yield
    finally:
        setattr(module, name, original)


class _Reached(Exception):
    """Ends the model's forward at its body, and carries that call's arguments."""


def run_body(model: Any, body: nn.Module, **given: Any) -> Any:
    """Runs all that comes before the head, with the arguments that the model's forward gives it."""

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        raise _Reached(args, kwargs)

    try:
        with overridden(body, "forward", stop):
            model(**given)
    except _Reached as reached:
        args, kwargs = reached.args
    return body(*args, **kwargs)


@contextmanager
def skipping_body(body: nn.Module, outputs: Any, states: Tensor) -> Iterator[None]:
    """In the block, the model's forward runs only its head, on these hidden states."""
    answer = copy.copy(outputs)
    answer.last_hidden_state = states
    with overridden(body, "forward", lambda *_, **__: answer):
        yield


def _whole_head(model: Any, body: nn.Module) -> nn.Module:
    """Some models put more layers around the projection onto the vocabulary."""
    projection: nn.Module = model.get_output_embeddings()
    around: nn.Module = next(part for part in model.children() if projection in part.modules())
    return projection if body in around.modules() else around


def sum_over_chunks(
    engine: Engine,
    model: Any,
    body: nn.Module,
    outputs: Any,
    chunks: Iterable[tuple[Tensor, ...]],
    loss_of: Callable[..., Tensor],
) -> Tensor:
    """Sums `loss_of(run, *rest)` over the chunks `(states, *rest)`. `run` stands for the model.

    The model's own forward turns each chunk into logits, since some scale or cap them.
    """
    head = _whole_head(model, body)
    prefix = next(name for name, module in model.named_modules() if module is head)
    weights: dict[str, Tensor] = {}

    def chunk_loss(states: Tensor, *rest: Tensor) -> Tensor:
        terms = {name: term_of(weight) for name, weight in weights.items()}

        def run(**given: Any) -> Any:
            return torch.func.functional_call(model, terms, (), given, tie_weights=False)

        with skipping_body(body, outputs, states):
            return loss_of(run, *rest)

    with ExitStack() as calls:
        for module in head.modules():
            calls.enter_context(calling(engine, module))
        for name, weight in head.named_parameters(prefix, remove_duplicate=False):
            if weight.requires_grad:
                weights[name] = total_of(weight)
        losses = [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(losses).sum(0)
