"""The optimizer's parameter groups in `overspill train`."""

from __future__ import annotations

from typing import Any

from torch import nn

#: The Trainer's rule, which it offers only as a method of its own.
_SPARED_NAMES = ["bias", "layernorm", "rmsnorm", r"(^|[._])norm($|\.)"]


def parameter_groups(model: nn.Module, release: str) -> list[dict[str, Any]]:
    """Weight decay spares norms and biases, except in a run that began before it did."""
    from transformers.trainer_pt_utils import get_parameter_names

    if release in ("0.1.0", "0.2.0"):
        return [{"params": list(model.parameters())}]
    decayed = set(get_parameter_names(model, [nn.LayerNorm], _SPARED_NAMES))
    named = dict(model.named_parameters())
    return [
        {"params": [p for name, p in named.items() if name in decayed]},
        {"params": [p for name, p in named.items() if name not in decayed], "weight_decay": 0.0},
    ]
