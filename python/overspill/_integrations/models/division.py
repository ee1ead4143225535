"""Chooses a model's units for the device that it will run on."""

from __future__ import annotations

import math

import torch
from torch import nn

from overspill import _core
from overspill._integrations.models.expert_groups import group_experts, is_stack
from overspill._library.api.weights import Unit, UnitChoice, divide, split_stacks

#: The share of a GPU's memory for the units in use. The rest is for activations and staging.
_SHARE = 0.75
#: The share of a GPU's memory that CUDA's context, NCCL and page tables leave free.
_FREE = 0.95
#: The trainer's share of a GPU if its needs are unknown, as in the engine's budget.
_TRAINERS_SHARE = 0.4
#: The most that the smallest staging buffers take of a budget.
_STAGING = 16 << 20
#: PyTorch's allocator holds this many times the bytes that are in use.
ALLOCATOR_MARGIN = 1.25


def units_for(
    model: nn.Module,
    choice: UnitChoice,
    config: _core.Config,
    ranks: int,
    machine: _core.Machine | None = None,
    activation_bytes: int = 0,
) -> list[Unit]:
    """The chosen units, or else the blocks, split where they are too large for the device.

    `machine` is the one that is planned for, if it is not this one. `activation_bytes` is that of
    `Usage`. It may regroup experts in place, which gives them new parameters.
    """
    memory = config.device_memory or _device_bytes(config, ranks, machine)
    if choice is not None or memory is None:
        units = divide(model, choice)
    else:
        units = _divide(model, config, ranks, memory, activation_bytes)
    owners = {name: unit for unit in units for name in unit.parameters}
    for whole, parts in split_stacks(model).items():
        first = 0
        for name in parts:
            owners[name].rows[name] = whole, first
            first += len(owners[name].parameters[name])
    return units


def room_for_trainer(
    units: list[Unit], config: _core.Config, ranks: int, machine: _core.Machine | None = None
) -> float:
    """What the slots of these units leave of the device, and at least the trainer's usual share."""
    if config.activation_memory is not None:
        return config.activation_memory
    if (memory := _device_bytes(config, ranks, machine)) is None:
        return math.inf
    if config.device_memory:
        return _FREE * memory - config.device_memory
    if not units:
        return _TRAINERS_SHARE * memory
    owned = [unit.parameters.values() for unit in units]
    weights = max(sum(p.nbytes for p in each) for each in owned)
    gradients = max(sum(p.nbytes for p in each if p.requires_grad) for each in owned)
    weight_slots, gradient_slots = _core.fewest_slots(ranks)
    slots = weight_slots * weights + (gradient_slots + ALLOCATOR_MARGIN) * gradients
    return max(_TRAINERS_SHARE * memory, _FREE * memory - slots)


def _divide(
    model: nn.Module, config: _core.Config, ranks: int, memory: int, activation_bytes: int
) -> list[Unit]:
    """Splits whatever might be refused whole, so that more memory never fits less."""
    shared = config.device_memory is None  # If so, PyTorch allocates from the same memory.
    weight_slots, gradient_slots = _core.fewest_slots(ranks)
    gradient_copies: float = gradient_slots
    if not shared:
        room = memory - min(_STAGING, memory / 10)
    elif config.activation_memory is not None:
        room = _FREE * memory - config.activation_memory
    elif activation_bytes:
        room = _FREE * memory - activation_bytes
        gradient_copies += ALLOCATOR_MARGIN  # Autograd's own.
    else:
        room = (_FREE - _TRAINERS_SHARE) * memory

    # A slot holds the largest unit, so it is never smaller than a layer that cannot be split.
    layers = (m for m in model.modules() if not (list(m.children()) or is_stack(m)))
    least = [max(sizes) for sizes in zip((0, 0), *map(_bytes_of, layers), strict=True)]

    def exceeds(module: nn.Module, limit: float, copies: float) -> bool:
        weights, gradients = map(max, _bytes_of(module), least)
        splitting_helps = [weights, gradients] != least
        return splitting_helps and weight_slots * weights + copies * gradients > limit

    def cannot_fit(module: nn.Module) -> bool:
        return exceeds(module, room, gradient_copies)

    def too_large(module: nn.Module) -> bool:
        crowds = shared and exceeds(module, _SHARE * memory, gradient_slots + 1)
        return crowds or cannot_fit(module)

    # Groups rename parameters, so they are made only where nothing else is sure to fit.
    group_experts(model, cannot_fit)
    return divide(model, None, too_large)


def _bytes_of(module: nn.Module) -> tuple[int, int]:
    """Of its weights, and of its gradients."""
    weights = list(module.parameters())
    return sum(p.nbytes for p in weights), sum(p.nbytes for p in weights if p.requires_grad)


def _device_bytes(config: _core.Config, ranks: int, machine: _core.Machine | None) -> int | None:
    """The device's total memory. Free memory would differ between ranks, and so would the units."""
    if machine is not None:
        return machine.device_memory if machine.gpus else None
    if config.device == "cpu":
        return None
    own = ranks == 1 and ":" in config.device
    gpus = [torch.device(config.device).index] if own else range(torch.cuda.device_count())
    return min((torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus), default=None)
