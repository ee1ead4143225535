"""Chooses a model's units for the device that it will run on."""

from __future__ import annotations

import torch
from torch import nn

from overspill import _core
from overspill._parameters.units import Unit, UnitChoice, divide


def units_for(
    model: nn.Module,
    choice: UnitChoice,
    config: _core.Config,
    ranks: int,
    machine: _core.Machine | None = None,
) -> list[Unit]:
    """The chosen units, or else the blocks, split where they are too large for the device.

    `machine` is the one that is planned for, if it is not this one.
    """
    room = _device_bytes(config, ranks, machine)
    if choice is not None or room is None:
        return divide(model, choice)

    def too_large(module: nn.Module) -> bool:
        weights = sum(p.nbytes for p in module.parameters())
        gradients = sum(p.nbytes for p in module.parameters() if p.requires_grad)
        # The fewest slots that a plan can have, and the gradient that autograd holds.
        spare = ranks > 1
        return (2 + spare) * weights + (2 + spare) * gradients > room

    return divide(model, None, too_large)


def _device_bytes(config: _core.Config, ranks: int, machine: _core.Machine | None) -> int | None:
    """It must be the same on every rank, so what is free now does not count."""
    if machine is not None:
        return machine.device_memory if machine.gpus else None
    if config.device == "cpu":
        return None
    own = ranks == 1 and ":" in config.device
    gpus = [torch.device(config.device).index] if own else range(torch.cuda.device_count())
    return min((torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus), default=None)
