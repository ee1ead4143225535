"""A language model's loss, without ever holding a long sequence's logits whole."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from overspill._data.rows import IGNORED
from overspill._models.sizes import hidden_size

if TYPE_CHECKING:
    from overspill._engine import Engine

#: Logits that are in fp32 at once: 128 MB.
CHUNK_LOGITS = 1 << 25

#: Elements of a gradient that a CPU adds at once, since it first copies them to fp32.
_ADDED_AT_ONCE = 1 << 18


def chunk_tokens(text_config: Any, *, on_cpu: bool, chunk_logits: int) -> int:
    """Tokens in a chunk. Each chunk writes the head's whole gradient, so a GPU needs long ones."""
    least = 1 if on_cpu else hidden_size(text_config)
    return int(max(least, chunk_logits // text_config.vocab_size))


class _CrossEntropy(torch.autograd.Function):
    """The sum over rows, a few at a time. PyTorch's would hold three fp32 copies of the logits."""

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
            chances = part.float().softmax(1)
            return chances.scatter_add_(1, wanted.clamp(min=0), -counted).mul_(counted * scale)

        logits, targets = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        pieces = (t.split(ctx.rows) for t in (gradient, logits, targets.unsqueeze(1)))
        for out, part, wanted in zip(*pieces, strict=True):
            out.copy_(gradient_of(part, wanted))
        return gradient, None, None


class _Total(torch.autograd.Function):
    """Gives a weight the sum that its `_Term`s have made, once all of them have run."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.total = None
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> Tensor | None:
        total: Tensor | None = ctx.total
        ctx.total = None
        return total  # Autograd rounds it to the weight's dtype.


class _Term(torch.autograd.Function):
    """Adds one chunk's gradient to the total, in fp32. Autograd would round every sum to bf16."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, owner: Any) -> Tensor:
        ctx.owner = owner
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        owner = ctx.owner
        if owner.total is None:
            owner.total = gradient.new_zeros(gradient.shape, dtype=torch.float32)
        step = _ADDED_AT_ONCE if gradient.is_cpu else max(1, gradient.numel())
        sums, terms = (t.reshape(-1).split(step) for t in (owner.total, gradient))
        for part, term in zip(sums, terms, strict=True):
            part.add_(term)
        return None, None


@contextmanager
def _replaced(module: nn.Module, name: str, function: Callable[..., Any]) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, function)
    try:
        yield
    finally:
        setattr(module, name, original)


def _no_loss(logits: Tensor, *_: Any, **__: Any) -> Tensor:
    return logits.new_zeros((), dtype=torch.float32)


@contextmanager
def _without_cross_entropy(model: Any, *, wanted: bool) -> Iterator[bool]:
    """Says whether the model's loss is now only what it adds to the cross entropy."""
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    forward = inspect.unwrap(type(inner).forward)
    if wanted and "loss_function" in forward.__code__.co_names:
        with _replaced(inner, "loss_function", _no_loss):
            yield True
    else:
        yield False


def _whole_head(model: Any, decoder: nn.Module, projection: nn.Module) -> nn.Module:
    """Some models put more layers around the projection onto the vocabulary."""
    around: nn.Module = next(part for part in model.children() if projection in part.modules())
    return projection if decoder in around.modules() else around


def summed_loss(
    engine: Engine,
    model: Any,
    inputs: Tensor,
    targets: Tensor,
    chunk_logits: int = CHUNK_LOGITS,
    *,
    positions: Tensor | None = None,
    real: Tensor | None = None,
    own_terms: bool = True,
) -> Tensor:
    """The sum over the targets that are not ignored. `real` is False for padding.

    With `own_terms`, what the model adds to its mean loss, such as a router's, counts for each.
    """
    text = model.config.get_text_config()
    tokens = chunk_tokens(text, on_cpu=inputs.is_cpu, chunk_logits=chunk_logits)
    keywords: dict[str, Any] = {"use_cache": False}
    if routes := bool(getattr(text, "output_router_logits", False)):
        keywords["output_router_logits"] = own_terms
    placed = {} if positions is None else {"position_ids": positions}
    weight_of_terms = (targets != IGNORED).sum() / inputs.numel()

    def loss_of(run: Callable[..., Any], ids: Tensor, wanted: Tensor, **more: Any) -> Tensor:
        with _without_cross_entropy(model, wanted=own_terms) as is_separate:
            labels = {"labels": ids} if is_separate else {}
            result = run(input_ids=ids, **keywords, **labels, **more)
        rows = max(1, chunk_logits // text.vocab_size)
        loss: Tensor = _CrossEntropy.apply(result.logits.flatten(0, 1), wanted.flatten(), rows)
        return loss + result.loss * weight_of_terms * ids.numel() if is_separate else loss

    # Routers must not count padding. The decoder gets no mask, since it would then ignore the
    # positions that keep rows apart.
    padding = {"attention_mask": real} if routes and real is not None else {}
    decoder, projection = model.get_decoder(), model.get_output_embeddings()
    # ProphetNet's head reads several streams of the decoder, and not its last hidden state.
    is_whole = (inputs.numel() <= tokens and not padding) or text.model_type == "prophetnet"
    if is_whole or projection is None or projection in decoder.modules():
        return loss_of(model, inputs, targets, **placed)

    outputs = decoder(input_ids=inputs, **keywords, **placed)
    hidden = outputs.last_hidden_state
    pieces = [t.flatten(0, 1).unsqueeze(0).split(tokens, 1) for t in (hidden, inputs, targets)]
    head = _whole_head(model, decoder, projection)
    prefix = next(name for name, module in model.named_modules() if module is head)
    weights: dict[str, Tensor] = {}

    # The model's own forward turns each chunk into logits, since some scale or cap them.
    def chunk_loss(states: Tensor, chunk_inputs: Tensor, chunk_targets: Tensor) -> Tensor:
        answer = copy.copy(outputs)
        answer.last_hidden_state = states
        terms = {name: _Term.apply(weight, weight.grad_fn) for name, weight in weights.items()}

        def run(**given: Any) -> Any:
            return torch.func.functional_call(model, terms, (), given, tie_weights=False)

        with _replaced(decoder, "forward", lambda *_, **__: answer):
            return loss_of(run, chunk_inputs, chunk_targets, **padding)

    with ExitStack() as calls:
        for module in head.modules():
            calls.enter_context(engine._calling(module))
        for name, weight in head.named_parameters(prefix, remove_duplicate=False):
            if weight.requires_grad:
                weights[name] = _Total.apply(weight)
        losses = [
            checkpoint(chunk_loss, *chunk, use_reentrant=False)
            for chunk in zip(*pieces, strict=True)
        ]
    return torch.stack(losses).sum()
