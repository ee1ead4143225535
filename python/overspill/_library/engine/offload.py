"""Hands a model's parameters over to a new engine."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable

import torch
from torch import nn

from overspill import _core
from overspill._library.checkpoints.saved_stage import SavedStage
from overspill._library.engine.engine import Engine
from overspill._library.engine.offloaded import Offloaded
from overspill._library.engine.saving import share_entries
from overspill._library.integration import Integration
from overspill._library.lockstep.lockstep import Lockstep
from overspill._library.modules.attachment import Hooks
from overspill._library.modules.compiling import without_compiler
from overspill._library.optimizers.adoption import refuse_other_optimizers
from overspill._library.optimizers.moment_owners import OPTIMIZERS
from overspill._library.optimizers.steps import Steps
from overspill._library.parameters.buffers import share_buffers
from overspill._library.parameters.guard import Guard, become
from overspill._library.parameters.handover import Named, load_weights, spec_of
from overspill._library.parameters.held import Held
from overspill._library.parameters.host_copies import HostCopies
from overspill._library.parameters.pending import Pending
from overspill._library.parameters.refusals import ParameterPlaces, require_supported
from overspill._library.parameters.splits import follow_split
from overspill._library.parameters.transposes import tie_transposes, transposed_pairs
from overspill._library.parameters.units import Unit
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.parts import Parts
from overspill._library.settings import changed
from overspill._support.attendance import Attendance
from overspill._support.device import prepare_gpu
from overspill._support.heap import keep_pages_for_gradients
from overspill._support.interrupts import let_ctrl_c_end_waits
from overspill._support.progress import byte_progress
from overspill._support.world import find_world

#: The `Gradients` of each engine that has not been freed yet.
_gradients_of_engines: weakref.WeakSet[Gradients] = weakref.WeakSet()


def build_engine(
    model: nn.Module,
    config: _core.Config,
    integration: Integration,
    *,
    read_weights: bool = True,
    saved: SavedStage | None = None,
) -> Engine:
    """Without `read_weights`, a checkpoint must be loaded next. `saved` is the saved stage."""
    model = without_compiler(model)
    require_supported(model)
    let_ctrl_c_end_waits()
    _free_dropped_engines()
    automatic = config.device == "auto"
    if config.device != "cpu":
        config = changed(config, device=prepare_gpu(config.device))
    ranks = find_world(config.timeout).size
    units = integration.units(model, config, ranks)
    if size := config.slice_tokens or integration.slice_tokens(model, units, config, ranks):
        config = changed(config, slice_tokens=size)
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
    return _attach(model, units, named, core, config, integration)


def replace_engine(model: nn.Module, engine: Engine, offload_again: Callable[[], None]) -> None:
    """Closes the engine, and calls `offload_again` on the model, which by then has no values."""

    def weights() -> list[Held]:
        return list(filter(None, map(Held.of, model.parameters())))

    # Without their values, nothing else would show which parameters are transposes.
    pairs = {held.name: held.transpose.name for held in weights() if held.transpose}
    engine.close()
    for name, parameter in model.named_parameters():
        like = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
        become(parameter, Guard(Pending(name, like)))
    offload_again()
    tie_transposes(weights(), pairs)


def _free_dropped_engines() -> None:
    """A model and its engine refer to each other, so only the collector frees their memory."""
    if any(not gradients.closed for gradients in _gradients_of_engines):
        gc.collect()
        gc.collect()  # A graph that the model kept has held on to the parameters until now.


def _describe(weights: list[Held], units: list[Unit], config: _core.Config) -> None:
    rows = {name for unit in units for name in unit.rows}
    matrices = {name for unit in units for name in unit.matrices}
    for held in weights:
        held.is_rows, held.is_block_matrix = held.name in rows, held.name in matrices
        if config.moments == "fp32":
            held.moments = _core.moment_count(config, held.is_block_matrix)
        if config.gradient_dtype == "fp32":
            held.gradient_dtype = torch.float32


def _attach(
    model: nn.Module,
    units: list[Unit],
    named: Named,
    core: _core.Engine,
    config: _core.Config,
    integration: Integration,
) -> Engine:
    """Builds the parts, and turns the parameters into guards."""
    owners = [unit.parameters.values() for unit in units if unit.parameters]
    parts = Parts(core, model, [len(parameters) for parameters in owners], config.timeout)
    _gradients_of_engines.add(parts.gradients)
    if parts.device.type == "cpu":
        sizes = ([p.nbytes for p in unit if p.requires_grad] for unit in owners)
        keep_pages_for_gradients(sizes, threads=core.plan.lockstep)
    places, checks = ParameterPlaces(), integration.step_checks(core)
    parts.forward.input_observers.append(checks.note_inputs)
    attendance = Attendance(core, find_world(config.timeout))
    steps = Steps(parts, places, checks, HostCopies(core, config.nvme_dirs), attendance)
    refuse_other_optimizers()
    pairs = transposed_pairs(model)
    for tensor_id, (name, parameter) in named.items():
        parts.weights.append(held := Offloaded(name, parameter, tensor_id, parts, steps))
        become(parameter, Guard(held))
    _describe(parts.weights, units, config)
    tie_transposes(parts.weights, pairs)
    places.note(model)
    hooks = Hooks(parts, model, units, share_entries, config.slice_tokens)
    lockstep = Lockstep(parts, model, units, config.timeout)
    return Engine(model, parts, hooks, steps, lockstep, integration)
