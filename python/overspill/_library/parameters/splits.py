"""Parameters that were split by rows before offload, because no unit could hold them whole."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor, nn

from overspill._core import UsageError
from overspill._library.parameters.guard import Guard, become
from overspill._library.parameters.pending import Pending


class SplitModule(nn.Module):
    """Replaces a stack of experts. Each group has some rows of each of the stack's parameters."""

    groups: nn.ModuleList


class _Split(Pending):
    """Backs a stack's former parameter, so that code that still holds it gets an error."""

    def __init__(self, name: str, like: Tensor, parts: dict[str, nn.Parameter]) -> None:
        super().__init__(name, like, make=self._refuse)
        self.parts = parts

    def gradient(self, guard: Guard) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise UsageError(
            f"'{self.name}' was split into groups of experts, which have parameters of their own. "
            "Give Engine.adopt the optimizer, and ask the model for its parameters after offload."
        )


def split_stacks(model: nn.Module) -> dict[str, list[str]]:
    """For each parameter that was split, its name and those of its parts."""
    return {
        f"{path}.{name}": [f"{path}.groups.{index}.{name}" for index in range(len(module.groups))]
        for path, module in model.named_modules()
        if isinstance(module, SplitModule)
        for name, _ in module.groups[0].named_parameters()
    }


def note_splits(model: nn.Module, before: Mapping[str, Tensor]) -> None:
    """Points each of the model's former parameters that is now split to its parts."""
    for name, parts in split_stacks(model).items():
        if (whole := before.get(name)) is not None:
            become(whole, Guard(_Split(name, whole, {n: model.get_parameter(n) for n in parts})))


def follow_split(optimizer: torch.optim.Optimizer) -> None:
    """Replaces each split parameter in the optimizer by its parts."""
    for group in optimizer.param_groups:
        named: list[tuple[str | None, Tensor]] = []
        for name, whole in itertools.zip_longest(group.get("param_names", ()), group["params"]):
            backing = whole.backing if isinstance(whole, Guard) else None
            named += backing.parts.items() if isinstance(backing, _Split) else [(name, whole)]
        group["params"][:] = [parameter for _, parameter in named]
        if "param_names" in group:
            group["param_names"][:] = [name for name, _ in named]
