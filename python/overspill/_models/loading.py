"""Builds transformers models whose weights stay in their files, or uninitialised, until offload."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from overspill import _private
from overspill._core import CheckpointError, ConfigError
from overspill._models import quantization
from overspill._models.classes import (
    borrows,
    class_of,
    config_at,
    explaining_attention,
    explaining_remote_code,
    one_line,
    saved_class,
)
from overspill._models.empty import build_empty as build_empty
from overspill._models.empty import build_plain
from overspill._parameters.guard import Guard, become
from overspill._parameters.pending import Pending, realise
from overspill._support.patches import replaced

_log = logging.getLogger("overspill")

_MOST_NAMES = 8
_LOOKUP_KEYWORDS = (
    "cache_dir",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


class DamagedFileError(ConfigError, CheckpointError):
    """A model's file is bad input, and is also what a caller would catch for a checkpoint's."""

    @classmethod
    def of(cls, file: str, cause: str) -> DamagedFileError:
        return cls(f"Cannot read '{file}': {cause}. Copy or download it again.")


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

    try:
        with (
            _loading_with(load_later),
            _explaining_indexes(),
            explaining_attention(kwargs.get("attn_implementation")),
            explaining_remote_code(source),
            loader.deferring() as options,
        ):
            model, report = model_class.from_pretrained(
                source, output_loading_info=True, **options, **kwargs
            )
    except OSError as error:
        raise ConfigError(f"Cannot open the weights of '{source}': {one_line(error)}.") from error
    _require_stored(model, saved, source, set(report["missing_keys"]))
    loader.finish(model, stored)
    _report_unused(model, source, report["unexpected_keys"])
    _finish(model, source)
    return model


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


def _explaining_indexes() -> AbstractContextManager[None]:
    from transformers import modeling_utils

    find = modeling_utils.get_checkpoint_shard_files

    def find_files(source: str, index: str, **options: Any) -> Any:
        try:
            files, metadata = find(source, index, **options)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = (
                f"it is not an index of weight files ({type(error).__name__}: {one_line(error)})"
            )
            raise DamagedFileError.of(index, cause) from error
        if not files:
            raise DamagedFileError.of(index, "it lists no weights")
        return files, metadata

    return replaced(modeling_utils, "get_checkpoint_shard_files", find_files)


def _map_file(file: str, keys: list[str] | None = None) -> dict[str, Tensor]:
    """The tensors take memory only where they are touched, and until they are dropped."""
    try:
        if not file.endswith(".safetensors"):
            tensors: dict[str, Tensor] = torch.load(file, "cpu", weights_only=True, mmap=True)
            return tensors
        with safetensors.safe_open(file, "pt") as opened:
            return {key: opened.get_tensor(key) for key in keys or opened.keys()}
    except (
        EOFError,
        OSError,
        RuntimeError,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ) as error:
        raise DamagedFileError.of(file, one_line(error)) from error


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
    if writer_class := saved_class(saved_config):
        writer = build_plain(writer_class, saved_config, torch.float32)
    else:
        wrote = type(model).__name__ in (saved_config.architectures or ())
        writer = model if wrote else model.base_model
    expected = {name.removeprefix(prefix) for name in writer.state_dict()}
    if lost := sorted(name for name in missing if name.removeprefix(prefix) in expected):
        raise CheckpointError(
            f"'{source}' lacks {len(lost)} of the model's weights, such as '{lost[0]}'. Check "
            "that the files are complete and belong to this config."
        )
    _log.warning("Not in '%s', so newly initialised: %s", source, ", ".join(sorted(missing)))


def _report_unused(model: nn.Module, source: str, keys: Collection[str]) -> None:
    """Names each outermost module that the model lacks, or the tensor if it is the only one."""
    if not keys or os.environ.get("RANK", "0") != "0":
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    groups: dict[str, list[str]] = {}
    for key in sorted(keys):
        parents = itertools.accumulate(key.split("."), "{}.{}".format)
        groups.setdefault(next((p for p in parents if p not in modules), key), []).append(key)
    names = [f"{name}.* ({len(g)} tensors)" if g[1:] else g[0] for name, g in groups.items()]
    more = f", and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    _log.warning(
        "In '%s', but not used by the model: %s%s", source, ", ".join(names[:_MOST_NAMES]), more
    )


def _finish(model: nn.Module, origin: str) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, realise(buffer))
    for name, parameter in model.named_parameters():
        if isinstance(parameter, Guard) and isinstance(parameter.backing, Pending):
            parameter.backing.name = name
            parameter.backing.origin = origin
