"""Hands a model's parameters over to a new engine."""

from __future__ import annotations

import itertools
import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._autograd.gradients import Gradients
from overspill._autograd.hooks import Hooks
from overspill._autograd.last_uses import LastUses
from overspill._autograd.offloaded import Offloaded
from overspill._autograd.passes import Passes
from overspill._autograd.steps import Steps
from overspill._autograd.turns import Turns
from overspill._core import ConfigError
from overspill._engine import Engine
from overspill._models.arithmetic import Arithmetic, Usage
from overspill._parameters.copies import KernelCopies
from overspill._parameters.guard import Guard, become
from overspill._parameters.held import Held
from overspill._parameters.leases import Leases
from overspill._parameters.pending import Pending
from overspill._parameters.units import Unit, UnitChoice, divide
from overspill._settings import changed, config_of
from overspill._storage.saved_stage import SavedStage
from overspill._support.device import prepare_gpu
from overspill._support.tensors import DTYPES, bytes_of, tensor_at
from overspill._support.world import broadcast_json, find_world

if TYPE_CHECKING:
    from overspill._core import _Unit

_Named = dict[tuple[int, int], tuple[str, Tensor]]

#: What is planned for without the setting `tokens`, as in C++.
_USUAL_TOKENS = 4096


def offload(model: nn.Module, units: UnitChoice = None, **settings: Any) -> Engine:
    """Moves the model's parameters into an engine, in place. Every rank calls it.

    `units` lists the modules, or classes of them, that are fetched whole. The default finds the
    repeated blocks. Rank 0's weights and buffers win. See docs/settings.md for the settings.
    """
    return offload_with(model, units, config_of(settings), Usage())


def spec_of(units: list[Unit]) -> list[_Unit]:
    return [
        (
            u.name,
            [(n, [*p.shape], DTYPES[p.dtype], p.requires_grad) for n, p in u.parameters.items()],
        )
        for u in units
    ]


def with_workload(config: _core.Config, arithmetic: Arithmetic) -> _core.Config:
    """Without this the engine would take embeddings for products, and every expert for active."""
    result = _core.Config(config)
    if calls := arithmetic.calls(config.tokens or _USUAL_TOKENS):
        clips = arithmetic.usage.updates_after_backward
        _core.set_workload(result, calls, config.accumulate or 1, clips)
    return result


def offload_with(
    model: nn.Module,
    choice: UnitChoice,
    config: _core.Config,
    usage: Usage,
    *,
    read_weights: bool = True,
    saved: SavedStage | None = None,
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
    config = with_workload(config, Arithmetic(model, units, usage))

    def build(chosen: _core.Config) -> _core.Engine:
        return _core.Engine(spec_of(owners), chosen, find_world(config.timeout))

    core = saved.build(config, build) if saved else build(config)
    device = torch.device(core.plan.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if core.rank == 0 and automatic:
        print(f"overspill: stage {core.plan.stage} on {device}", file=sys.stderr)
    with torch.no_grad():
        if read_weights:
            _load(core, named)
        _share_buffers(core, model, device)
    return _attach(model, units, named, core, config.timeout)


def take_back(model: nn.Module, engine: Engine) -> None:
    """Closes the engine, and leaves parameters without values that can be offloaded again."""
    engine.close()
    for name, parameter in model.named_parameters():
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        become(parameter, Guard(Pending(name, like)))


def _attach(
    model: nn.Module, units: list[Unit], named: _Named, core: _core.Engine, timeout: float
) -> Engine:
    """Builds the parts, gives each the ones that it uses, and turns the parameters into guards."""
    plan = core.plan
    device = torch.device(plan.device)
    weights: list[Held] = []
    unit_sizes = [len(unit.parameters) for unit in units if unit.parameters]
    leases = Leases(core, device)
    copies = KernelCopies()
    gradients = Gradients(core, device, unit_sizes, weights)
    turns = Turns(timeout, lambda: leases.operations)
    last_uses = LastUses(core)
    passes = Passes(
        core, leases=leases, copies=copies, gradients=gradients, turns=turns, last_uses=last_uses
    )
    hooks = Hooks(passes)
    steps = Steps(
        core,
        weights,
        gradients=gradients,
        turns=turns,
        last_uses=last_uses,
        passes=passes,
        hooks=hooks,
    )
    for tensor_id, (name, parameter) in named.items():
        held = Offloaded(
            name,
            parameter,
            tensor_id,
            core,
            plan,
            leases=leases,
            copies=copies,
            gradients=gradients,
            passes=passes,
            steps=steps,
        )
        weights.append(held)
        become(parameter, Guard(held))
    hooks.attach(model, units, weights, plan.ranks)
    return Engine(model, core, gradients=gradients, passes=passes, hooks=hooks, steps=steps)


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
    backing = parameter.backing if isinstance(parameter, Guard) else None
    return backing if isinstance(backing, Pending) else None


def _values(name: str, parameter: Tensor) -> Tensor:
    if isinstance(parameter, Guard) and isinstance(parameter.backing, Pending):
        return parameter.geometry.within(parameter.backing.read_checked(name)).reshape(-1)
    return parameter.detach().reshape(-1)


def _load(core: _core.Engine, named: _Named) -> None:
    """Each rank reads its shard of the weights that all ranks can read. Rank 0 sends the rest."""
    empty = broadcast_json(core, [name for name, parameter in named.values() if parameter.is_meta])
    if empty:
        raise ConfigError(
            f"'{empty[0]}' is on the meta device, so it has no value. Build the model with "
            "overspill.from_pretrained or from_config, or with real weights on rank 0."
        )
    mine = [pending.origin if (pending := _pending(p)) else None for _, p in named.values()]
    origins = broadcast_json(core, mine)
    differs = any(origin not in (None, own) for origin, own in zip(origins, mine, strict=True))
    alike = core.mean(differs) == 0
    from_rank_0 = [
        key for key, origin in zip(named, origins, strict=True) if not (alike and origin)
    ]
    latest: dict[str, Tensor] = {}

    def fill(key: tuple[int, int], first: int, address: int, size: int) -> None:
        name, parameter = named[key]
        out = tensor_at(address, size, parameter.dtype)
        pending = _pending(parameter)
        if pending and pending.read_range and parameter.geometry == pending.whole:  # type: ignore[attr-defined]
            out.copy_(pending.read_range(first, len(out)))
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
