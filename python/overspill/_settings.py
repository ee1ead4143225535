"""Turns keywords into the engine's settings."""

from __future__ import annotations

import json
import logging
import os
from typing import Any

import torch

from overspill import _core


def make_config(settings: dict[str, Any], *, defaults: str = "{}") -> _core.Config:
    """`defaults` is JSON, which the keywords override."""
    config = _core.Config()
    config.set_json(defaults)
    config.set_json(json.dumps(settings, default=_as_text, ensure_ascii=False))
    config.validate()
    config.on_warning = logging.getLogger("overspill").warning
    if config.device == "cpu" or torch.cuda.is_available():
        return config
    if config.device == "cuda":
        cause = "finds no GPU or no driver" if torch.version.cuda else "was built without CUDA"
        raise _core.ConfigError(
            f"device=cuda cannot be used: PyTorch {torch.__version__} {cause}. Check nvidia-smi "
            "and CUDA_VISIBLE_DEVICES, or set device=cpu."
        )
    config.set_json('{"device": "cpu"}')
    return config


def _as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return "fp32" if value is torch.float32 else str(value)
