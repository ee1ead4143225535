"""Builds transformers models whose weights stay in their files, or uninitialised, until offload."""

from __future__ import annotations

import copy
import functools
import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from overspill import _private
from overspill._core import CheckpointError, ConfigError
from overspill._models import quantization
from overspill._models.loader import forget_quantization
from overspill._parameters.guard import Guard, become
from overspill._parameters.pending import Pending, realise
from overspill._support.patches import replaced

_log = logging.getLogger("overspill")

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
    """
    import transformers

    if kwargs.get("device_map") is not None:
        raise ConfigError("device_map cannot be combined with offload. Leave it out.")
    source = os.fspath(name_or_dir)
    saved = _config_at(source, **{key: kwargs[key] for key in _LOOKUP_KEYWORDS if key in kwargs})
    model_class = model_class or _class_of(saved)
    given = kwargs.get("config")
    loader = quantization.loader_for(
        source,
        given if isinstance(given, transformers.PreTrainedConfig) else saved,
        kwargs.pop("quantization_config", None),
        dequantize=kwargs.pop("dequantize", False),
    )
    kwargs["dtype"] = _checked(dtype or saved.dtype, allows_fp16=loader.is_frozen)
    load = transformers.PreTrainedModel._load_pretrained_model
    stored: dict[str, Tensor] = {}

    def load_later(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **rest: Any
    ) -> Any:
        for tensors in [state_dict] if state_dict else map(_open, checkpoint_files):
            stored.update(tensors)
        result = load(model, dict(stored), None, load_config, **rest)
        if not load_config.ignore_mismatched_sizes:
            _require_shapes(source, result[0].mismatched_keys)
        return result

    patch = replaced(transformers.PreTrainedModel, "_load_pretrained_model", load_later)
    try:
        with patch, _seeded(0), _without_progress_bars(), loader.deferring() as options:
            model, report = model_class.from_pretrained(
                source, output_loading_info=True, **options, **kwargs
            )
    except OSError as error:
        raise ConfigError(f"Cannot open the weights of '{source}': {error}") from error
    _require_stored(model, saved, source, set(report["missing_keys"]))
    loader.finish(model, stored)
    _finish(model, source)
    return model


def from_config(
    config: Any, dtype: torch.dtype | str | None = None, model_class: Any = None, seed: int = 0
) -> Any:
    """A transformers model that `offload` initialises from the seed, a tensor at a time.

    `config` is a transformers config, or the name or path of one.
    """
    _private.require("transformers")
    config = _config_at(os.fspath(config)) if isinstance(config, str | os.PathLike) else config
    with _seeded(seed):
        model = build_empty(
            model_class or _class_of(config), config, _checked(dtype or config.dtype)
        )
        for name, parameter in model.named_parameters():
            become(parameter, Guard(Pending(name, parameter)))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            module.__dict__.pop("_is_hf_initialized", None)
        model.initialize_weights()
    _finish(model, f"seed {seed}")
    return model


def read_config(source: str, **kwargs: Any) -> Any:
    """The config of a model that a command plans for or trains, with all its weights unpacked."""
    config = _config_at(source, **kwargs)
    quantization.require_trainable(source, config)
    return config


def _config_at(source: str, **kwargs: Any) -> Any:
    import transformers

    _private.require("transformers")
    if not os.path.exists(source) and source.startswith(("/", ".", "~")):
        raise ConfigError(f"There is no model at '{source}'. Give a directory with a config.json.")
    adapter = os.path.join(source, "adapter_config.json")
    if os.path.exists(adapter) and not os.path.exists(os.path.join(source, "config.json")):
        raise ConfigError(
            f"'{source}' holds an adapter. Open its base model with from_pretrained, and then the "
            "adapter with peft.PeftModel.from_pretrained."
        )
    try:
        return transformers.AutoConfig.from_pretrained(source, **kwargs)
    except Exception as error:  # Its checks of a config raise many types.
        cause = " ".join(str(error).split("\n")[:2])
        raise ConfigError(
            f"Cannot open the model '{source}': {cause} Give a model's name on the hub, or a "
            "directory with its config.json."
        ) from error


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


def _saved_class(config: Any) -> Any:
    import transformers

    return getattr(transformers, (config.architectures or [""])[0], None)


def _class_of(config: Any) -> Any:
    import transformers

    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(config, "auto_map"):
        return _saved_class(config) or transformers.AutoModelForCausalLM
    return _saved_class(config) or transformers.AutoModel


def build_empty(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    build = getattr(model_class, "_from_config", None) or model_class.from_config
    _require_sizes(config.get_text_config())
    config = copy.deepcopy(config)
    forget_quantization(config)
    try:
        with torch.device("meta"):
            return build(config, dtype=dtype)
    except ImportError as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"'{config.name_or_path}' needs a missing library. {cause}") from error
    except Exception as error:  # A model's constructor meets a bad config in many ways.
        raise ConfigError(
            f"No model can be built from the config of '{config.name_or_path}': "
            f"{str(error).rstrip('.')}. Fix its config.json."
        ) from error


def _require_sizes(config: Any) -> None:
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


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Hides transformers' bar for loading weights, since none are read yet."""
    from transformers import core_model_loading

    with replaced(core_model_loading, "tqdm", lambda items, **_: items):
        yield


def _map_file(file: str, keys: list[str] | None = None) -> dict[str, Tensor]:
    """The tensors take memory only where they are touched, and until they are dropped."""
    try:
        if not file.endswith(".safetensors"):
            tensors: dict[str, Tensor] = torch.load(file, "cpu", weights_only=True, mmap=True)
            return tensors
        with safetensors.safe_open(file, "pt") as opened:
            return {key: opened.get_tensor(key) for key in keys or opened.keys()}
    except (OSError, RuntimeError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"Cannot read '{file}': {error}. Copy or download it again."
        ) from error


def _identity(file: str) -> tuple[int, int] | None:
    return (os.path.getsize(file), os.stat(file).st_mtime_ns) if os.path.exists(file) else None


def _open(file: str) -> dict[str, Guard]:
    file = os.path.abspath(file)
    identity = _identity(file)

    def read(key: str, first: int, count: int) -> Tensor:
        if _identity(file) != identity:
            raise CheckpointError(
                f"'{file}' has changed since from_pretrained. Open the model again."
            )
        return _map_file(file, [key])[key].reshape(-1)[first : first + count].clone()

    return {
        key: Guard(Pending(key, tensor, read_range=functools.partial(read, key)))
        for key, tensor in _map_file(file).items()
    }


def _require_shapes(source: str, mismatches: set[tuple[str, torch.Size, torch.Size]]) -> None:
    for name, stored, needed in sorted(mismatches):
        raise CheckpointError(
            f"'{source}' holds '{name}' as {list(stored)}, and the model needs {list(needed)}. Fix "
            "the config, or pass ignore_mismatched_sizes=True to initialise it afresh."
        )


def _require_stored(model: Any, saved_config: Any, source: str, missing: set[str]) -> None:
    """Refuses files that lack a weight of the class that wrote them. Others may be new."""
    if not missing:
        return
    prefix = f"{model.base_model_prefix}."
    saved_class = _saved_class(saved_config)
    writer = (
        build_empty(saved_class, saved_config, torch.float32) if saved_class else model.base_model
    )
    expected = {name.removeprefix(prefix) for name in writer.state_dict()}
    if lost := sorted(name for name in missing if name.removeprefix(prefix) in expected):
        raise CheckpointError(
            f"'{source}' lacks {len(lost)} of the model's weights, such as '{lost[0]}'. Check "
            "that the files are complete and belong to this config."
        )
    _log.warning("Not in '%s', so newly initialised: %s", source, ", ".join(sorted(missing)))


def _finish(model: nn.Module, origin: str) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, realise(buffer))
    for name, parameter in model.named_parameters():
        if isinstance(parameter, Guard) and isinstance(parameter.backing, Pending):
            parameter.backing.name = name
            parameter.backing.origin = origin
