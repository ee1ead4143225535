"""Builds transformers models that have shapes and no values."""

from __future__ import annotations

import copy
import functools
import re
from typing import Any

import torch

from overspill._core import ConfigError
from overspill._integrations.loading.configs import explaining_attention, explaining_remote_code
from overspill._integrations.quantization import kinds as quantization
from overspill._integrations.quantization.method import forget_quantization


def build_empty(
    model_class: Any,
    config: Any,
    dtype: torch.dtype,
    *,
    quantization_config: Any = None,
    **options: Any,
) -> Any:
    """The layers and dtypes that `from_pretrained` would give. `options` are `build_plain`'s."""
    method = quantization.method_without_files(config, quantization_config)
    model = build_plain(model_class, config, dtype, **options)
    method.convert(model)
    return model


def build_plain(
    model_class: Any,
    config: Any,
    dtype: torch.dtype,
    *,
    trust_remote_code: bool | None = False,
    attn_implementation: str | None = None,
    keep_in_fp32: bool = True,
) -> Any:
    """Builds the model on the meta device, without 4-bit layers whatever the config says."""
    build = getattr(model_class, "_from_config", None) or functools.partial(
        model_class.from_config, trust_remote_code=bool(trust_remote_code)
    )
    _require_sizes(config.get_text_config())
    config = copy.deepcopy(config)
    forget_quantization(config)
    options = {"attn_implementation": attn_implementation} if attn_implementation else {}
    try:
        with (
            explaining_attention(attn_implementation),
            explaining_remote_code(config.name_or_path),
            torch.device("meta"),
        ):
            model = build(config, dtype=dtype, **options)
    except ConfigError:
        raise
    except ImportError as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"'{config.name_or_path}' needs a missing library. {cause}") from error
    except Exception as error:  # A bad config makes a constructor raise errors of any type.
        raise ConfigError(
            f"No model can be built from the config of '{config.name_or_path}': "
            f"{str(error).rstrip('.')}. Fix its config.json."
        ) from error
    if keep_in_fp32:
        _keep_in_fp32(model, dtype)
    return model


def _keep_in_fp32(model: Any, dtype: torch.dtype) -> None:
    """transformers does this only when it loads files."""
    globs = list(model._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        globs += model._keep_in_fp32_modules or ()
    for name, tensor in model.state_dict(keep_vars=True).items() if globs else ():
        if any(re.search(glob.replace("*", ".*"), name) for glob in globs):
            tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data


def _require_sizes(config: Any) -> None:
    """An absurd size would make the constructor fail obscurely, or run for hours."""
    for name in (
        "vocab_size",
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "intermediate_size",
    ):
        varies = name in (getattr(config, "per_layer_attributes", None) or ())
        value = None if varies else getattr(config, name, None)
        if isinstance(value, int) and not 0 < value <= (10_000 if "num" in name else 1 << 30):
            key = config.attribute_map.get(name, name)
            raise ConfigError(
                f"'{config.name_or_path}' has {value} for '{key}', which no model can have. Fix "
                "its config.json."
            )
