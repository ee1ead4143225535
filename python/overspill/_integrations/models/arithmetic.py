"""Estimates what a model's units compute and keep for backward, from its layers."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from overspill._integrations.models import traffic
from overspill._integrations.models.adapters import adapter_layers
from overspill._integrations.models.expert_groups import ExpertGroups
from overspill._integrations.models.product import Product
from overspill._integrations.models.row_attention import has_fused_kernel, keys_in_a_band
from overspill._integrations.models.sizes import hidden_size, largest, text_config
from overspill._integrations.models.slices import SlicedBlock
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
_OUTPUT = re.compile("o_|out|c_proj|dense|wo$")
_NORM_AFTER_THE_MLP = re.compile("post_(feedforward|mlp|ffn?)_")
#: Norms and activation functions save tensors too, and pages are not completely full.
_KEPT_PER_WIDTH = 1.5
#: A micro-batch that waits holds its hidden state, its embeddings, and what the last norm saved.
_WAITING_STATES = 5
#: Each slice keeps the CPU's random state for its recomputation.
_RANDOM_STATE_BYTES = 5056
#: A hand-over switches threads, and looks for changes in the attributes of every module. The second
#: figure is from timing `ModuleAttributes.take`.
_TURN_SECONDS, _TURN_SECONDS_A_MODULE = 100e-6, 0.5e-6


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
    #: Whether attention gets a dense mask, and so computes the whole square.
    masks_attention: bool = False
    #: What the trainer needs on the device besides gradients, or 0 if that is unknown.
    activation_bytes: int = 0
    #: Whether attention takes each row by itself, and a sliding window in bands.
    attends_by_rows: bool = False
    #: The size of a slice, or 0 if the blocks run whole.
    slice_tokens: int = 0


class Arithmetic:
    """A model's floating-point operations and saved activations, by unit."""

    def __init__(self, model: nn.Module, units: list[Unit], usage: Usage) -> None:
        self.usage = usage
        self._text = text_config(model)
        owners = [unit for unit in units if unit.parameters]
        self._owner = {p: i for i, unit in enumerate(owners) for p in unit.parameters.values()}
        self._chances = _chances_of_experts(model, self._text)
        self._used = [(u, self._products(u)) for u in units if u.module not in usage.idle]
        self._attends = [
            [(self._attention_widths(a), self._window_of(a)) for a in _attentions(u.members)]
            for u, _ in self._used
        ]
        self._hidden = hidden_size(self._text)
        self._head = getattr(model, "get_output_embeddings", lambda: None)()
        self._width = next((p.dtype.itemsize for p in self._owner if p.is_floating_point()), 4)
        self._kept = self._kept_by_a_token()
        self._modules = len(list(model.modules()))
        self._is_eager = getattr(self._text, "_attn_implementation", None) == "eager"
        self._fused_by_rows = self._is_eager and has_fused_kernel(model)
        self._norms = traffic.of_norms(model)
        self._before_attention = _projections_into_attention(model)
        self._beside_gelu = traffic.beside_a_written_out_gelu(model)
        self._adapters = _adapter_matrices(model)
        self._not_recomputed = {self._last_product(*each) for each in self._blocks().items()}
        shared = {unit.module for unit in units}, self._adapters, self._hidden, self._width
        self._in_slices = {b: SlicedBlock(b, ps, *shared) for b, ps in self._blocks().items()}
        self._normed_last = {
            block
            for block in self._in_slices
            if any(_NORM_AFTER_THE_MLP.match(name) for name, _ in block.named_children())
        }
        self._adapted = {m for layer in adapter_layers(model) for m in layer.modules()}

    def blocks(self) -> list[list[Product]]:
        """The products of each block."""
        return list(self._blocks().values())

    def _blocks(self) -> dict[nn.Module, list[Product]]:
        blocks: dict[nn.Module, list[Product]] = {}
        for unit, products in self._used:
            if _is_block(unit, products):
                blocks.setdefault(_block_of(unit), []).extend(products)
        return blocks

    def block_bytes(self, tokens: int, size: int, *, on_cpu: bool) -> float:
        """The peak of one block's activations and their gradients, in slices of `size` or whole."""
        if not (size and any(block.sliced for block in self._in_slices.values())):
            widths = (sum(product.widths for product in block) for block in self.blocks())
            return tokens * self._width * 2 * max(widths, default=0)
        layers = [layer for unit in self._attends for layer in unit]
        queries = max((widths / 2 for widths, _ in layers), default=0)
        # The rows' results are joined. A band's keys and values are copied for each head.
        banded = any(0 < window < self.usage.seq_len for _, window in layers)
        saved = queries * self.usage.attends_by_rows * (1 + 4 * banded)
        # A batch's sequences share the rotary tables, unless packed rows have their own positions.
        packs = self.usage.attends_by_rows or self.usage.masks_attention
        saved += 2 * largest(self._text, *_HEAD_SIZE) * (packs or self.usage.seq_len / tokens)
        # A kernel for 16 bits sums in fp32. On a GPU it has gradients of the keys for each head.
        scratch = queries * (2 * (self._width < 4) + 2 * (not on_cpu))
        peaks = (block.bytes(tokens, size, saved, scratch) for block in self._in_slices.values())
        calls = math.ceil(tokens / size) * sum(block.count for block in self._in_slices.values())
        return max(peaks, default=0) + on_cpu * calls * _RANDOM_STATE_BYTES

    def sum_bytes(self, size: int) -> int:
        """What slices of `size` need to sum a module's gradients."""
        return max((b.gradient_bytes for b in self._in_slices.values() if size), default=0)

    def kept_bytes(self, tokens: int) -> int:
        """The activations that forward saves for backward, in all units together."""
        return tokens * sum(self._kept)

    def turns(self, tokens: int) -> tuple[int, float]:
        """What a micro-batch in lockstep holds while it waits, and the seconds of a hand-over."""
        width = self._hidden or max((p.input_width for _, ps in self._used for p in ps), default=0)
        elements: float = _WAITING_STATES * width
        # In a split block it waits inside, with all that the block has saved for backward.
        split = {unit.part_of for unit, _ in self._used}
        inside = (products for block, products in self._blocks().items() if block in split)
        elements += _KEPT_PER_WIDTH * max((sum(p.widths for p in ps) for ps in inside), default=0)
        elements += self.usage.seq_len * self.usage.masks_attention
        # Between the parts of a split block, a hand-over looks only at that block's modules.
        blocks = [None, *(unit.part_of for unit, _ in self._used)]
        seen = statistics.fmean(
            len(list(block.modules())) if block is not None and block is before else self._modules
            for before, block in itertools.pairwise([None, *blocks])
        )
        seconds = _TURN_SECONDS + _TURN_SECONDS_A_MODULE * seen
        return math.ceil(tokens * elements * self._width), seconds

    def calls(self, tokens: float, kept_tokens: int = 0) -> list[_Call]:
        """Each unit's operations in both passes for `tokens`, and activations for `kept_tokens`."""
        calls = []
        block = None
        slices = math.ceil(tokens / self.usage.slice_tokens) if self.usage.slice_tokens else 1
        for (unit, products), attends, kept in zip(
            self._used, self._attends, self._kept, strict=True
        ):
            weights = (p for member in unit.members for p in member.parameters(recurse=False))
            if (first := next(weights, None)) is None:
                continue
            pairs = sum(2 * widths * self._keys(window) for widths, window in attends)
            again = self.usage.recomputes_blocks and _is_block(unit, products)
            again = again or unit.module is self.usage.recomputed_head
            # Operations and bytes, in forward and in backward.
            flops = [tokens * pairs, tokens * pairs * (2 + again)]
            others = [self._norms[m] for m in unit.members if m in self._norms]
            normed = sum(norm.forward for norm in others)
            if self._stores_scores():
                others += map(self._scores_of, _attentions(unit.members))
            moved = [tokens * sum(each[place] for each in others) for place in (0, 1)]
            moved[1] += again * moved[0] + (slices > 1) * tokens * normed
            for product in products:
                # Backward has a product for the input's gradient, and one for a trained weight's.
                repeats = int(again and product.module not in self._not_recomputed)
                exposed, after = self._bytes_of(product, tokens)
                if slices > 1 and (more := self._runs_for_slices(unit, product)) is not None:
                    repeats += more
                    exposed = slices * self._bytes_of(product, tokens / slices)[0]
                    # Each slice's gradient is read, and added to a sum in fp32.
                    summed = product.trainable * product.weights / product.chance
                    moved[1] += slices * summed * (self._width + 8)
                for place, times in enumerate((1, 1 + product.trainable + repeats)):
                    flops[place] += times * 2 * product.weights * tokens
                    moved[place] += times * exposed + after[place] + place * repeats * after.forward
            reads = not isinstance(unit.module, _TABLES)
            call = self._owner[first], flops[0], flops[1], reads, kept * kept_tokens
            continues = again and unit.part_of is not None and unit.part_of is block
            block = unit.part_of
            calls.append((*call, moved[0], moved[1], continues))
        return calls

    def _scores_of(self, attention: nn.Module) -> traffic.Traffic:
        heads = largest(attention, *_HEADS) or largest(self._text, *_HEADS)
        return traffic.OF_AN_EAGER_SCORE.times(heads * self._keys(self._window_of(attention)))

    def _window_of(self, attention: nn.Module) -> int:
        """It is 0 for none. Where all layers are alike, only the config may have it."""
        alike = not getattr(self._text, "layer_types", None)
        own = hasattr(attention, "sliding_window") or not alike
        return int(largest(attention if own else self._text, "sliding_window"))

    def _stores_scores(self) -> bool:
        return self._is_eager and not (self.usage.attends_by_rows and self._fused_by_rows)

    def _keys(self, window: int) -> float:
        """How many keys a query meets. Causal attention looks at half of the sequence."""
        usage = self.usage
        if usage.attends_by_rows and 0 < window < usage.seq_len:
            return min(usage.seq_len, keys_in_a_band(window))
        return usage.seq_len / 2 * (1 + (usage.masks_attention or self._stores_scores()))

    def _runs_for_slices(self, unit: Unit, product: Product) -> int | None:
        """How many more times slices compute a product, or None if it runs whole."""
        block = self._in_slices.get(_block_of(unit))
        if block is None or product.module not in block.sliced:
            return 1 if product.module in self._adapted and self._width < 4 else None
        ends = product.module in block.last and _block_of(unit) not in self._normed_last
        return int(not (ends and self.usage.recomputes_blocks))

    def _bytes_of(self, product: Product, tokens: float) -> tuple[float, traffic.Traffic]:
        """The traffic that a product's arithmetic does not hide, and that of what follows it."""
        if product.module in self._adapters:
            return 0, traffic.Traffic()
        stored = product.weights * min(tokens, 1 / product.chance)  # Of the experts that are met.
        elements = stored + tokens * product.widths
        exposed = traffic.beyond_a_large_product(tokens * product.weights, elements)
        after = traffic.AFTER_A_PRODUCT
        if self._head is not None and product.module in self._head.modules():
            after = traffic.AFTER_THE_HEAD
        elif product.chance < 1 and product.output_width == self._hidden:
            after = traffic.AFTER_AN_EXPERT
        elif product.module in self._before_attention:
            after = traffic.BEFORE_ATTENTION
        elif product.module in self._beside_gelu and product.output_width != self._hidden:
            after = traffic.AFTER_A_WRITTEN_OUT_GELU
        outputs = tokens * product.weights / product.input_width
        exposed += stored * product.packed * 1.25  # Its codes are read, and the matrix is written.
        return exposed * self._width, after.times(outputs * self._width / 2)

    def _last_product(self, block: nn.Module, products: list[Product]) -> nn.Module | None:
        """The layer that recomputation stops before, since nothing after it saves a tensor."""
        last = products[-1]
        if last.chance < 1 or last.output_width != self._hidden or last.module in self._adapters:
            return None
        for name, module in block.named_modules():
            drops = (isinstance(m, nn.Dropout) and m.p > 0 for m in module.children())
            if _NORM_AFTER_THE_MLP.match(name) or (last.module in module.children() and any(drops)):
                return None
        return last.module

    def _kept_by_a_token(self) -> list[int]:
        """Bytes that each unit saves: its input if it is recomputed, or else every operand."""
        trains = any(parameter.requires_grad for parameter in self._owner)
        counted: set[nn.Module] = set()

        def elements(unit: Unit, products: list[Product]) -> int:
            # Backward starts with the head, so there is no time to offload its activations.
            if not (trains and products) or self._head in unit.members:
                return 0
            if self.usage.recomputes_blocks:
                if _block_of(unit) in counted:
                    return 0
                counted.add(_block_of(unit))
                return self._hidden or products[0].input_width
            return math.ceil(_KEPT_PER_WIDTH * sum(product.widths for product in products))

        return [self._width * elements(unit, products) for unit, products in self._used]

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
                packed = math.prod(shape) > weight.numel()
                outputs, inputs = shape[-2:]
                if hasattr(member, "nf") or getattr(member, "is_transposed", False):
                    outputs, inputs = inputs, outputs
                if isinstance(member, _CONVOLUTIONS):
                    outputs, inputs = member.out_channels, member.in_channels
                stacked = shape[0] if chance and len(shape) == 3 else 1
                share = chance or 1
                weights, widths = share * math.prod(shape), share * stacked * (inputs + outputs)
                trains = weight.requires_grad
                found.append(
                    Product(weights, widths, inputs, trains, member, outputs, share, packed)
                )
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


def _adapter_matrices(model: nn.Module) -> set[nn.Module]:
    wrappers = [layer for layer in adapter_layers(model) if hasattr(layer, "get_base_layer")]
    inside = {module for wrapper in wrappers for module in wrapper.modules()}
    bases = (wrapper.get_base_layer() for wrapper in wrappers)
    return inside - {module for base in bases for module in base.modules()}


def _is_block(unit: Unit, products: list[Product]) -> bool:
    return bool(products) and (len(unit.members) > 1 or unit.part_of is not None)


def _block_of(unit: Unit) -> nn.Module:
    return unit.module if unit.part_of is None else unit.part_of


def _attentions(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The innermost modules that attend over the sequence."""

    def attends(module: nn.Module) -> bool:
        name = type(module).__name__
        has_layers = next(module.children(), None) is not None
        # A model's name may put "Linear" in the name of its latent attention too.
        recurrent = _RECURRENT.search(name) and not hasattr(module, "kv_b_proj")
        return has_layers and bool(_ATTENTION.search(name)) and not recurrent

    named = list(filter(attends, modules))
    return [module for module in named if sum(map(attends, module.modules())) == 1]


def _projections_into_attention(model: nn.Module) -> set[nn.Module]:
    children = (each for a in _attentions(model.modules()) for each in a.named_children())
    return {m for name, child in children if not _OUTPUT.match(name) for m in child.modules()}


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
