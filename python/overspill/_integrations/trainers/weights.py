"""Gets an offloaded model's weights out under the names of its `state_dict`, as accelerate does."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overspill._core import ConfigError, Field
from overspill._integrations.exports.config_files import config_to_store, write_configs
from overspill._integrations.exports.stored_names import loads_unconverted
from overspill._integrations.models.libraries import is_from_transformers
from overspill._integrations.quantization.kinds import has_4_bit_layers
from overspill._library.api.engine import Engine
from overspill._library.api.files import WEIGHTS
from overspill._library.api.trainers import export_tensors
from overspill._library.api.weights import Held, split_stacks, unread


def unread_state_dict(model: nn.Module) -> dict[str, Any]:
    """Its weights are guards. Unlike `state_dict`, it needs no other rank."""
    return _mapped(model, lambda tensor: tensor.detach())


def whole_state_dict(model: nn.Module) -> dict[str, Any]:
    def read(tensor: Tensor) -> Tensor:
        held = Held.of(tensor)
        return tensor.detach() if held is None else _values(held, tensor)

    return _joined(model, _mapped(model, read))


def save(engine: Engine, model: Any, directory: Path, file_bytes: int) -> None:
    """A tensor with several names is written under the first."""
    if has_4_bit_layers(model):
        raise ConfigError("save_model cannot write 4-bit layers. Call accelerator.engine.export.")
    latest = functools.lru_cache(maxsize=1)(lambda t: _values(Held.of(t), t).reshape(-1))

    def on_demand(name: str, tensor: Tensor) -> Tensor:
        if not Held.of(tensor):
            return tensor.detach().cpu().contiguous()
        return unread(name, tensor.shape, tensor.dtype, lambda at, n: latest(tensor)[at : at + n])

    names: dict[Tensor, str] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            names.setdefault(value, name)
    tensors = _joined(model, {name: on_demand(name, tensor) for tensor, name in names.items()})

    def add_config(folder: Path) -> None:
        """With a config the folder looks like a model, so it gets one only if it loads as one."""
        if is_from_transformers(model):
            config = config_to_store(model, model.dtype)
            if loads_unconverted(model, config, tensors):
                write_configs(model, config, folder)

    export_tensors(engine, directory, {WEIGHTS: tensors}, add_config, file_bytes)


def _values(held: Any, guard: Any) -> Tensor:
    values: Tensor = guard.geometry.within(held.read_field(Field.WEIGHT, held.dtype))
    return values


def _joined(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    for name, parts in split_stacks(model).items():
        state[name] = torch.cat([state.pop(part) for part in parts])
    return state


def _mapped(model: nn.Module, function: Any) -> dict[str, Any]:
    once = functools.cache(function)  # Tied weights stay one tensor.
    state = model.state_dict(keep_vars=True)
    state.update({name: once(v) for name, v in state.items() if isinstance(v, Tensor)})
    return state
