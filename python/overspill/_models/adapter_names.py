"""Gives an adapter's tensors the names under which PEFT's loader will find them.

That loader applies the renamings that transformers has for the base's files. Some of them garble
a name that is already the model's own, and PEFT then drops the tensor with only a warning.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from overspill._core import ConfigError
from overspill._models.adapters import PREFIX
from overspill._models.stored_form import is_from_transformers


def names_to_store(base: Any, config: Any, keys: Iterable[str]) -> dict[str, str]:
    """For each key that must change, its name in the file."""
    matrices = {key: key for key in keys if ".lora_" in key}
    if not (is_from_transformers(base) and (lost := _lost(base, config, matrices))):
        return {}
    names = {key: _in_the_bases_files(base, key) for key in lost}
    if lost := _lost(base, config, names):
        raise ConfigError(
            f"PEFT would drop '{min(lost)}' when it loads this adapter. Merge it in the export."
        )
    return names


def _lost(base: Any, config: Any, names: dict[str, str]) -> list[str]:
    from peft.utils import transformers_weight_conversion as conversion

    stored = {name: torch.empty(0, device="meta") for name in names.values()}
    loaded = conversion.convert_peft_adapter_state_dict_for_transformers(base, config, stored)
    return [key for key in names if key not in loaded]


def _in_the_bases_files(base: Any, key: str) -> str:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    name = key.removeprefix(PREFIX)
    for each in reversed(get_model_conversion_mapping(base)):
        if isinstance(each, WeightRenaming):
            name = each.reverse_transform().rename_source_key(name)[0]
    return PREFIX + name
