"""The names and shapes that transformers gives a model's tensors in its files."""

from __future__ import annotations

import copy
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill import _private
from overspill._core import ConfigError
from overspill._integrations.loading.empty import build_plain
from overspill._integrations.quantization.kinds import has_4_bit_layers
from overspill._integrations.quantization.method import forget_quantization


def is_from_transformers(model: Any) -> bool:
    models = sys.modules.get("transformers.modeling_utils")
    if models is None or not isinstance(model, models.PreTrainedModel):
        return False
    _private.require("transformers")
    return True


def is_from_diffusers(model: Any) -> bool:
    models = sys.modules.get("diffusers.models.modeling_utils")
    return models is not None and isinstance(model, models.ModelMixin)


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `save_pretrained` would write. It splits Mixtral's fused experts, for example."""
    from transformers.core_model_loading import revert_weight_conversion

    plain, own = model, dict(model.named_parameters(remove_duplicate=False))
    if has_4_bit_layers(model):  # It remembers how it was quantised, and these tensors are plain.
        plain = build_plain(type(model), model.config, torch.float32)
    elif tensors.keys() - own.keys() - dict(model.named_buffers()).keys():
        # Some conversions look a tensor up in the model, where a wrapper would hide it.
        with suppress(ConfigError):
            plain = build_plain(type(model), model.config, torch.float32)
            plain._weight_conversions = getattr(model, "_weight_conversions", None)
    return dict(revert_weight_conversion(plain, dict(tensors)))


def config_values(text: str | bytes) -> dict[str, Any]:
    """JSON has no infinity, so transformers writes it as `{"__float__": "Infinity"}`."""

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
    if values.get("model_type") in transformers.CONFIG_MAPPING:  # It may borrow the model's class.
        config_class = transformers.CONFIG_MAPPING[values["model_type"]]
    return build_plain(model_class, config_class.from_dict(values), torch.float32)


def config_to_store(model: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(model.config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.architectures = [type(model).__name__]
    forget_quantization(config)
    if model._auto_class is None and type(model).__module__.startswith("transformers."):
        vars(config).pop("auto_map", None)  # It names code that the export does not have.
    return config


def write_configs(model: Any, config: Any, path: Path) -> None:
    if model._auto_class is not None:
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
