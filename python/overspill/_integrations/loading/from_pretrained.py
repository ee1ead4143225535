"""Builds transformers models whose weights stay in their files, or uninitialised, until offload.

Each weight is a guard that records where its values are stored, and any later edits. So
transformers' own loader and PEFT run unchanged, and no weight is read early.
"""

from __future__ import annotations

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overspill import _private
from overspill._core import ConfigError
from overspill._integrations.loading import configs
from overspill._integrations.loading.companions import companions_in
from overspill._integrations.loading.empty import build_plain
from overspill._integrations.loading.lazy_load import LazyLoad, seeded
from overspill._integrations.loading.mismatches import report_unused, require_stored
from overspill._integrations.loading.origin import ORIGINS, Origin
from overspill._integrations.loading.weight_files import explaining_indexes
from overspill._integrations.models.adapters import network_of
from overspill._integrations.quantization import kinds as quantization
from overspill._library.api.weights import Guard, Pending, become, realise

#: The keywords of `from_pretrained` that also find the config.
_LOOKUP = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")


def from_pretrained(
    name_or_dir: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    **kwargs: Any,
) -> Any:
    """As transformers' `from_pretrained`, but `offload` reads the weights, a piece at a time.

    The dtype and the class default to the config's. A new head is the same in every run. See
    docs/quantized.md for `quantization_config` and for quantised files.

    Files in fp16 need another `dtype`, unless the model is held in 4 bits. transformers' keywords
    work, except `device_map`. It never prompts for `trust_remote_code`. Freeze parameters, add
    PEFT's adapters and resize embeddings before `offload`.
    """
    import transformers

    if kwargs.get("device_map") is not None:
        raise ConfigError("device_map cannot be combined with offload. Leave it out.")
    source = os.fspath(name_or_dir)
    trusted = kwargs["trust_remote_code"] = bool(kwargs.get("trust_remote_code"))
    if kwargs.get("attn_implementation") is None:
        kwargs.pop("attn_implementation", None)
    lookup = {key: kwargs[key] for key in _LOOKUP if key in kwargs}
    saved = configs.config_at(source, **lookup)
    model_class = model_class or configs.class_of(saved, trust_remote_code=trusted)
    given = kwargs.get("config")
    method = quantization.method_for(
        source,
        given if isinstance(given, transformers.PreTrainedConfig) else saved,
        kwargs.pop("quantization_config", None),
        dequantize=kwargs.pop("dequantize", False),
    )
    if given is None and configs.borrows_class(saved, model_class):
        config, rest = type(saved).from_pretrained(source, return_unused_kwargs=True, **kwargs)
        kwargs = rest | lookup | {"config": config}
    kwargs["dtype"] = _checked_dtype(dtype or saved.dtype, allows_fp16=method.is_frozen)
    load = LazyLoad(source, lookup)
    try:
        with (
            load.running(),
            explaining_indexes(),
            configs.explaining_attention(kwargs.get("attn_implementation")),
            configs.explaining_remote_code(source),
            method.deferring() as options,
        ):
            model, report = model_class.from_pretrained(
                source, output_loading_info=True, **options, **kwargs
            )
    except OSError as error:
        cause = configs.one_line(error)
        raise ConfigError(f"Cannot open the weights of '{source}': {cause}.") from error
    require_stored(model, saved, source, set(report["missing_keys"]))
    ORIGINS[model] = load.origin(model, saved, method)
    method.finish(model, load.stored)
    report_unused(model, source, report["unexpected_keys"])
    _finish(model, source)
    return model


def origin_of(model: Any) -> Origin:
    """Takes a model with or without wrappers.

    If transformers itself loaded the model, its files are opened a second time to find out.
    """
    model = network_of(model)
    if model not in ORIGINS and hasattr(model, "_weight_conversions"):
        ORIGINS[model] = Origin()
        try:
            twin = from_pretrained(
                model.name_or_path,
                torch.float32,
                type(model),
                config=copy.deepcopy(model.config),
                ignore_mismatched_sizes=True,  # The user may have resized the embeddings.
                local_files_only=True,
                trust_remote_code=type(model).__module__.startswith("transformers_modules."),
            )
        except Exception as error:  # The files may be gone. An export without them is still useful.
            logging.getLogger("overspill").info("The base's files are not read: %s", error)
        else:
            ORIGINS[model] = ORIGINS[twin]
    return ORIGINS.get(model) or Origin()


def from_config(
    config: Any,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    seed: int = 0,
    *,
    trust_remote_code: bool | None = False,
    attn_implementation: str | None = None,
    quantization_config: Any = None,
    keep_in_fp32: bool = False,
) -> Any:
    """A transformers model that `offload` initialises from the seed, a tensor at a time.

    `config` is a transformers config, or the name or path of one. With `keep_in_fp32`, the modules
    that `from_pretrained` would keep in fp32, such as some routers, are fp32 here too.
    """
    _private.require("transformers")
    if isinstance(config, str | os.PathLike):
        config = configs.config_at(os.fspath(config), trust_remote_code=trust_remote_code)
    method = quantization.method_without_files(config, quantization_config)
    with seeded(seed):
        model = build_plain(
            model_class or configs.class_of(config, trust_remote_code=trust_remote_code),
            config,
            _checked_dtype(dtype or config.dtype, allows_fp16=method.is_frozen),
            trust_remote_code=trust_remote_code,
            attn_implementation=attn_implementation,
            keep_in_fp32=keep_in_fp32,
        )
        for name, parameter in model.named_parameters():
            become(parameter, Guard(Pending(name, parameter)))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            module.__dict__.pop("_is_hf_initialized", None)
        model.initialize_weights()
        method.convert(model)
    if os.path.isdir(config.name_or_path):
        ORIGINS[model] = Origin(companions_in(Path(config.name_or_path)))
    _finish(model, f"seed {seed}")
    return model


def _checked_dtype(dtype: torch.dtype | str | None, *, allows_fp16: bool = False) -> torch.dtype:
    names = {"fp32": "float32", "bf16": "bfloat16", "None": "float32"}
    if allows_fp16:
        names["fp16"] = "float16"
    name = str(dtype).removeprefix("torch.")
    if names.get(name, name) not in names.values():
        raise ConfigError(
            f"Parameters cannot be {name}. Pass dtype=torch.bfloat16 or torch.float32, and the "
            "weights are converted."
        )
    result: torch.dtype = getattr(torch, names.get(name, name))
    return result


def _finish(model: nn.Module, source: str) -> None:
    """Reads the buffers, and labels each unread weight with its name and its source."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, realise(buffer))
    for name, parameter in model.named_parameters():
        if isinstance(parameter, Guard) and isinstance(parameter.backing, Pending):
            parameter.backing.name = name
            parameter.backing.origin = source
