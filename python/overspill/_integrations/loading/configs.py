"""Reads a model's config, and finds the class that builds the model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from overspill import _private
from overspill._core import ConfigError
from overspill._integrations.quantization import kinds as quantization


def config_at(source: str, *, trust_remote_code: bool | None = False, **kwargs: Any) -> Any:
    import transformers

    _private.require("transformers")
    _require_model(source)
    try:
        with explaining_remote_code(source):
            # With None, transformers would ask at the terminal.
            return transformers.AutoConfig.from_pretrained(
                source, trust_remote_code=bool(trust_remote_code), **kwargs
            )
    except ConfigError:
        raise
    except Exception as error:  # Its checks of a config raise many types.
        cause = " ".join(str(error).split("\n")[:2])
        raise ConfigError(
            f"Cannot open the model '{source}': {cause} Give a model's name on the hub, or a "
            "directory with its config.json."
        ) from error


def _require_model(source: str) -> None:
    path = os.path.abspath(source) if os.path.exists(source) else source
    if (shown := os.fsencode(path).decode(errors="backslashreplace")) != path:
        raise ConfigError(
            f"The path '{shown}' is not UTF-8, which transformers needs. Rename the directory."
        )
    if not os.path.exists(source) and source.startswith(("/", ".", "~")):
        raise ConfigError(f"There is no model at '{source}'. Give a directory with a config.json.")
    adapter = os.path.join(source, "adapter_config.json")
    if os.path.exists(adapter) and not os.path.exists(os.path.join(source, "config.json")):
        raise ConfigError(
            f"'{source}' holds an adapter. Open its base model with from_pretrained, and then the "
            "adapter with peft.PeftModel.from_pretrained."
        )


@contextmanager
def explaining_remote_code(source: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code=True" not in str(error):
            raise
        raise ConfigError(
            f"'{source}' comes with its own code, which opening it would run. If you trust that "
            "code, pass --trust-remote-code, or trust_remote_code=True in Python."
        ) from error


@contextmanager
def explaining_attention(name: str | None) -> Iterator[None]:
    try:
        yield
    except (ImportError, ValueError) as error:
        if not name or not re.search("attention|attn", str(error), re.IGNORECASE):
            raise
        raise ConfigError(
            f"The attention '{name}' cannot be used: {one_line(error)}. Choose another, such as "
            "sdpa or eager."
        ) from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or "it ends too early"


def saved_class(config: Any) -> Any:
    """The class that wrote the files, if it is one of transformers' own."""
    import transformers

    found = getattr(transformers, (config.architectures or [""])[0], None)
    return None if type(config).__module__.startswith("transformers_modules.") else found


def class_of(config: Any, *, trust_remote_code: bool | None = False) -> Any:
    import transformers

    # The model's own code is reached through the Auto classes that its config lists.
    remote = {
        name: place
        for name, place in (getattr(config, "auto_map", None) or {}).items()
        if name.startswith("AutoModel") and hasattr(transformers, name)
    }
    saved = saved_class(config)
    if remote and (trust_remote_code or not saved):
        name = (config.architectures or [""])[0]
        writers = [auto for auto, place in remote.items() if place.endswith(f".{name}")]
        usual = [auto for auto in ("AutoModelForCausalLM", "AutoModel") if auto in remote]
        return getattr(transformers, [*writers, *usual, *remote][0])
    if saved:
        return saved
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


def borrows_class(config: Any, model_class: Any) -> bool:
    """Whether the model type uses the class of another type, as EXAONE uses Llama's.

    That class would read the config as its own type, and so expect other names for the weights.
    """
    from transformers.models.auto import modeling_auto

    own = getattr(model_class, "config_class", None)
    if own is None or own is type(config) or own is type(config.get_text_config()):
        return False
    tables = (v for name, v in vars(modeling_auto).items() if name.endswith("MAPPING_NAMES"))
    return any(table.get(config.model_type) == model_class.__name__ for table in tables)


def read_config(source: str, *, frozen: bool = False, **kwargs: Any) -> Any:
    """For the commands. It refuses 4-bit files unless the model is a `frozen` base for adapters."""
    config = config_at(source, **kwargs)
    quantization.require_trainable(source, config, frozen=frozen)
    return config
