"""Hands a model's parameters over to a new engine."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from overspill import _core
from overspill._autograd.gradients import Gradients
from overspill._autograd.hooks import Hooks
from overspill._autograd.last_uses import LastUses
from overspill._autograd.offloaded import Offloaded
from overspill._autograd.passes import Passes
from overspill._autograd.steps import Steps
from overspill._autograd.turns import Turns
from overspill._engine import Engine
from overspill._models.arithmetic import Arithmetic, Usage
from overspill._parameters.copies import KernelCopies
from overspill._parameters.guard import Guard, become
from overspill._parameters.handover import Named, load_weights, require_supported, share_buffers
from overspill._parameters.handover import spec_of as spec_of
from overspill._parameters.held import Held
from overspill._parameters.leases import Leases
from overspill._parameters.pending import Pending
from overspill._parameters.units import Unit, UnitChoice, divide
from overspill._settings import changed, config_of
from overspill._storage.saved_stage import SavedStage
from overspill._support.device import prepare_gpu
from overspill._support.world import find_world

#: What is planned for without the setting `tokens`, as in C++.
_USUAL_TOKENS = 4096


def offload(model: nn.Module, units: UnitChoice = None, **settings: Any) -> Engine:
    """Moves the model's parameters into an engine, in place. Every rank calls it.

    `units` lists the modules, or classes of them, that are fetched whole. The default finds the
    repeated blocks. Rank 0's weights and buffers win. See docs/settings.md for the settings.
    """
    return offload_with(model, units, config_of(settings), Usage())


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
    require_supported(model)
    units = divide(model, choice)
    owners = [unit for unit in units if unit.parameters]
    named: Named = {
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
            load_weights(core, named)
        share_buffers(core, model, device)
    return _attach(model, units, named, core, config.timeout)


def take_back(model: nn.Module, engine: Engine) -> None:
    """Closes the engine, and leaves parameters without values that can be offloaded again."""
    engine.close()
    for name, parameter in model.named_parameters():
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        become(parameter, Guard(Pending(name, like)))


def _attach(
    model: nn.Module, units: list[Unit], named: Named, core: _core.Engine, timeout: float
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
