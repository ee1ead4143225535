"""Hands a model's parameters over to a new engine."""

from __future__ import annotations

import gc
import sys
import weakref

import torch
from torch import nn

from overspill import _core
from overspill._library.activations.activations import Activations
from overspill._library.checkpoints.saved_stage import SavedStage
from overspill._library.engine.engine import Engine
from overspill._library.engine.offloaded import Offloaded
from overspill._library.integration import Integration
from overspill._library.modules.attachment import Hooks
from overspill._library.modules.compiling import without_compiler
from overspill._library.modules.forwards import Parts
from overspill._library.modules.lending import Lender
from overspill._library.optimizers.moment_owners import OPTIMIZERS
from overspill._library.optimizers.steps import Steps
from overspill._library.parameters.buffers import FollowedBuffers, share_buffers
from overspill._library.parameters.guard import Guard, become
from overspill._library.parameters.handover import (
    Named,
    load_weights,
    require_supported,
    spec_of,
    transposed_pairs,
)
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import Leases
from overspill._library.parameters.lent import LentWeights
from overspill._library.parameters.pending import Pending
from overspill._library.parameters.places import ParameterPlaces
from overspill._library.parameters.splits import follow_split
from overspill._library.parameters.units import Unit
from overspill._library.parameters.wrappers import require_unwrapped
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.last_uses import LastUses
from overspill._library.passes.passes import Passes
from overspill._library.passes.turns import Turns
from overspill._library.settings import changed
from overspill._support.device import prepare_gpu
from overspill._support.interrupts import let_ctrl_c_end_waits
from overspill._support.progress import byte_progress
from overspill._support.world import find_world

#: Those of the engines that have been built and not freed yet.
_gradients_of_engines: weakref.WeakSet[Gradients] = weakref.WeakSet()


def build_engine(
    model: nn.Module,
    config: _core.Config,
    integration: Integration,
    *,
    read_weights: bool = True,
    saved: SavedStage | None = None,
) -> Engine:
    """Without `read_weights`, the engine must load a checkpoint first. `saved` is its stage."""
    model = without_compiler(model)
    require_unwrapped(model)
    require_supported(model)
    let_ctrl_c_end_waits()
    _free_dropped_engines()
    automatic = config.device == "auto"
    if config.device != "cpu":
        config = changed(config, device=prepare_gpu(config.device))
    units = integration.units(model, config, find_world(config.timeout).size)
    for optimizer in OPTIMIZERS:
        follow_split(optimizer)
    owners = [unit for unit in units if unit.parameters]
    named: Named = {
        (place, index): item
        for place, unit in enumerate(owners)
        for index, item in enumerate(unit.parameters.items())
    }

    def build_core(planned: _core.Config) -> _core.Engine:
        world = find_world(config.timeout)
        with byte_progress("pinning memory", shown=world.rank == 0) as planned.on_pinning:
            return _core.Engine(spec_of(owners), planned, world)

    def build(chosen: _core.Config) -> _core.Engine:
        return integration.build_with_workload(model, units, chosen, build_core)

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
    return _attach(model, units, named, core, config.timeout, integration)


def take_back(model: nn.Module, engine: Engine) -> None:
    """Closes the engine, and leaves parameters without values that can be offloaded again."""
    engine.close()
    for name, parameter in model.named_parameters():
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        become(parameter, Guard(Pending(name, like)))


def _free_dropped_engines() -> None:
    """A model and its engine refer to each other, so only the collector frees their memory."""
    if any(not gradients.closed for gradients in _gradients_of_engines):
        gc.collect()
        gc.collect()  # A graph that the model kept has held on to the parameters until now.


def _attach(
    model: nn.Module,
    units: list[Unit],
    named: Named,
    core: _core.Engine,
    timeout: float,
    integration: Integration,
) -> Engine:
    """Builds the parts, gives each the ones that it uses, and turns the parameters into guards."""
    plan = core.plan
    device = torch.device(plan.device)
    weights: list[Held] = []
    unit_sizes = [len(unit.parameters) for unit in units if unit.parameters]
    leases = Leases(core, device, len(unit_sizes))
    lent = LentWeights(leases)
    gradients = Gradients(core, device, unit_sizes, weights)
    _gradients_of_engines.add(gradients)
    places = ParameterPlaces()
    turns = Turns(timeout, lambda: leases.operations)
    last_uses = LastUses(core)
    passes = Passes(
        core,
        leases=leases,
        lent=lent,
        gradients=gradients,
        turns=turns,
        last_uses=last_uses,
        buffers=FollowedBuffers(core, model),
        checks=integration.step_checks(core),
    )
    moves = any(plan.kept_activation_bytes[tier] for tier in ("host", "nvme"))
    activations = Activations(core, passes) if moves else None
    hooks = Hooks(Parts(passes, Lender(passes, lent), activations, leases.most_pins))
    steps = Steps(
        core,
        weights,
        gradients=gradients,
        turns=turns,
        last_uses=last_uses,
        passes=passes,
        places=places,
    )
    pairs = transposed_pairs(model)
    for tensor_id, (name, parameter) in named.items():
        held = Offloaded(
            name,
            parameter,
            tensor_id,
            core,
            plan,
            leases=leases,
            lent=lent,
            gradients=gradients,
            passes=passes,
            steps=steps,
        )
        weights.append(held)
        become(parameter, Guard(held))
    by_name = {held.name: held for held in weights}
    for name, other in pairs.items():
        by_name[name].transpose = by_name[other]
    places.note(model)
    hooks.attach(model, units, weights, plan.ranks)
    return Engine(
        model, core, integration, gradients=gradients, passes=passes, hooks=hooks, steps=steps
    )
