"""Gives an adapter's tensors the names under which PEFT's loader will find them.

That loader applies the renamings that transformers has for the base's files. Some of them garble
a name that is already the model's own, and PEFT then drops the tensor with only a warning.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from overspill._core import ConfigError
from overspill._integrations.models.adapters import PREFIX
from overspill._integrations.models.libraries import is_from_transformers


def names_to_store(base: Any, config: Any, keys: Iterable[str]) -> dict[str, str]:
    """For each key that must change, its name in the file."""
    names, lost = _renamed(base, config, [key for key in keys if ".lora_" in key])
    if lost:
        raise ConfigError(
            f"PEFT would drop '{min(lost)}' when it loads this adapter. Export with merge=True."
        )
    return names


def unloadable(base: Any, layers: Iterable[str]) -> list[str]:
    """The layers whose adapters PEFT would drop on loading, whatever they were named."""
    import peft

    keys = {f"{PREFIX}{layer}.lora_A.weight": layer for layer in layers}
    return [keys[key] for key in _renamed(base, peft.LoraConfig(), keys)[1]]


def _renamed(base: Any, config: Any, keys: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """The new names, and the keys that PEFT would drop even under those names."""
    if not (is_from_transformers(base) and (lost := _lost(base, config, {k: k for k in keys}))):
        return {}, []
    names = _in_the_bases_files(base, lost)
    return names, _lost(base, config, names)


def _lost(base: Any, config: Any, names: dict[str, str]) -> list[str]:
    from peft.utils import transformers_weight_conversion as conversion

    stored = {name: torch.empty(0, device="meta") for name in names.values()}
    loaded = conversion.convert_peft_adapter_state_dict_for_transformers(base, config, stored)
    return [key for key in names if key not in loaded]


def _in_the_bases_files(base: Any, keys: list[str]) -> dict[str, str]:
    """Undoes transformers' renamings, so that applying them gives these keys."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    names = {key: key.removeprefix(PREFIX) for key in keys}
    for each in reversed(get_model_conversion_mapping(base)):
        if isinstance(each, WeightRenaming):
            undo = each.reverse_transform().rename_source_key
            names = {key: undo(name)[0] for key, name in names.items()}
    return {key: PREFIX + name for key, name in names.items()}
