"""What `train`, `plan` and `compare` share: a model, a workload and settings."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from typing import Any

import torch

from overspill import _core
from overspill._cli.arguments import SETTINGS
from overspill._cli.text_files import open_text
from overspill._models import read_config
from overspill._settings import make_config


@dataclass
class Job:
    arguments: argparse.Namespace
    config: _core.Config
    model_config: Any
    model_class: Any
    dtype: torch.dtype
    seq_len: int


def read_job(arguments: argparse.Namespace) -> Job:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    stored = "{}"
    if arguments.config:
        with open_text(arguments.config) as file:
            stored = file.read()
    given = {name: value for name in SETTINGS if (value := getattr(arguments, name)) is not None}
    config = make_config(given, defaults=stored)

    model_config = read_config(arguments.model)
    if type(model_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _sees_ahead(
        model_config
    ):
        raise _core.ConfigError(
            f"'{arguments.model}' is not a causal language model. Train it from Python instead."
        )
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(model_config)]
    limit = getattr(model_config.get_text_config(), "max_position_embeddings", None) or 1 << 30
    seq_len = arguments.seq_len or min(1024, limit)
    if seq_len > limit:
        raise _core.ConfigError(
            f"'{arguments.model}' takes at most {limit} tokens. Lower --seq-len."
        )
    name = arguments.dtype or ("fp32" if config.device == "cpu" else "bf16")
    dtype = torch.float32 if name == "fp32" else torch.bfloat16
    return Job(arguments, config, model_config, model_class, dtype, seq_len)


def _sees_ahead(config: Any) -> bool:
    """Such a model would read the next token instead of predicting it."""
    import transformers

    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return bool(config.is_encoder_decoder or (masked and not getattr(config, "is_decoder", False)))
