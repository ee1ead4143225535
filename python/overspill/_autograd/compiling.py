"""Compiles a model block by block."""

from __future__ import annotations

from typing import Any

from torch import nn

from overspill._parameters.units import divide


def compile_blocks(model: nn.Module, **options: Any) -> None:
    """Compiles each block in place, before or after `offload`. Options are `torch.compile`'s."""
    units = divide(model, None)
    modules = {unit.module for unit in units}
    for unit in units:
        innermost = len(modules.intersection(unit.module.modules())) == 1
        if innermost and (unit.name.rpartition(".")[2].isdigit() or len(unit.members) > 1):
            unit.module.compile(**options)
