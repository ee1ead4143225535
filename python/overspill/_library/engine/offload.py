"""Hands a model's parameters over to a new engine."""

from __future__ import annotations

import gc
import logging
import sys
import weakref
from typing import Any

import torch
from torch import nn

from overspill import _core
from overspill._integrations.models.arithmetic import Arithmetic, Usage, checkpoints_blocks
from overspill._integrations.models.division import units_for
from overspill._integrations.models.expert_groups import follow_split
from overspill._integrations.models.hints import OFF_DEVICE, with_workload
from overspill._library.activations.activations import Activations
from overspill._library.checkpoints.optimizer_state import OPTIMIZERS
from overspill._library.checkpoints.saved_stage import SavedStage
from overspill._library.engine.engine import Engine
from overspill._library.engine.offloaded import Offloaded
from overspill._library.modules.attachment import Hooks
from overspill._library.modules.compiling import without_compiler
from overspill._library.modules.forwards import Parts
from overspill._library.modules.lending import Lender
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
from overspill._library.parameters.units import Unit, UnitChoice
from overspill._library.parameters.wrappers import require_unwrapped
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.last_uses import LastUses
from overspill._library.passes.passes import Passes
from overspill._library.passes.turns import Turns
from overspill._library.settings import changed, config_of
from overspill._support.device import prepare_gpu
from overspill._support.interrupts import let_ctrl_c_end_waits
from overspill._support.progress import byte_progress
from overspill._support.world import find_world

#: Those of the engines that have been built and not freed yet.
_gradients_of_engines: weakref.WeakSet[Gradients] = weakref.WeakSet()


def offload(model: nn.Module, units: UnitChoice = None, **settings: Any) -> Engine:
    """Moves the model's parameters into an engine, in place. Every rank calls it.

    `units` lists the modules, or classes of them, that are fetched whole. The default finds the
    repeated blocks. Rank 0's weights and buffers win. See docs/settings.md for the settings.

    The default units are:
    - each member of a ModuleList or a Sequential, or its inner blocks if it mostly consists of
      repeated ones that are not experts;
    - each largest subtree between the blocks, such as the embedding;
    - the children of any of those that is too large for the device, and so on down.
    A unit needs room for its weights twice and its gradients once, and on several ranks for each
    once more. It is too large if that exceeds `device_memory`. If that is `auto`, PyTorch's copy of
    the gradients counts too, and the limit is three quarters of the GPU. On the CPU, modules are
    split only if `device_memory` is set.

    A stack of transformers' fused experts that cannot fit becomes up to 16 new parameters, such as
    `experts.groups.0.down_proj`, also in an optimizer that holds it. Exports and checkpoints hold
    the whole stack. Experts that are tied, or that PEFT adapts or trains, are never split.

    The GPU is the one that `torch.cuda.set_device` chose. If that is GPU 0, each rank takes the GPU
    of its local rank. PyTorch's cache is emptied first. On the CPU, glibc is told to keep up to 256
    MB of freed memory, unless `MALLOC_TRIM_THRESHOLD_` or a similar variable is set.
    """
    config = config_of(settings)
    model = without_compiler(model)
    recomputes = checkpoints_blocks(model)
    if recomputes is None:  # A home that the user has named gets room for either case.
        recomputes = config.activations not in OFF_DEVICE
    return offload_with(model, units, config, Usage(recomputes_blocks=recomputes))


def offload_with(
    model: nn.Module,
    choice: UnitChoice,
    config: _core.Config,
    usage: Usage,
    *,
    working_bytes: int = 0,
    read_weights: bool = True,
    saved: SavedStage | None = None,
) -> Engine:
    """Without `read_weights`, the engine is of no use until it has loaded a checkpoint.

    `working_bytes` is what the trainer needs on the device besides what forward keeps, if known.
    """
    model = without_compiler(model)
    require_unwrapped(model)
    require_supported(model)
    let_ctrl_c_end_waits()
    _free_dropped_engines()
    automatic = config.device == "auto"
    if config.device != "cpu":
        config = changed(config, device=prepare_gpu(config.device))
    units = units_for(model, choice, config, find_world(config.timeout).size)
    for optimizer in OPTIMIZERS:
        follow_split(optimizer)
    owners = [unit for unit in units if unit.parameters]
    named: Named = {
        (place, index): item
        for place, unit in enumerate(owners)
        for index, item in enumerate(unit.parameters.items())
    }
    arithmetic = Arithmetic(model, units, usage)

    def build(chosen: _core.Config) -> _core.Engine:
        return _build(owners, chosen, arithmetic, working_bytes)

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


def _free_dropped_engines() -> None:
    """A model and its engine refer to each other, so only the collector frees their memory."""
    if any(not gradients.closed for gradients in _gradients_of_engines):
        gc.collect()
        gc.collect()  # A graph that the model kept has held on to the parameters until now.


def _build(
    owners: list[Unit], config: _core.Config, arithmetic: Arithmetic, working_bytes: int
) -> _core.Engine:
    def build(*, keeps: bool) -> _core.Engine:
        planned = with_workload(config, arithmetic, working_bytes, keeps=keeps)
        world = find_world(config.timeout)
        with byte_progress("pinning memory", shown=world.rank == 0) as planned.on_pinning:
            return _core.Engine(spec_of(owners), planned, world)

    try:
        core = build(keeps=True)
        has_room = core.plan.kept_activation_bytes["device"] <= core.plan.activation_bytes
    except _core.CapacityError:
        # A hint limits nothing, and the real batches may be smaller. For `auto`, C++ sees to that.
        if working_bytes or not config.tokens or config.activations != "device":
            raise
        core, has_room = build(keeps=False), False
    if not has_room and config.tokens and core.rank == 0:
        tokens = arithmetic.usage.tokens or config.tokens
        logging.getLogger("overspill").warning(
            "Forward is estimated to keep %s for %d tokens, and the plan has no room for that. If "
            "the device runs out of memory, checkpoint the blocks, use a smaller micro-batch, or "
            "give nvme_dirs and leave activations on auto.",
            _core.format_size(arithmetic.kept_bytes(tokens)),
            tokens,
        )
    return core


def _attach(
    model: nn.Module, units: list[Unit], named: Named, core: _core.Engine, timeout: float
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
    )
    moves = any(plan.kept_activation_bytes[tier] for tier in OFF_DEVICE)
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
    return Engine(model, core, gradients=gradients, passes=passes, hooks=hooks, steps=steps)
