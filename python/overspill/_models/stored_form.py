"""The names and shapes that transformers gives a model's tensors in its files."""

from __future__ import annotations

import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill import _private
from overspill._models.loading import build_empty


def is_from_transformers(model: Any) -> bool:
    models = sys.modules.get("transformers.modeling_utils")
    if models is None or not isinstance(model, models.PreTrainedModel):
        return False
    _private.require("transformers")
    return True


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """What `save_pretrained` would write. It splits Mixtral's fused experts, for example."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, tensors))


def is_stored_differently(model: Any, tensors: dict[str, Tensor]) -> bool:
    """Whether `as_stored` would rename or change any of the tensors."""
    shapes = {k: torch.empty(v.shape, dtype=v.dtype, device="meta") for k, v in tensors.items()}
    stored = as_stored(model, dict(shapes))
    return any(stored.get(key) is not shape for key, shape in shapes.items())


def model_of_config(text: bytes) -> Any:
    """An empty model for a config.json, or None if its class is not one of transformers' own."""
    import transformers

    _private.require("transformers")
    values = json.loads(text)
    model_class = getattr(transformers, (values.get("architectures") or [""])[0], None)
    if model_class is None or not hasattr(model_class, "config_class") or "auto_map" in values:
        return None
    return build_empty(model_class, model_class.config_class.from_dict(values), torch.float32)


def write_configs(model: Any, path: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    config.save_pretrained(path)
    if model.can_generate():
        model.generation_config.save_pretrained(path)
    if model._auto_class is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, path, config=config)
