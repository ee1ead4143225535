"""Takes a model's cross entropy, and the terms that the model adds to it, in a given form."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from overspill._commands.data.layouts import IGNORED
from overspill._commands.data.sequences import Batch
from overspill._commands.steps import head
from overspill._core import ConfigError
from overspill._integrations.models.sizes import largest

if TYPE_CHECKING:
    from overspill._library.api.engine import Engine

_CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")


class Terms(enum.Enum):
    """How to get what a model adds to its cross entropy."""

    NONE = enum.auto()
    #: The terms are the model's loss while its `loss_function` is made to return 0.
    APART = enum.auto()
    #: The terms are the model's loss less the cross entropy. The model shifts its labels.
    DIFFERENCE = enum.auto()
    #: The same, for a model that does not shift its labels.
    UNSHIFTED_DIFFERENCE = enum.auto()


@dataclass(frozen=True)
class LossForm:
    #: The name of the module that holds all but the head, or None if the head cannot run in
    #: chunks. Holding the module itself would keep its model and engine alive.
    body: str | None
    terms: Terms
    #: The weight of the routers' balancing loss, in place of the config's.
    router_loss: float | None = None

    def loss(self, engine: Engine, model: Any, batch: Batch, tokens: int, rows: int) -> Tensor:
        """The sums of the cross entropy and of the terms, which count for each learned token.

        `tokens` is a chunk's length, and `rows` is how many rows of its logits are in fp32 at once.
        """
        text, inputs = model.config.get_text_config(), batch.inputs
        configured = bool(getattr(text, "output_router_logits", False))
        routes = configured and self.terms is not Terms.NONE and self.router_loss is None
        routing = {"output_router_logits": routes} if configured else {}
        # Routers must not count padding. The body gets no mask, since it would then ignore the
        # positions that keep rows apart.
        padding: dict[str, Any] = {}
        if routes and batch.real is not None:
            padding = {"attention_mask": batch.real}
        placed = {} if batch.positions is None else {"position_ids": batch.positions}
        learned_share = (batch.targets != IGNORED).sum() / inputs.numel()

        def loss_of(run: Callable[..., Any], ids: Tensor, targets: Tensor, **more: Any) -> Tensor:
            labels = self._labels(ids, targets)
            with _without_cross_entropy(model, wanted=self.terms is Terms.APART):
                result = run(input_ids=ids, use_cache=False, **labels, **routing, **more)
            loss = cross_entropy(result.logits, targets, rows)
            if not labels:
                return torch.stack([loss, loss.new_zeros(())])
            if self.terms is Terms.APART:
                return torch.stack([loss, result.loss * learned_share * ids.numel()])
            seen = self._seen(targets)
            known = cross_entropy(result.logits, seen, rows) / (seen != IGNORED).sum()
            return torch.stack([loss, (result.loss - known) * (targets != IGNORED).sum()])

        if self.body is None or not (inputs.numel() > tokens or padding or self.router_loss):
            return loss_of(model, inputs, batch.targets, **placed)
        given = {"input_ids": inputs, "use_cache": False} | routing
        given |= {"output_router_logits": True} if self.router_loss else {}
        labels = self._labels(inputs, batch.targets)
        body = model.get_submodule(self.body)
        outputs = head.run_body(model, body, **given, **placed, **labels)
        balance = 0.0
        if self.router_loss:
            balance = self.router_loss * _balance(model, body, outputs, batch)
            outputs = replace(outputs, router_logits=None)  # Or the model adds its own share.
        whole = outputs.last_hidden_state, inputs, batch.targets
        chunks = zip(*(t.flatten(0, 1).unsqueeze(0).split(tokens, 1) for t in whole), strict=True)
        of_chunk = functools.partial(loss_of, **padding)
        loss, terms = head.sum_over_chunks(engine, model, body, outputs, chunks, of_chunk)
        return torch.stack([loss, terms + balance * learned_share * inputs.numel()])

    def _seen(self, targets: Tensor) -> Tensor:
        """The targets that the model's own loss counts. Shifting the labels drops the last."""
        if self.terms is Terms.UNSHIFTED_DIFFERENCE:
            return targets
        return nn.functional.pad(targets[:, :-1], (0, 1), value=IGNORED)

    def _labels(self, ids: Tensor, targets: Tensor) -> dict[str, Tensor]:
        if self.terms is Terms.APART:
            return {"labels": ids}
        if self.terms is Terms.NONE or ((seen := self._seen(targets)) == IGNORED).all():
            return {}  # The model's mean over no labels would be 0 / 0.
        return {"labels": seen.roll(1, 1) if self.terms is Terms.DIFFERENCE else seen.clone()}


def cross_entropy(logits: Tensor, targets: Tensor, rows: int) -> Tensor:
    loss: Tensor = head.CrossEntropy.apply(logits.flatten(0, 1), targets.flatten(), rows)
    return loss


def _no_loss(logits: Tensor, *_: Any, **__: Any) -> Tensor:
    return logits.new_zeros((), dtype=torch.float32)


@contextmanager
def _without_cross_entropy(model: Any, *, wanted: bool) -> Iterator[None]:
    """PEFT's wrappers and some models with towers leave the loss to a model inside them."""
    with ExitStack() as stack:
        for module in model.modules() if wanted else ():
            if hasattr(type(module), "loss_function"):
                stack.enter_context(head.overridden(module, "loss_function", _no_loss))
        yield


def _balance(model: Any, body: nn.Module, outputs: Any, batch: Batch) -> Any:
    """The routers' balancing loss: the model's own, or Mixtral's if it computes none."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not (scores := getattr(outputs, "router_logits", None)):
        raise ConfigError("The model reports no routers, so --router-loss has none. Leave it out.")
    given = {"use_cache": False, "output_router_logits": True, "attention_mask": batch.real}
    with head.skipping_body(body, outputs, outputs.last_hidden_state[:1, :1]):
        own = getattr(model(input_ids=batch.inputs[:1, :1], **given), "aux_loss", None)
    if own is not None:
        return own
    if not (chosen := largest(model.config.get_text_config(), *_CHOSEN_EXPERTS)):
        raise ConfigError(
            "The config does not say how many experts a token meets, which --router-loss needs. "
            "Add num_experts_per_tok to config.json."
        )
    flat = tuple(each.flatten(0, -2) for each in scores)
    return load_balancing_loss_func(flat, flat[0].shape[-1], chosen, batch.real)
