"""Turns --lora-targets into the layers and experts that PEFT adapts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._integrations.exports.adapter_names import unloadable
from overspill._integrations.models.towers import beside_the_text
from overspill._integrations.quantization.kinds import is_4_bit_layer


def targets_for(model: nn.Module, wanted: Sequence[str]) -> dict[str, Any]:
    """Keywords for PEFT's config. The names are checked, since PEFT ignores a misspelt one."""
    layers = [f".{name}" for name, module in model.named_modules() if hasattr(module, "weight")]
    stacked = [f".{name}" for name, weight in model.named_parameters() if weight.dim() == 3]
    modules = [w for w in wanted if any(name.endswith(f".{w}") for name in layers)]
    stacks = [w for w in wanted if any(name.endswith(f".{w}") for name in stacked)]
    if unknown := set(wanted) - {*modules, *stacks, "all-linear"}:
        known = sorted({name.rpartition(".")[2] for name in layers + stacked} - {"weight"})
        raise _core.ConfigError(
            f"--lora-targets names '{min(unknown)}', which the model lacks. Choose from "
            f"all-linear, {', '.join(known)}."
        )
    ends = tuple(f".{name}" for name in modules)
    if lost := unloadable(model, (name[1:] for name in layers if name.endswith(ends))):
        raise _core.ConfigError(
            f"PEFT could not load an adapter of '{lost[0]}'. Leave it out of --lora-targets."
        )
    if "all-linear" not in wanted:
        return {"target_modules": modules, "target_parameters": stacks or None}
    if modules:
        raise _core.ConfigError(
            f"all-linear cannot be combined with the layer '{modules[0]}'. Name every layer in "
            "--lora-targets."
        )
    left_out, experts = _all_linear(model)
    return {
        "target_modules": "all-linear",
        "exclude_modules": left_out or None,
        "target_parameters": stacks or experts or None,
    }


def _all_linear(model: Any) -> tuple[list[str], list[str]]:
    """Corrects PEFT's "all-linear", which takes every linear layer and misses most fused experts.

    Returns the names of the layers to leave out, and of the stacks of experts to adapt.
    """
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
    except Exception:  # Its forward takes other inputs than a linear layer's.
        return False
    return isinstance(result, Tensor) and result.shape == (3, layer.out_features)


def _shortened(names: list[str], among: Collection[str]) -> list[str]:
    """Shortens names to suffixes such as "experts.down_proj", which PEFT matches in every block."""

    def end(name: str) -> str:
        return ".".join(name.split(".")[-2:])

    shared = set(map(end, set(among) - set(names)))
    return sorted({name if end(name) in shared else end(name) for name in names})
