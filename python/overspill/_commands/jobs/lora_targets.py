"""Corrects PEFT's "all-linear", which takes every linear layer and misses most fused experts."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from overspill._integrations.exports.adapter_names import unloadable
from overspill._integrations.models.towers import beside_the_text
from overspill._integrations.quantization.kinds import is_4_bit_layer


def default_targets(model: Any) -> tuple[list[str], list[str]]:
    """Names of the layers to leave out, and of the stacks of experts to adapt."""
    idle, modules = beside_the_text(model), dict(model.named_modules())
    linear = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    left_out = [name for name, module in linear.items() if module in idle or not _is_plain(module)]
    left_out += unloadable(model, linear.keys() - left_out)
    # The fused kernel of a state-space layer reads this weight itself, and so skips an adapter.
    scans = (name for name, m in modules.items() if all(hasattr(m, a) for a in ("A_log", "D")))
    left_out += [name for scan in scans if (name := f"{scan}.out_proj") in modules]
    stacks = [
        name
        for path, module in modules.items()
        if module not in idle and (path.endswith(".experts") or "Experts" in type(module).__name__)
        for name, weight in module.named_parameters(path)
        if weight.dim() == 3 and "bias" not in name
    ]
    return _shortened(left_out, modules), _shortened(stacks, dict(model.named_parameters()))


def _is_plain(layer: nn.Linear) -> bool:
    """An adapter adds to a layer's product. A subclass may return more, as some routers do."""
    if type(layer).forward is nn.Linear.forward or is_4_bit_layer(layer):
        return True
    empty = {
        name: torch.empty(tensor.shape, device="meta")
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers())
    }
    rows = torch.empty(3, layer.in_features, device="meta")
    try:
        result = torch.func.functional_call(layer, empty, (rows,))
    except Exception:  # It takes other inputs than a product does.
        return False
    return isinstance(result, Tensor) and result.shape == (3, layer.out_features)


def _shortened(names: list[str], among: Collection[str]) -> list[str]:
    """PEFT matches the ends of names, so one such as "experts.down_proj" serves every block."""

    def end(name: str) -> str:
        return ".".join(name.split(".")[-2:])

    shared = set(map(end, set(among) - set(names)))
    return sorted({name if end(name) in shared else end(name) for name in names})
