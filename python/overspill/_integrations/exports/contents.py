"""Decides what an export holds, from the model as it is now."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill._core import ConfigError
from overspill._integrations.exports.adapter_names import names_to_store
from overspill._integrations.exports.config_files import (
    config_to_store,
    write_configs,
    write_generation_config,
)
from overspill._integrations.exports.plain_state import State, is_compiled, plain_state
from overspill._integrations.loading.from_pretrained import origin_of
from overspill._integrations.models import adapters
from overspill._integrations.models.libraries import is_from_diffusers, is_from_transformers
from overspill._integrations.quantization.kinds import has_4_bit_layers
from overspill._library.api.files import ADAPTER_WEIGHTS, DIFFUSERS_WEIGHTS, WEIGHTS
from overspill._library.api.weights import Held


@dataclass
class Contents:
    #: By file and key. No value has been read.
    tensors: dict[str, State]
    write_configs: Callable[[Path], object] = lambda _: None
    #: Set if transformers or diffusers will load the export: the model, and the config to store.
    model: Any = None
    config: Any = None


def contents_of(model: Any, dtype: torch.dtype | None = None, *, merge: bool = False) -> Contents:
    model = _uncompiled(model)
    if adapters.has_adapters(model) and not merge:
        return _adapters(model)
    if has_4_bit_layers(model) and not (merge or adapters.is_unloaded(model)):
        raise ConfigError(
            "A model with 4-bit layers is exported only as a PEFT adapter, or dequantised with "
            "merge=True. Wrap it with peft.get_peft_model, or pass that."
        )
    base = adapters.base_of(model)
    if base is model and adapters.has_adapters(model) and not any(adapters.adapter_layers(model)):
        raise ConfigError("Learned prompts cannot be merged into a model. Leave merge out.")
    base = _uncompiled(base)
    state = plain_state(base, _state_of(base), merge=merge)
    return _whole_model(base, state | _added_to_wrapper(base, model), dtype)


def _uncompiled(model: Any) -> Any:
    while is_compiled(model):
        model = next(model.children())
    return model


def _added_to_wrapper(base: Any, wrapper: Any) -> State:
    """Trained parameters that the user has added to PEFT's wrapper, such as a value head."""
    known = adapters.adapters_parameters(wrapper) | set(map(id, base.parameters()))
    return {
        name: parameter
        for name, parameter in wrapper.named_parameters()
        if id(parameter) not in known and _is_trained(parameter)
    }


def _state_of(model: Any) -> dict[str, Tensor]:
    """The state dict. It raises if a hook or an override has left a trained tensor out."""
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    listed = {Held.of(tensor) for tensor in state.values()}
    copies = {key for key, tensor in state.items() if not Held.of(tensor)}
    for name, parameter in model.named_parameters():
        if _is_trained(parameter) and Held.of(parameter) not in listed and name not in copies:
            raise ConfigError(
                f"'{name}' is trained, but the model's state_dict() leaves it out, so an export "
                "would lose it. Let state_dict() list it. Engine.save keeps every tensor."
            )
    return state


def _is_trained(tensor: Tensor) -> bool:
    held = Held.of(tensor)
    return bool(held and held.trainable and held.parameter.requires_grad) or _was_updated(tensor)


def _was_updated(source: object) -> bool:
    held = Held.of(source) if isinstance(source, Tensor) else None
    return bool(held and held.trainable and held.core.step_count(held.id) > 0)


def _adapters(model: Any) -> Contents:
    state, own = _state_of(model), adapters.adapters_parameters(model)
    of_the_base = {k: v for k, v in state.items() if _is_trained(v) and id(v) not in own}
    merged = {
        id(parameter)
        for layer in adapters.merged_layers(model)
        for parameter in layer.get_base_layer().parameters()
        if parameter.dim() > 1 or any(getattr(layer, "lora_bias", {}).values())
    }
    files: dict[str, State] = {}
    for adapter in model.peft_config:
        with torch.no_grad():  # Learned prompts are computed.
            tensors = adapters.adapter_state(model, adapter, state, of_the_base)
        if twice := [key for key, tensor in tensors.items() if id(tensor) in merged]:
            raise ConfigError(
                f"The adapter's file holds '{twice[0]}', into which the adapter is merged, so it "
                "would count twice. Call unmerge_adapter() first, or export with merge=True."
            )
        if not tensors:
            raise ConfigError(
                f"The adapter '{adapter}' has no tensors in the model any more, so its file would "
                "be empty. Delete it with delete_adapter()."
            )
        names = names_to_store(adapters.network_of(model), model.peft_config[adapter], tensors)
        file = adapters.folder_of(adapter) + ADAPTER_WEIGHTS
        files[file] = {names.get(key, key): tensor for key, tensor in tensors.items()}

    def write(path: Path) -> None:
        adapters.write_adapter_configs(model, path)
        write_generation_config(adapters.network_of(model), path)

    return Contents(files, write)


def _whole_model(model: Any, state: State, dtype: torch.dtype | None) -> Contents:
    if is_from_diffusers(model):
        return Contents({DIFFUSERS_WEIGHTS: state}, model.save_config, model, model.config)
    if not is_from_transformers(model):
        return Contents({WEIGHTS: state})
    config = config_to_store(model, dtype or model.dtype)
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    pairs = [(name, source) for name, source in ties if name in state and source in state]
    tied = {name: source for name, source in pairs if state[name] is state[source]}
    # transformers ties or computes these again on loading, so they are written only if the base
    # stores them. Other tied weights are written under each name.
    stored = origin_of(model).optional
    spare = {*tied, *(source for name, source in tied.items() if name in stored)}
    spare |= {
        key for key in model._keys_to_ignore_on_save or () if not _was_updated(state.get(key))
    }
    state = {key: source for key, source in state.items() if key in stored or key not in spare}
    if pairs and not tied:  # A head or an embedding has been replaced, or merged with its adapter.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    write = functools.partial(write_configs, model, config)
    return Contents({WEIGHTS: state}, write, model, config)
