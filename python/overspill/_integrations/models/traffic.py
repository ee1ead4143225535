"""Estimates the memory traffic that no arithmetic hides, from a unit's layers.

The figures are the bytes that eager PyTorch reads and writes for one element in bf16, in forward
and in backward. They are counted from the operations of transformers' own layers, and a test
compares their sum with a count on fake tensors.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn


class Traffic(NamedTuple):
    forward: float = 0
    backward: float = 0

    def times(self, count: float) -> Traffic:
        return Traffic(self.forward * count, self.backward * count)


#: What follows a product's output: an activation function and a gate, or a residual sum.
AFTER_A_PRODUCT = Traffic(5, 9)
#: transformers writes some forms of GELU as eight operations.
AFTER_A_WRITTEN_OUT_GELU = Traffic(36, 60)
#: The rotary embedding of queries and keys, spread over all three projections.
BEFORE_ATTENTION = Traffic(18, 27)
#: An expert's rows are gathered, put back in order, weighted and summed.
AFTER_AN_EXPERT = Traffic(14, 26)
#: The cast to fp32, the softmax and its gradient.
AFTER_THE_HEAD = Traffic(14, 28)
#: Without a fused kernel, each head's scores are scaled, masked, and cast to fp32 for the softmax.
OF_AN_EAGER_SCORE = Traffic(32, 44)
#: transformers writes its RMSNorm as six operations, in fp32. PyTorch's own norms are one kernel.
_NORM = Traffic(36, 80)
_FUSED_NORM = Traffic(4, 6)
#: The product and the sum that give a norm's weight its gradient.
_NORMS_WEIGHT = 8

_PROJECTIONS = {"q_norm": "q_proj", "k_norm": "k_proj", "v_norm": "v_proj"}
_WRITTEN_OUT_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation")

#: A product of square matrices with this side reaches a machine's `device_tflops`.
_LARGE_SIDE = 2048


def beyond_a_large_product(multiplications: float, elements: float) -> float:
    """Of the `elements` in a product's three matrices, those that its arithmetic does not hide."""
    return max(0.0, elements - 3 * multiplications / _LARGE_SIDE)


def beside_a_written_out_gelu(model: nn.Module) -> set[nn.Module]:
    """The modules whose parent also has such an activation function."""
    parents = (
        parent
        for parent in model.modules()
        if any(type(child).__name__ in _WRITTEN_OUT_GELUS for child in parent.children())
    )
    return {module for parent in parents for module in parent.modules()}


def of_norms(model: nn.Module) -> dict[nn.Module, Traffic]:
    """One token's traffic in each of the model's norms."""
    found = {}
    for norm, width in widths_of_norms(model).items():
        own = Traffic(_NORM.forward, _NORM.backward + _NORMS_WEIGHT * norm.weight.requires_grad)
        fused = isinstance(norm, nn.LayerNorm | nn.RMSNorm)
        found[norm] = (_FUSED_NORM if fused else own).times(width)
    return found


def widths_of_norms(model: nn.Module) -> dict[Any, int]:
    """One token's elements in each of the model's norms."""
    found = {}
    for parent in model.modules():
        for name, norm in parent.named_children():
            weight = getattr(norm, "weight", None) if "Norm" in type(norm).__name__ else None
            if weight is None:
                continue
            # `q_norm` has the width of one head, and runs on every head that `q_proj` makes.
            projection = getattr(parent, _PROJECTIONS.get(name, ""), None)
            found[norm] = getattr(projection, "out_features", weight.numel())
    return found
