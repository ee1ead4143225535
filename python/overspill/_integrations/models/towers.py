"""Runs a multimodal model on text alone, and finds the parts that text does not reach."""

from __future__ import annotations

import functools
import inspect
import re
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from overspill._core import ConfigError

#: Only models that require token types get them. Others might then stop using fused attention.
_NEEDS_TYPES = re.compile(r"`(\w*token_type_ids)` is required")


def give_text_alone(model: Any) -> None:
    """Refuses a model that needs an image, and supplies token types to one that needs those."""
    images = inspect.signature(model.forward).parameters.get("pixel_values")
    if images and images.default is images.empty:
        raise ConfigError(
            f"'{model.name_or_path}' needs an image in every row, and train reads only text. Use "
            "TRL's SFTTrainer with overspill.transformers.TrainerMixin."
        )
    with suppress(OSError, TypeError):  # Installed without its source.
        if needed := _NEEDS_TYPES.search(inspect.getsource(type(model.base_model).forward)):
            hook = functools.partial(_add_zeros, needed[1])
            model.base_model.register_forward_pre_hook(hook, with_kwargs=True)


def _add_zeros(name: str, module: nn.Module, args: Any, given: dict[str, Any]) -> Any:
    return args, given | {name: torch.zeros_like(args[0] if args else given["input_ids"])}


def beside_the_text(model: Any) -> set[nn.Module]:
    """A vision-language model's towers and projectors, which a batch of text does not reach."""
    text = model.config.get_text_config()
    parts = {type(getattr(model.config, name, None)) for name in model.config.sub_configs}
    others = parts - {type(text), type(None)}
    towers = [m for m in model.modules() if type(getattr(m, "config", None)) in others]
    idle = {module for tower in towers for module in tower.modules()}
    decoder = model.get_decoder()
    if text is not model.config and decoder not in idle:
        used = filter(None, (decoder, model.get_input_embeddings(), model.get_output_embeddings()))
        reached = {module for part in used for module in part.modules()}
        idle |= {module for module in model.modules() if reached.isdisjoint(module.modules())}
    return idle
