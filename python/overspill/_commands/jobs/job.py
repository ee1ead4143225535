"""What `train`, `plan` and `compare` share: a model, a workload and settings."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from overspill import _core
from overspill._commands.jobs.model_class import class_to_build
from overspill._commands.jobs.options import DEFAULTS, FIXED, SETTINGS
from overspill._integrations.loading.configs import read_config
from overspill._integrations.models.sizes import largest
from overspill._library.settings import changed, for_this_machine, read_settings


@dataclass
class Job:
    arguments: argparse.Namespace
    ranks: int
    config: _core.Config
    model_config: Any
    model_class: Any
    on_cpu: bool
    #: The one that is planned for, if it is not this one.
    machine: _core.Machine | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.arguments.dtype == "fp32" else torch.bfloat16


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in SETTINGS if (value := vars(arguments).get(name)) is not None}


def sequence_limit(model_config: Any) -> int:
    return int(largest(model_config.get_text_config(), "max_position_embeddings") or 1 << 30)


def read_job(
    arguments: argparse.Namespace,
    ranks: int,
    *,
    machine: _core.Machine | None = None,
    earlier: Mapping[str, Any] | None = None,
    earlier_settings: Mapping[str, Any] | None = None,
    keep_config: Callable[[Any], Any] = lambda config: config,
) -> Job:
    """Fills in the flags that were left out: from --config, an `earlier` run, or the defaults.

    `keep_config` may replace the model's config with that of the earlier run.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = changed(_core.Config(), **earlier_settings or {})
    config, training = read_settings(arguments.config, config) if arguments.config else (config, {})
    config = changed(config, **given_settings(arguments))
    if machine is None:
        require_a_gpu_each(config.device, arguments.nproc)
        config = for_this_machine(config)
    on_cpu = config.device == "cpu" if machine is None else machine.gpus == 0

    earlier = _still_valid(earlier or {}, arguments)
    frozen = bool(arguments.lora_rank or earlier.get("lora_rank"))
    trusted = arguments.trust_remote_code
    model_config = keep_config(
        read_config(arguments.model, frozen=frozen, trust_remote_code=trusted)
    )
    model_class = class_to_build(model_config, arguments)
    limit = sequence_limit(model_config)
    _split_batch(arguments, training, ranks)
    if "other_scheduler" in training and arguments.command == "train" and not arguments.schedule:
        raise _core.ConfigError(
            f"'{arguments.config}' has the scheduler {training['other_scheduler']}, which train "
            "lacks. Choose another with --schedule."
        )
    fitting = {"seq_len": min(1024, limit), "dtype": "fp32" if on_cpu else "bf16"}
    for source in (training, earlier, fitting, DEFAULTS):
        for name, value in source.items():
            if vars(arguments).get(name) is None:
                setattr(arguments, name, value)
    _settle_adapters(arguments)
    for name in FIXED if earlier else ():
        if getattr(arguments, name) != (before := earlier.get(name)):
            flag = f"--{name.replace('_', '-')}"
            had = f"had {flag} {before}" if before else f"had no {flag}"
            raise _core.ConfigError(
                f"The run in '{arguments.out}' {had}, and that cannot change. Leave the flag out, "
                "or give another --out."
            )
    if arguments.seq_len > limit:
        raise _core.ConfigError(
            f"'{arguments.model}' takes at most {limit} tokens. Lower --seq-len."
        )
    config = changed(
        config,
        tokens=config.tokens or arguments.batch_size * arguments.seq_len,
        accumulate=config.accumulate or arguments.accumulate,
    )
    return Job(arguments, ranks, config, model_config, model_class, on_cpu, machine)


def require_a_gpu_each(device: str | None, nproc: int | None) -> None:
    if (nproc or 1) > 1 and ":" in (device or ""):
        raise _core.ConfigError(
            f"device={device} would put all {nproc} ranks on one GPU. Use --device cuda, and "
            "choose the GPUs with CUDA_VISIBLE_DEVICES."
        )


def _still_valid(earlier: Mapping[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    """Either of --steps and --epochs replaces both of the earlier run's."""
    if not earlier:
        return {}
    replaced = ("steps", "epochs") if arguments.steps or arguments.epochs else ()
    # Release 0.1.0 joined every kind of data, and saved no such flag.
    packing = {"packing": "auto" if arguments.packing == "auto" else "joined"}
    return packing | {name: value for name, value in earlier.items() if name not in replaced}


def _settle_adapters(arguments: argparse.Namespace) -> None:
    if arguments.lora_rank:
        arguments.lora_alpha = arguments.lora_alpha or 2.0 * arguments.lora_rank
        names = ",".join(arguments.lora_targets or ["all-linear"]).split(",")
        arguments.lora_targets = sorted({name.strip() for name in names} - {""})
        return
    for name in ("lora_alpha", "lora_targets", "merge", "quantize"):
        if getattr(arguments, name):
            raise _core.ConfigError(
                f"--{name.replace('_', '-')} is for training adapters. Add --lora-rank."
            )


def _split_batch(arguments: argparse.Namespace, training: Mapping[str, Any], ranks: int) -> None:
    """DeepSpeed's train_batch_size is the micro-batch times accumulation times ranks."""
    total = training.get("global_batch_size")
    if total is None or (arguments.batch_size and arguments.accumulate):
        return
    size = arguments.batch_size or training.get("batch_size")
    accumulate = arguments.accumulate or training.get("accumulate")
    size = size or max(1, total // ranks // (accumulate or 1))
    accumulate = accumulate or max(1, total // ranks // size)
    if size * accumulate * ranks != total:
        raise _core.ConfigError(
            f"'{arguments.config}': train_batch_size is {total}, and {ranks} ranks with "
            f"{accumulate} micro-batches of {size} make {size * accumulate * ranks}. Change it, "
            "or give both --batch-size and --accumulate."
        )
    arguments.batch_size, arguments.accumulate = size, accumulate
