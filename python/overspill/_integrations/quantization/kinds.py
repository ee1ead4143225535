"""Decides how a quantised model is opened, and refuses by name the kinds that cannot be."""

from __future__ import annotations

import importlib
import logging
import os
import re
import sys
from typing import Any

from torch import nn

from overspill._core import ConfigError
from overspill._integrations.quantization.dequantizing import Dequantizing
from overspill._integrations.quantization.method import Method

_FOUR_BIT = "bitsandbytes 4-bit"
_DEQUANTIZED = ("fp8", "mxfp8", "mxfp4")
#: Older versions expect the weight transposed, which gives a wrong product if it is square.
_OLDEST_BITSANDBYTES = (0, 50)


def method_for(source: str, config: Any, wanted: Any, *, dequantize: bool) -> Method:
    """`wanted` is the caller's `quantization_config`."""
    stored = _stored(source, config)
    held, asked = _kind(stored), _kind(wanted)
    if asked not in (None, _FOUR_BIT, *_DEQUANTIZED):
        raise ConfigError(
            f"quantization_config asks for {asked}, which cannot be offloaded. Pass "
            "BitsAndBytesConfig(load_in_4bit=True) for a frozen base, or leave it out."
        )
    dequantize = dequantize or bool(asked and _as_dict(wanted).get("dequantize"))
    if dequantize and _FOUR_BIT in (held, asked):
        raise ConfigError(
            f"dequantize=True is for FP8 and MXFP4 files, and not for {_FOUR_BIT}. Leave it out, "
            "or open the model's plain weights without quantising them."
        )
    if held and asked and (held == _FOUR_BIT) != (asked == _FOUR_BIT):
        raise ConfigError(
            f"'{source}' is quantised with {held}, and quantization_config asks for {asked}. Leave "
            "it out, or start from plain weights, such as an export of the dequantised model."
        )
    if _FOUR_BIT in (held, asked):
        return _four_bit(source, wanted)
    if held:
        return Dequantizing(source, _as_dict(stored))
    if asked and not dequantize:
        raise ConfigError(
            f"Plain weights cannot be quantised to {asked} for offload. Leave quantization_config "
            "out, or pass BitsAndBytesConfig(load_in_4bit=True) for a frozen base."
        )
    return Method()


def method_without_files(config: Any, wanted: Any) -> Method:
    """For a model that is built from its config. Only 4-bit quantisation changes its layers."""
    stored = _settings_in(config)
    if _kind(stored) == _FOUR_BIT:
        return _four_bit(config.name_or_path, stored)
    return method_for(config.name_or_path, config, wanted, dequantize=False) if wanted else Method()


def require_trainable(source: str, config: Any, *, frozen: bool) -> None:
    """Refuses 4-bit files unless they stay frozen, and says if others will be dequantised."""
    kind = _kind(_stored(source, config))
    if kind == _FOUR_BIT and not frozen:
        raise ConfigError(
            f"'{source}' is quantised with {kind}, so only adapters can be trained on it. Pass "
            "--lora-rank, or give the model's plain weights."
        )
    if kind in _DEQUANTIZED and os.environ.get("RANK", "0") == "0":
        logging.getLogger("overspill").warning(
            "'%s' is stored in %s. Its weights are counted and trained dequantised.",
            source,
            kind.upper(),
        )


def is_4_bit_layer(module: nn.Module) -> bool:
    layers = sys.modules.get(f"{__package__}.four_bit_layer")  # It needs bitsandbytes.
    return layers is not None and isinstance(module, layers.Linear4bit)


def has_4_bit_layers(model: nn.Module) -> bool:
    return any(map(is_4_bit_layer, model.modules()))


def _settings_in(config: Any) -> Any:
    parts = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(p, "quantization_config", None) for p in parts)), None)


def _stored(source: str, config: Any) -> Any:
    """The files' quantisation settings, or None for plain weights."""
    stored = _settings_in(config)
    if (kind := _kind(stored)) not in (None, _FOUR_BIT, *_DEQUANTIZED):
        raise ConfigError(
            f"'{source}' is quantised with {kind}, which cannot be offloaded. Open the model's "
            "plain weights, or files in bitsandbytes' 4 bits, FP8 or MXFP4."
        )
    return stored


def _as_dict(settings: Any) -> dict[str, Any]:
    if not isinstance(settings, dict) and not hasattr(settings, "to_dict"):
        raise ConfigError(
            f"quantization_config is {settings!r}. Pass one of transformers' classes for it, such "
            "as BitsAndBytesConfig(load_in_4bit=True)."
        )
    return dict(settings if isinstance(settings, dict) else settings.to_dict())


def _kind(settings: Any) -> str | None:
    if settings is None:
        return None
    values = _as_dict(settings)
    if values.get("load_in_8bit"):
        return "bitsandbytes 8-bit"
    if values.get("load_in_4bit"):
        return _FOUR_BIT
    method = values.get("quant_method") or "a method that has no quant_method"
    name = str(getattr(method, "value", method))
    return "bitsandbytes without load_in_4bit" if name == "bitsandbytes" else name


def _four_bit(source: str, wanted: Any) -> Method:
    for library in ("bitsandbytes", "accelerate"):
        try:
            importlib.import_module(library)
        except ImportError as error:
            raise ConfigError(
                f"A 4-bit model needs {library}: {error}. Run pip install 'overspill[quantized]'."
            ) from error
    version = sys.modules["bitsandbytes"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_BITSANDBYTES:
        raise ConfigError(
            f"bitsandbytes {version} is too old for a 4-bit model. Run pip install --upgrade "
            "bitsandbytes."
        )
    from overspill._integrations.quantization.four_bit_loading import FourBit

    return FourBit(source, wanted)
