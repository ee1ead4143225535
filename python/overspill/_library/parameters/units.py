"""Divides a model's parameters into the units that are fetched together."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch import nn

from overspill._core import ConfigError

UnitChoice = Iterable[nn.Module | type[nn.Module]] | type[nn.Module] | None

_SEQUENCES = (nn.ModuleList, nn.Sequential)
_EXPERTS = re.compile("expert|moe", re.IGNORECASE)
#: A shorter run of plain layers is taken for a part of one block, such as its MLP.
_LAYERS_IN_A_STAGE = 4


@dataclass
class Unit:
    name: str
    module: nn.Module
    #: The modules whose own parameters a call of `module` takes.
    members: list[nn.Module] = field(default_factory=list)
    #: Those of their parameters that no earlier unit has, by name.
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    #: The block that it is a part of, if that was too large for one unit.
    part_of: nn.Module | None = None
    #: For each parameter that is a range of a larger tensor's rows: its name and the first row.
    rows: dict[str, tuple[str, int]] = field(default_factory=dict)
    #: The parameters that are matrices of a repeated block, or stacks of experts' matrices.
    matrices: set[str] = field(default_factory=set)


def divide(
    model: nn.Module, choice: UnitChoice, too_large: Callable[[nn.Module], bool] = lambda _: False
) -> list[Unit]:
    """Makes a unit of each chosen module, each largest subtree without one, and each parent.

    A module that is `too_large` is split along its children.
    """
    blocks = set(_repeated_blocks(model) if choice is None else _chosen(model, choice))
    units: dict[nn.Module, Unit] = {}

    def visit(name: str, module: nn.Module, unit: Unit | None, inside: bool) -> None:
        if module in units:
            return
        if unit is None or module in blocks or (not inside and _is_callable(module)):
            block = unit.part_of if unit else None
            inside = module in blocks or blocks.isdisjoint(module.modules())
            if inside and too_large(module):
                inside, block = False, module if module in blocks else block
            unit = units[module] = Unit(name or type(module).__name__, module, part_of=block)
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
    matrices = _block_matrices(model)
    for unit in units.values():
        unit.matrices = {name for name, each in unit.parameters.items() if each in matrices}
    return list(units.values())


def _block_matrices(model: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for block in _repeated_blocks(model)
        for path, module in block.named_modules()
        for name, parameter in module.named_parameters(path, recurse=False)
        if parameter.dim() in ((2, 3) if _EXPERTS.search(name) else (2,))
        and not (isinstance(module, nn.Embedding) or name.endswith("bias"))
    }


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_callable(module: nn.Module) -> bool:
    """The wrapper that `torch.compile` returns has its `forward` on the instance."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in filter(_has_parameters, module.children()):
        in_sequence = isinstance(module, _SEQUENCES) and not isinstance(child, _SEQUENCES)
        if in_sequence and _is_callable(child) and not _is_stage(child):
            yield child
        else:
            yield from _repeated_blocks(child)


def _is_stage(module: nn.Module) -> bool:
    """Whether the module is a stack of blocks: most of its weights are in repeated modules."""
    if type(module).forward is nn.Module.forward:  # It was compiled as a whole.
        return False
    repeated = {parameter for block in _runs(module) for parameter in block.parameters()}
    return 2 * sum(p.numel() for p in repeated) > sum(p.numel() for p in module.parameters())


def _runs(module: nn.Module) -> Iterator[nn.Module]:
    """The modules whose class repeats in a sequence. Experts run in parallel, so do not count."""
    children = {name: child for name, child in module.named_children() if _has_parameters(child)}
    counts = Counter(map(type, children.values()))
    for name, child in children.items():
        if _EXPERTS.search(name) or type(child).__name__.endswith(("Expert", "Experts")):
            continue
        # An adapter's wrapper has children, and is still one layer.
        is_layer = hasattr(child, "weight") or not any(map(_has_parameters, child.children()))
        least = _LAYERS_IN_A_STAGE if is_layer else 2
        if isinstance(module, _SEQUENCES) and _is_callable(child) and counts[type(child)] >= least:
            yield child
        else:
            yield from _runs(child)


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
