"""The optimizer's parameter groups in `overspill train`."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

#: The names that transformers' Trainer spares.
_SPARED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Weight decay spares norms and biases."""
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        # Names alone would miss an RMSNorm that is called `ln_1` or `norm_f`.
        owner = model.get_submodule(name.rpartition(".")[0])
        in_norm = "Norm" in type(owner).__name__ and parameter.dim() == 1
        is_spared = in_norm or isinstance(owner, nn.LayerNorm) or _SPARED.search(name)
        (spared if is_spared else decayed).append(parameter)
    return [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
