"""Chooses the class of transformers that a command builds for a config."""

from __future__ import annotations

import argparse
from typing import Any

from overspill import _core


def class_to_build(config: Any, arguments: argparse.Namespace) -> Any:
    """An Auto class, since those know which part of a composite config a model is built from."""
    import transformers

    if not _sees_ahead(config):
        is_remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
        if is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM
        sees_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if sees_images and arguments.command != "train":
            return transformers.AutoModelForImageTextToText
    raise _core.ConfigError(
        f"'{arguments.model}' is not a causal language model. Train it from Python instead."
    )


def _sees_ahead(config: Any) -> bool:
    """What the config alone shows. `train` also tries the model, in `probing`."""
    import transformers

    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return bool(config.is_encoder_decoder or (masked and not getattr(config, "is_decoder", False)))
