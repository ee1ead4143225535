"""Estimates what a model's units compute and keep for backward, from its layers."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from overspill._integrations.models.expert_groups import ExpertGroups
from overspill._integrations.models.sizes import hidden_size, largest, text_config
from overspill._library.api.weights import Unit

if TYPE_CHECKING:
    from overspill._core import _Call

_TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CHOSEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head", "num_query_heads")
_HEAD_SIZE = ("qk_head_dim", "head_dim", "attention_head_size", "head_size")
_ATTENTION = re.compile("Attention|Attn|MLA$")
#: These keep a state of fixed size, so their work does not grow with the sequence.
_RECURRENT = re.compile("Linear|Lightning|Delta|Rwkv")
#: Norms and activation functions save tensors too, and pages are not completely full.
_KEPT_PER_WIDTH = 1.5


@dataclass(frozen=True)
class Usage:
    """How a trainer runs its model, as far as that is known."""

    #: At 0, the cost of attention's scores is left out.
    seq_len: int = 0
    recomputes_blocks: bool = True
    #: True with clipping. If false, the update runs inside backward.
    updates_after_backward: bool = True
    #: A module outside the blocks that backward runs again.
    recomputed_head: nn.Module | None = None
    #: Modules that no batch reaches.
    idle: Collection[nn.Module] = ()
    #: The tokens of a real micro-batch, if known. For activations they override the hint `tokens`.
    tokens: int = 0


@dataclass(frozen=True)
class Product:
    """One token's product with a matrix. An expert's is scaled by its chance of being chosen."""

    weights: float
    #: The input's width plus the output's.
    widths: float
    input_width: int
    trainable: bool


class Arithmetic:
    """A model's floating-point operations and saved activations, by unit."""

    def __init__(self, model: nn.Module, units: list[Unit], usage: Usage) -> None:
        self.usage = usage
        self._text = text_config(model)
        owners = [unit for unit in units if unit.parameters]
        self._owner = {p: i for i, unit in enumerate(owners) for p in unit.parameters.values()}
        self._chances = _chances_of_experts(model, self._text)
        self._used = [(u, self._products(u)) for u in units if u.module not in usage.idle]
        self._attends = [sum(map(self._attention_widths, _attentions(u))) for u, _ in self._used]
        self._kept = self._kept_by_a_token(model)

    def blocks(self) -> list[list[Product]]:
        """The products of each block."""
        blocks: dict[nn.Module, list[Product]] = {}
        for unit, products in self._used:
            if _is_block(unit, products):
                blocks.setdefault(_block_of(unit), []).extend(products)
        return list(blocks.values())

    def kept_bytes(self, tokens: int) -> int:
        """The activations that forward saves for backward, in all units together."""
        return tokens * sum(self._kept)

    def calls(self, tokens: float, kept_tokens: int = 0) -> list[_Call]:
        """Each unit's operations in both passes for `tokens`, and activations for `kept_tokens`."""
        calls = []
        for (unit, products), attends, kept in zip(
            self._used, self._attends, self._kept, strict=True
        ):
            weights = (p for member in unit.members for p in member.parameters(recurse=False))
            if (first := next(weights, None)) is None:
                continue
            # Causal attention looks at half of the sequence, at two operations for each pair.
            pairs = self.usage.seq_len * attends
            forward = 2 * sum(product.weights for product in products) + pairs
            # Backward has a product for the input's gradient, and one for a trained weight's.
            backward = forward + 2 * sum(p.weights for p in products if p.trainable) + pairs
            again = self.usage.recomputes_blocks and _is_block(unit, products)
            backward += forward * (again or unit.module is self.usage.recomputed_head)
            reads = not isinstance(unit.module, _TABLES)
            flops = forward * tokens, backward * tokens
            calls.append((self._owner[first], *flops, reads, kept * kept_tokens, 0.0, 0.0))
        return calls

    def _kept_by_a_token(self, model: nn.Module) -> list[int]:
        """Bytes that each unit saves: its input if it is recomputed, or else every operand."""
        trains = any(parameter.requires_grad for parameter in self._owner)
        width = next((p.dtype.itemsize for p in self._owner if p.is_floating_point()), 4)
        hidden = hidden_size(self._text)
        # Backward starts with the head, so there is no time to offload its activations.
        head = getattr(model, "get_output_embeddings", lambda: None)()

        counted: set[nn.Module] = set()

        def elements(unit: Unit, products: list[Product]) -> int:
            if not (trains and products) or head in unit.members:
                return 0
            if self.usage.recomputes_blocks:
                if _block_of(unit) in counted:
                    return 0
                counted.add(_block_of(unit))
                return hidden or products[0].input_width
            return math.ceil(_KEPT_PER_WIDTH * sum(product.widths for product in products))

        return [width * elements(unit, products) for unit, products in self._used]

    def _products(self, unit: Unit) -> list[Product]:
        found = []
        for member in unit.members:
            if isinstance(member, _TABLES) or member in self.usage.idle:
                continue
            chance = self._chances.get(member)
            for name, weight in member.named_parameters(recurse=False):
                if weight.dim() < 2 or "bias" in name:
                    continue
                shape: Sequence[int] = weight.shape
                if isinstance(member, nn.Linear) and name == "weight" and shape[-1] == 1:
                    shape = member.out_features, member.in_features  # A quantised one is packed.
                outputs, inputs = shape[-2:]
                if isinstance(member, _CONVOLUTIONS):
                    outputs, inputs = member.out_channels, member.in_channels
                stacked = shape[0] if chance and len(shape) == 3 else 1
                share = chance or 1
                weights, widths = share * math.prod(shape), share * stacked * (inputs + outputs)
                found.append(Product(weights, widths, inputs, weight.requires_grad))
        return found

    def _attention_widths(self, attention: nn.Module) -> float:
        """Heads times head size, for the scores and again for the values."""
        heads = largest(attention, *_HEADS) or largest(self._text, *_HEADS)
        size = largest(attention, *_HEAD_SIZE) or largest(self._text, *_HEAD_SIZE)
        output = getattr(attention, "o_proj", None)
        if size and not largest(attention, "qk_head_dim") and isinstance(output, nn.Linear):
            return 2 * output.in_features  # It is right even where layers differ in their heads.
        if not (heads and size):
            return 2 * hidden_size(self._text)
        return float(heads * (size + (largest(attention, "v_head_dim") or size)))


def checkpoints_blocks(model: nn.Module) -> bool | None:
    """Whether transformers' activation checkpointing is on. Other models cannot tell."""
    flags = [getattr(module, "gradient_checkpointing", None) for module in model.modules()]
    known = [flag for flag in flags if isinstance(flag, bool)]
    return any(known) if known else None


def _is_block(unit: Unit, products: list[Product]) -> bool:
    return bool(products) and (len(unit.members) > 1 or unit.part_of is not None)


def _block_of(unit: Unit) -> nn.Module:
    return unit.module if unit.part_of is None else unit.part_of


def _attentions(unit: Unit) -> list[nn.Module]:
    """The innermost modules that attend over the sequence."""

    def attends(module: nn.Module) -> bool:
        name = type(module).__name__
        has_layers = next(module.children(), None) is not None
        # A model's name may put "Linear" in the name of its latent attention too.
        recurrent = _RECURRENT.search(name) and not hasattr(module, "kv_b_proj")
        return has_layers and bool(_ATTENTION.search(name)) and not recurrent

    named = list(filter(attends, unit.members))
    return [module for module in named if sum(map(attends, module.modules())) == 1]


def _chances_of_experts(model: nn.Module, text: Any) -> dict[nn.Module, float]:
    """For each module of routed experts, the share of the tokens that reach one expert."""
    chances: dict[nn.Module, float] = {}
    for parent in model.modules():
        for name, experts in parent.named_children():
            if name != "experts" and not type(experts).__name__.endswith("Experts"):
                continue
            if experts in chances:  # A group of a larger stack.
                continue
            sources = (parent, *parent.children(), getattr(text, "ffn_config", text))
            chosen = next(filter(None, (largest(s, "top_k", *_CHOSEN) for s in sources)), 0)
            if chosen and (count := _count_of(experts)):
                chances |= dict.fromkeys(experts.modules(), min(1, chosen / count))
    return chances


def _count_of(experts: nn.Module) -> int:
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return len(experts)
    if isinstance(experts, ExpertGroups):
        return experts.num_experts
    stacks = [weight.shape[0] for weight in experts.parameters() if weight.dim() == 3]
    return int(stacks[0] if stacks else largest(experts, "num_experts"))
