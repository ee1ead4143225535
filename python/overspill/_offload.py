"""Hands a model's parameters over to a new engine."""

from __future__ import annotations

import ctypes
import itertools
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._core import ConfigError
from overspill._device import prepare_gpu
from overspill._engine import Engine
from overspill._guard import Guard, become
from overspill._held import DTYPES, Held, bytes_of
from overspill._hooks import Hooks
from overspill._passes import Passes
from overspill._pending import Pending
from overspill._settings import changed, for_this_machine
from overspill._units import Unit, UnitChoice, divide
from overspill._world import broadcast_json, find_world

if TYPE_CHECKING:
    from overspill._core import _Unit

_Named = dict[tuple[int, int], tuple[str, Tensor]]


def offload(model: nn.Module, units: UnitChoice = None, **settings: Any) -> Engine:
    """Moves the model's parameters into an engine, in place. Every rank calls it.

    `units` lists the modules, or classes of them, that are fetched whole. The default finds the
    repeated blocks. Rank 0's weights and buffers win. See docs/settings.md for the settings.
    """
    return offload_with(model, units, for_this_machine(changed(_core.Config(), **settings)))


def spec_of(units: list[Unit]) -> list[_Unit]:
    return [
        (
            u.name,
            [(n, [*p.shape], DTYPES[p.dtype], p.requires_grad) for n, p in u.parameters.items()],
        )
        for u in units
    ]


def offload_with(
    model: nn.Module, choice: UnitChoice, config: _core.Config, *, read_weights: bool = True
) -> Engine:
    """Without `read_weights`, the engine is of no use until it has loaded a checkpoint."""
    _require_supported(model)
    units = divide(model, choice)
    owners = [unit for unit in units if unit.parameters]
    named: _Named = {
        (place, index): item
        for place, unit in enumerate(owners)
        for index, item in enumerate(unit.parameters.items())
    }
    automatic = config.device == "auto"
    if config.device != "cpu":
        config = changed(config, device=prepare_gpu(config.device))
    core = _core.Engine(spec_of(owners), config, find_world(config.timeout))
    device = torch.device(core.plan.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if core.rank == 0 and automatic:
        print(f"overspill: stage {core.plan.stage} on {device}", file=sys.stderr)
    with torch.no_grad():
        if read_weights:
            _load(core, named)
        _share_buffers(core, model, device)

    passes = Passes(core, [len(unit.parameters) for unit in owners], config.timeout)
    for (unit_index, index), (name, parameter) in named.items():
        home = Held(passes, name, parameter, unit_index, index)
        passes.homes.append(home)
        become(parameter, Guard(home))
    return Engine(model, passes, Hooks(model, units, passes))


def _require_supported(model: nn.Module) -> None:
    spans = []
    for name, parameter in model.named_parameters():
        if problem := _problem_with(parameter):
            raise ConfigError(f"'{name}' {problem}.")
        if not isinstance(parameter, Guard) and parameter.is_contiguous() and parameter.data_ptr():
            spans.append((parameter.data_ptr(), parameter.nbytes, name))
    for (start, size, name), (next_start, _, other) in itertools.pairwise(sorted(spans)):
        if next_start < start + size:
            raise ConfigError(
                f"'{name}' and '{other}' share memory but are two parameters. To tie them, assign "
                "one parameter to both places."
            )


def _problem_with(parameter: Tensor) -> str | None:
    if Held.of(parameter):
        return "is offloaded already. Use its engine, or load the model again"
    if isinstance(parameter, nn.UninitializedParameter):
        return "has no shape yet. Run one batch through the model before offload"
    if parameter.dtype not in DTYPES:
        return f"is {parameter.dtype}. Convert the model to torch.bfloat16 or torch.float32"
    if type(parameter.data) not in (Tensor, Guard) or parameter.layout != torch.strided:
        return "is sparse, quantised or distributed. Give offload the plain model"
    if parameter.grad is not None:
        return "has a gradient, which would be lost. Call zero_grad() before offload"
    if parameter._use_count() > 1:
        return "is still used by a view or an earlier loss. Delete those before offload"
    return None


def _pending(parameter: Tensor) -> Pending | None:
    home = parameter.home if isinstance(parameter, Guard) else None
    return home if isinstance(home, Pending) else None


def _values(name: str, parameter: Tensor) -> Tensor:
    if isinstance(parameter, Guard) and isinstance(parameter.home, Pending):
        return parameter.geometry.within(parameter.home.read_checked(name)).reshape(-1)
    return parameter.detach().reshape(-1)


def _load(core: _core.Engine, named: _Named) -> None:
    """Each rank reads its own shard of what all have alike. The rest comes from rank 0."""
    empty = broadcast_json(core, [name for name, parameter in named.values() if parameter.is_meta])
    if empty:
        raise ConfigError(
            f"'{empty[0]}' is on the meta device, so it has no value. Build the model with "
            "overspill.from_pretrained or from_config, or with real weights on rank 0."
        )
    mine = [home.origin if (home := _pending(p)) else None for _, p in named.values()]
    origins = broadcast_json(core, mine)
    differs = any(origin not in (None, own) for origin, own in zip(origins, mine, strict=True))
    alike = core.mean(differs) == 0
    from_rank_0 = [
        key for key, origin in zip(named, origins, strict=True) if not (alike and origin)
    ]
    latest: dict[str, Tensor] = {}

    def fill(key: tuple[int, int], first: int, address: int, size: int) -> None:
        name, parameter = named[key]
        out = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=parameter.dtype)
        home = _pending(parameter)
        if home and home.read_range and parameter.geometry == home.whole:  # type: ignore[attr-defined]
            out.copy_(home.read_range(first, len(out)))
            return
        if name not in latest:
            latest.clear()
            latest[name] = _values(name, parameter)
        out.copy_(latest[name][first : first + len(out)])

    core.load_weights(fill, from_rank_0)


def _share_buffers(core: _core.Engine, model: nn.Module, device: torch.device) -> None:
    buffers = dict(model.named_buffers())
    empty = broadcast_json(core, [name for name, buffer in buffers.items() if buffer.is_meta])
    if empty:
        raise ConfigError(
            f"The buffer '{empty[0]}' is on the meta device. Give it a value on rank 0."
        )
    moved = {}
    for buffer in buffers.values():
        if core.plan.ranks == 1:
            moved[buffer] = buffer.to(device)
            continue
        values = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu")
        if core.rank == 0:
            values.copy_(buffer)
        core.broadcast(bytes_of(values))
        moved[buffer] = buffer.copy_(values) if buffer.device == device else values.to(device)
    for module in model.modules():
        for name, held in module._buffers.items():
            if held is not None:
                module._buffers[name] = moved[held]
