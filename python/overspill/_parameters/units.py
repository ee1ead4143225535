"""Divides a model's parameters into the units that are fetched together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from overspill._core import ConfigError

UnitChoice = Iterable[nn.Module | type[nn.Module]] | type[nn.Module] | None

_SEQUENCES = (nn.ModuleList, nn.Sequential)


@dataclass
class Unit:
    name: str
    module: nn.Module
    #: The modules whose own parameters a call of `module` takes.
    members: list[nn.Module] = field(default_factory=list)
    #: Those of their parameters that no earlier unit has, by name.
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)


def divide(model: nn.Module, choice: UnitChoice) -> list[Unit]:
    """Makes a unit of each chosen module, each largest subtree without one, and each parent."""
    blocks = set(_repeated_blocks(model) if choice is None else _chosen(model, choice))
    units: dict[nn.Module, Unit] = {}

    def visit(name: str, module: nn.Module, unit: Unit | None, inside: bool) -> None:
        if module in units:
            return
        if unit is None or module in blocks or (not inside and _is_callable(module)):
            unit = units[module] = Unit(name or type(module).__name__, module)
            inside = module in blocks or blocks.isdisjoint(module.modules())
        unit.members.append(module)
        for child_name, child in module.named_children():
            if _has_parameters(child):
                visit(f"{name}.{child_name}".lstrip("."), child, unit, inside)

    visit("", model, None, False)
    names = {parameter: name for name, parameter in model.named_parameters()}
    for unit in units.values():
        for member in unit.members:
            for parameter in member.parameters(recurse=False):
                if parameter in names:
                    unit.parameters[names.pop(parameter)] = parameter
    return list(units.values())


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in filter(_has_parameters, module.children()):
        in_sequence = isinstance(module, _SEQUENCES) and not isinstance(child, _SEQUENCES)
        if in_sequence and _is_callable(child):
            yield child
        else:
            yield from _repeated_blocks(child)


def _chosen(model: nn.Module, choice: UnitChoice) -> Iterator[nn.Module]:
    for wanted in [choice] if isinstance(choice, type) else choice or []:
        found = [
            module
            for module in model.modules()
            if module is wanted or (isinstance(wanted, type) and isinstance(module, wanted))
        ]
        if not found:
            name = wanted if isinstance(wanted, type | str) else type(wanted)
            raise ConfigError(f"units lists {name!r}, which is no module or class of this model.")
        yield from found
