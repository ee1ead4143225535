"""Turns keywords and files into the engine's settings."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from overspill import _core
from overspill._support.device import require_no_unusable_gpu
from overspill._support.terminal import printable
from overspill._support.text_files import open_text

_Path = str | os.PathLike[str]
_LONGEST_FILE = 1_000_000
#: Keys of the file that `accelerate config` writes, as YAML or as JSON.
_ACCELERATE = re.compile(
    r"""(?:^|[{,]\s*)["']?(?:compute_environment|distributed_type|num_processes|num_machines|"""
    r"""mixed_precision|deepspeed_config|fsdp_config)["']?\s*:""",
    re.MULTILINE,
)
_DTYPE_NAMES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.int8": "int8"}


class Config(dict[str, Any]):
    """Settings, by name: `offload(model, **config)`, or `Trainer(offload=config)`."""

    #: What else a DeepSpeed file gave, by the names of `overspill train`'s flags.
    training: Mapping[str, Any] = {}

    @classmethod
    def from_deepspeed(cls, path: _Path) -> Config:
        """The stage and placement of a DeepSpeed JSON file. It prints what became of each key.

        The result's `training` has the values that you apply yourself, under the names of the flags
        of `overspill train`, such as `batch_size`. `train_batch_size` is `global_batch_size`.
        """
        with _settings_file(Path(path)) as text:
            return _translate(text)


def _translate(text: str) -> Config:
    translation = _core.DeepSpeedTranslation.of(text)
    if _core.World.from_environment().rank == 0:
        print(printable(translation.account), end="", file=sys.stderr)
    if translation.refusal:
        raise _core.ConfigError(translation.refusal)
    config = Config(json.loads(translation.settings))
    config.training = json.loads(translation.training)
    return config


@contextmanager
def _settings_file(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        text = file.read(_LONGEST_FILE + 1)
    if _ACCELERATE.search(text):
        raise _core.ConfigError(
            f"'{path}' is a config of accelerate's launcher, which Overspill does not read. Give "
            "the DeepSpeed JSON file that it names, or flags: --nproc for num_processes, --stage "
            "for zero_stage, and --optimizer or --weights for offloading."
        )
    try:
        yield text
    except _core.ConfigError as error:
        raise _core.ConfigError(f"'{path}': {error}") from error


def read_settings(
    path: Path, base: _core.Config | None = None
) -> tuple[_core.Config, Mapping[str, Any]]:
    """A file of Overspill's or DeepSpeed's settings over `base`, and its values for training."""
    config, training = _core.Config(base or _core.Config()), Config.training
    with _settings_file(path) as text:
        if _core.DeepSpeedTranslation.applies_to(text):
            translated = _translate(text)
            text, training = json.dumps(translated), translated.training
        config.set_json(text)
    return config, training


def read_machine(source: _Path | Mapping[str, Any]) -> _core.Machine:
    if isinstance(source, Mapping):
        return _core.Machine.from_json(json.dumps(dict(source)).encode())
    with _settings_file(Path(source)) as text:
        return _core.Machine.from_json(text.encode())


def changed(config: _core.Config, **settings: Any) -> _core.Config:
    result = _core.Config(config)
    result.set_json(json.dumps(settings, default=_as_text))
    return result


def for_this_machine(config: _core.Config) -> _core.Config:
    """Checks the settings, and picks the CPU on a machine that has no GPU."""
    config.validate()
    config.on_warning = logging.getLogger("overspill").warning
    if config.device == "cpu" or torch.cuda.is_available():
        return config
    require_no_unusable_gpu(config.device)
    return changed(config, device="cpu")


def config_of(settings: Mapping[str, Any]) -> _core.Config:
    return for_this_machine(changed(_core.Config(), **settings))


def _as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, torch.device) and value.type == "cpu":
        return "cpu"  # It may have a number too.
    return _DTYPE_NAMES.get(str(value), str(value))
