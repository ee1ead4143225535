"""Chooses a model's units for the device that it will run on."""

from __future__ import annotations

import torch
from torch import nn

from overspill import _core
from overspill._integrations.models.expert_groups import group_experts
from overspill._library.api.weights import Unit, UnitChoice, divide, split_stacks

#: The share of a GPU's memory for the units in use. The rest is for activations and staging.
_SHARE = 0.75


def units_for(
    model: nn.Module,
    choice: UnitChoice,
    config: _core.Config,
    ranks: int,
    machine: _core.Machine | None = None,
) -> list[Unit]:
    """The chosen units, or else the blocks, split where they are too large for the device.

    `machine` is the one that is planned for, if it is not this one. It may regroup experts in
    place, which gives them new parameters.
    """
    units = _divide(model, choice, config, ranks, machine)
    owners = {name: unit for unit in units for name in unit.parameters}
    for whole, parts in split_stacks(model).items():
        first = 0
        for name in parts:
            owners[name].rows[name] = whole, first
            first += len(owners[name].parameters[name])
    return units


def _divide(
    model: nn.Module,
    choice: UnitChoice,
    config: _core.Config,
    ranks: int,
    machine: _core.Machine | None,
) -> list[Unit]:
    shared = config.device_memory is None  # If so, PyTorch allocates from the same memory.
    memory = _device_bytes(config, ranks, machine) if shared else config.device_memory
    if choice is not None or memory is None:
        return divide(model, choice)

    def needs(module: nn.Module) -> int:
        """Bytes of a plan's fewest slots, and of autograd's gradient if `shared`."""
        weights = sum(p.nbytes for p in module.parameters())
        gradients = sum(p.nbytes for p in module.parameters() if p.requires_grad)
        weight_slots, gradient_slots = _core.fewest_slots(ranks)
        return weight_slots * weights + (gradient_slots + shared) * gradients

    # Groups rename parameters, so they are made only where nothing else could fit.
    group_experts(model, lambda stack: needs(stack) > memory)
    return divide(model, None, lambda module: needs(module) > memory * (_SHARE if shared else 1))


def _device_bytes(config: _core.Config, ranks: int, machine: _core.Machine | None) -> int | None:
    """The device's total memory. Free memory would differ between ranks, and so would the units."""
    if machine is not None:
        return machine.device_memory if machine.gpus else None
    if config.device == "cpu":
        return None
    own = ranks == 1 and ":" in config.device
    gpus = [torch.device(config.device).index] if own else range(torch.cuda.device_count())
    return min((torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus), default=None)
