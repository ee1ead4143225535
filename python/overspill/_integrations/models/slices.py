"""Predicts what slices do to a block, and chooses their size.

The engine finds MLPs by trying them. A plan has no weights to try, so it goes by their names. The
figures are counted from transformers' layers, and a test compares them with the profiler's.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from torch import nn

from overspill._integrations.models.expert_groups import ExpertGroups, is_stack
from overspill._integrations.models.product import Product
from overspill._integrations.models.traffic import widths_of_norms

_MLP = re.compile("MLP|Mlp|FFN")
_JOINT_PROJECTION = re.compile("qkv|query_key_value|c_attn")
#: Each slice reads the weights and adds to their sums, so smaller ones would be slow.
_SIZES = (16384, 8192, 4096, 2048, 1024)
#: An expert's rows are gathered and put back, so each of its widths is held this many times.
_EXPERTS_COPIES = 2.25


def choose_slice(tokens: int, need: Callable[[int], float], room: float) -> int:
    """The largest size whose `need` fits, or else the leanest. 0 stands for no slices."""
    sizes = [0, *(size for size in _SIZES if size < tokens)]
    return min(sizes, key=lambda size: max(room, need(size)))


class SlicedBlock:
    """One block's peak in backward, which comes either in its MLP or in its attention."""

    def __init__(
        self,
        block: nn.Module,
        products: list[Product],
        units: Collection[nn.Module],
        adapters: Collection[nn.Module],
        hidden: int,
        width: int,
    ) -> None:
        """`units` has the units' modules, and `adapters` the adapters' matrices."""
        mlps = _mlps_in(block, units)
        #: The modules that run in slices, and those of them that end the block.
        self.sliced = {module for mlp in mlps for module in mlp.modules()}
        self.last = set(mlps[-1].modules()) if mlps else set()
        self._hidden, self._width = hidden, width
        joint = {m for name, m in block.named_modules() if _JOINT_PROJECTION.search(name)}
        # From here on, sizes are elements for one token.
        self._inner = self._in_a_slice = 0.0
        for product in products:
            # The hidden states are counted once for the block, and not with each product.
            sides = product.input_width, product.output_width
            own = product.widths - hidden * (product.chance == 1 and hidden in sides)
            if product.module in adapters:  # In 16 bits it saves a copy of its input in fp32.
                self._in_a_slice += 2 * product.input_width * (width < 4)
            elif product.module not in self.sliced:
                self._inner += own
                # The values keep all of this output alive, beside the rotated queries and keys.
                self._inner += product.output_width * 2 / 3 * (product.module in joint)
            elif product.chance < 1:
                self._in_a_slice += _EXPERTS_COPIES * product.widths
            else:
                self._in_a_slice += 2 * own
        # A norm keeps its input. One that works on heads may run whole, with two copies in fp32.
        norms = widths_of_norms(block).items()
        self._norms = sum(n if n == norm.weight.numel() else n * 8 / width for norm, n in norms)
        apart = sum(p.module in adapters and p.module not in self.sliced for p in products)
        #: How many of its modules are sliced singly. An adapted layer has two such matrices.
        self.count = len(norms) + len(mlps) + apart // 2 * (width < 4)
        self.gradient_bytes = max(map(_gradient_bytes, mlps), default=0)

    def bytes(self, tokens: int, size: int, saved: float, scratch: float) -> float:
        """For one token, `saved` and `scratch` are the elements that attention adds."""
        held = self._inner + self._norms + 2 * self._hidden + saved
        # The gradients of the MLP's output and input. The input's slices are joined at the end.
        in_mlp = tokens * 2 * self._hidden + max(tokens * self._hidden, size * self._in_a_slice)
        in_attention = tokens * (self._inner - self._hidden + scratch)
        return self._width * (tokens * held + max(in_mlp, in_attention))


def _gradient_bytes(mlp: nn.Module) -> int:
    """The gradients' sums in fp32, and one slice's term."""
    trained = [weight for weight in mlp.parameters() if weight.requires_grad]
    return sum(4 * w.numel() for w in trained) + max((w.nbytes for w in trained), default=0)


def _mlps_in(module: nn.Module, units: Collection[nn.Module]) -> list[nn.Module]:
    """The outermost MLPs and stacks of experts that lie within one unit."""
    # Groups gather the rows of all tokens, and PEFT adapts a stack by a parametrization.
    if isinstance(module, ExpertGroups) or hasattr(module, "parameter_name"):
        return []
    _, *within = module.modules()
    named = _MLP.search(type(module).__name__) and not hasattr(module, "experts")
    if is_stack(module) or (named and not any(m in units or type(m) is nn.Conv1d for m in within)):
        return [module]
    return [mlp for child in module.children() for mlp in _mlps_in(child, units)]
