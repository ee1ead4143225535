"""Writes and reads the config.json and generation_config.json of an export."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

import torch

from overspill import _private
from overspill._integrations.loading.empty import build_plain
from overspill._integrations.models.libraries import is_from_transformers
from overspill._integrations.quantization.method import forget_quantization


def config_values(text: str | bytes) -> dict[str, Any]:
    """Parses a config.json. transformers writes infinity there as `{"__float__": "Infinity"}`."""

    def decode(item: dict[str, Any]) -> Any:
        return float(item["__float__"]) if item.keys() == {"__float__"} else item

    return dict(json.loads(text, object_hook=decode))


def model_of_config(text: bytes) -> Any:
    """An empty model for a config.json, or None if its class is not one of transformers' own."""
    import transformers

    _private.require("transformers")
    values = config_values(text)
    model_class = getattr(transformers, (values.get("architectures") or [""])[0], None)
    if model_class is None or not hasattr(model_class, "config_class") or "auto_map" in values:
        return None
    config_class = model_class.config_class
    if values.get("model_type") in transformers.CONFIG_MAPPING:  # See `borrows_class`.
        config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    return build_plain(model_class, config_class.from_dict(values), torch.float32)


def config_to_store(model: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.architectures = [type(model).__name__]
    forget_quantization(config)
    if not model.is_remote_code() and type(model).__module__.startswith("transformers."):
        vars(config).pop("auto_map", None)  # It names code that the export does not have.
    return config


def write_configs(model: Any, config: Any, path: Path) -> None:
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, path, config=config)
    config.save_pretrained(path)
    write_generation_config(model, path)


def write_generation_config(model: Any, path: Path) -> None:
    if is_from_transformers(model) and model.can_generate():
        # `save_pretrained` refuses what loading accepts, such as a temperature without sampling.
        model.generation_config.to_json_file(
            path / "generation_config.json", keys_to_pop=["compile_config"]
        )
