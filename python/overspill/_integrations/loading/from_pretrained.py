"""Builds transformers models whose weights stay in their files, or uninitialised, until offload."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overspill import _private
from overspill._core import ConfigError
from overspill._integrations.loading.classes import (
    borrows,
    class_of,
    config_at,
    explaining_attention,
    explaining_remote_code,
    one_line,
)
from overspill._integrations.loading.empty import build_empty as build_empty
from overspill._integrations.loading.empty import build_plain
from overspill._integrations.loading.mismatches import report_unused, require_shapes, require_stored
from overspill._integrations.loading.origin import ORIGINS, Origin, Reading, companions_in
from overspill._integrations.loading.weight_files import explaining_indexes
from overspill._integrations.quantization import kinds as quantization
from overspill._library.parameters.guard import Guard, become
from overspill._library.parameters.pending import Pending, realise
from overspill._support.patches import replaced

_LOOKUP_KEYWORDS = (
    "cache_dir",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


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
    lookup = {key: kwargs[key] for key in _LOOKUP_KEYWORDS if key in kwargs}
    saved = config_at(source, **lookup)
    model_class = model_class or class_of(saved, trust_remote_code=trusted)
    given = kwargs.get("config")
    loader = quantization.loader_for(
        source,
        given if isinstance(given, transformers.PreTrainedConfig) else saved,
        kwargs.pop("quantization_config", None),
        dequantize=kwargs.pop("dequantize", False),
    )
    if given is None and borrows(saved, model_class):
        config, rest = type(saved).from_pretrained(source, return_unused_kwargs=True, **kwargs)
        kwargs = rest | lookup | {"config": config}
    kwargs["dtype"] = _checked(dtype or saved.dtype, allows_fp16=loader.is_frozen)
    load = transformers.PreTrainedModel._load_pretrained_model
    reading = Reading(source, lookup)

    def load_later(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **rest: Any
    ) -> Any:
        with reading.tensors(state_dict, checkpoint_files) as tensors:
            result = load(model, tensors, None, load_config, **rest)
        reading.missing = set(result[0].missing_keys)  # transformers goes on to shorten its list.
        if not load_config.ignore_mismatched_sizes:
            require_shapes(source, result[0].mismatched_keys)
        return result

    try:
        with (
            _loading_with(load_later),
            explaining_indexes(),
            explaining_attention(kwargs.get("attn_implementation")),
            explaining_remote_code(source),
            loader.deferring() as options,
        ):
            model, report = model_class.from_pretrained(
                source, output_loading_info=True, **options, **kwargs
            )
    except OSError as error:
        raise ConfigError(f"Cannot open the weights of '{source}': {one_line(error)}.") from error
    require_stored(model, saved, source, set(report["missing_keys"]))
    ORIGINS[model] = reading.origin(model, saved, loader)
    loader.finish(model, reading.stored)
    report_unused(model, source, report["unexpected_keys"])
    _finish(model, source)
    return model


def origin_of(model: Any) -> Origin:
    """A model that transformers has loaded itself is opened again, if its files are still there."""
    if model not in ORIGINS and hasattr(model, "_weight_conversions"):
        ORIGINS[model] = Origin()
        try:
            twin = from_pretrained(
                model.name_or_path,
                torch.float32,
                type(model),
                config=copy.deepcopy(model.config),
                local_files_only=True,
                trust_remote_code=type(model).__module__.startswith("transformers_modules."),
            )
        except Exception as error:  # The export matters more than what it would get from them.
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
        config = config_at(os.fspath(config), trust_remote_code=trust_remote_code)
    loader = quantization.loader_without_files(config, quantization_config)
    with _seeded(seed):
        model = build_plain(
            model_class or class_of(config, trust_remote_code=trust_remote_code),
            config,
            _checked(dtype or config.dtype, allows_fp16=loader.is_frozen),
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
        loader.convert(model)
    if os.path.isdir(config.name_or_path):
        ORIGINS[model] = Origin(companions_in(Path(config.name_or_path)))
    _finish(model, f"seed {seed}")
    return model


def read_config(source: str, *, frozen: bool = False, **kwargs: Any) -> Any:
    """The config of a model that a command plans for or trains. A base for adapters is `frozen`."""
    config = config_at(source, **kwargs)
    quantization.require_trainable(source, config, frozen=frozen)
    return config


def _checked(dtype: torch.dtype | str | None, *, allows_fp16: bool = False) -> torch.dtype:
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


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _loading_with(load: Callable[..., Any]) -> Iterator[None]:
    """Takes over where transformers would read the weights, and hides its bar for that."""
    from transformers import PreTrainedModel, core_model_loading

    with (
        replaced(PreTrainedModel, "_load_pretrained_model", load),
        replaced(core_model_loading, "tqdm", lambda items, **_: items),
        _seeded(0),
    ):
        yield


def load_report(model_class: Any, config: Any, tensors: dict[str, Guard]) -> tuple[Any, Any]:
    """An empty model for the config, and what transformers finds on giving it these tensors."""
    import transformers

    load = transformers.PreTrainedModel._load_pretrained_model

    class Stop(Exception):
        """Ends the load before it allocates and initialises what is missing."""

    def load_and_stop(model: Any, *args: Any, **kwargs: Any) -> None:
        raise Stop(model, load(model, *args, **kwargs)[0])

    try:
        with _loading_with(load_and_stop):
            model_class.from_pretrained(None, config=config, state_dict=tensors)
    except Stop as stop:
        return stop.args[0], stop.args[1]
    raise ConfigError(f"{model_class.__name__} does not load its weights through transformers.")


def _finish(model: nn.Module, origin: str) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, realise(buffer))
    for name, parameter in model.named_parameters():
        if isinstance(parameter, Guard) and isinstance(parameter.backing, Pending):
            parameter.backing.name = name
            parameter.backing.origin = origin
