"""Reads a job: the model's config, the complete options, and the engine's settings."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from overspill import _core
from overspill._commands.jobs.model_class import class_to_build
from overspill._commands.jobs.options import JobOptions, TrainOptions
from overspill._integrations.loading.configs import read_config
from overspill._integrations.models.sizes import largest
from overspill._library.api.settings import changed, for_this_machine, read_settings

_Options = TypeVar("_Options", bound=JobOptions, covariant=True)


@dataclass(frozen=True)
class Job(Generic[_Options]):
    """What `train` runs, `plan` plans and `compare` times."""

    options: _Options
    ranks: int
    config: _core.Config
    model_config: Any
    model_class: Any
    on_cpu: bool
    #: The machine that is simulated, if the job is not for this one.
    machine: _core.Machine | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.options.dtype == "fp32" else torch.bfloat16


AnyJob = Job[JobOptions]
_Given = TypeVar("_Given", bound=JobOptions)


def sequence_limit(model_config: Any) -> int:
    return int(largest(model_config.get_text_config(), "max_position_embeddings") or 1 << 30)


def read_job(
    options: _Given,
    ranks: int,
    *,
    machine: _core.Machine | None = None,
    earlier: Mapping[str, Any] = {},
    earlier_settings: Mapping[str, Any] = {},
    keep_config: Callable[[Any], Any] = lambda config: config,
) -> Job[_Given]:
    """Fills in the flags that were left out: from --config, an `earlier` run, or the defaults.

    `keep_config` may replace the model's config with that of the earlier run.
    """
    import transformers  # `probe` imports this module, and does not need it.

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = changed(_core.Config(), **earlier_settings)
    config, deepspeed = read_settings(options.config, config) if options.config else (config, {})
    config = changed(config, **options.settings)
    if machine is None:
        require_a_gpu_each(config.device, options.nproc)
        config = for_this_machine(config)
    on_cpu = config.device == "cpu" if machine is None else machine.gpus == 0

    frozen, trusted = bool(options.lora_rank or earlier.get("lora_rank")), options.trust_remote_code
    model_config = keep_config(read_config(options.model, frozen=frozen, trust_remote_code=trusted))
    model_class = class_to_build(model_config, options.model)
    limit = sequence_limit(model_config)
    batch = _split_batch(options, deepspeed, ranks)
    scheduler = deepspeed.get("other_scheduler")
    if scheduler is not None and type(options) is TrainOptions and "schedule" not in options.given:
        raise _core.ConfigError(
            f"'{options.config}' has the scheduler {scheduler}, which train lacks. Choose another "
            "with --schedule."
        )
    fitting = {"seq_len": min(options.seq_len, limit), "dtype": "fp32" if on_cpu else None}
    options = options.filled_from(batch, deepspeed, earlier, fitting).checked()
    if options.seq_len > limit:
        raise _core.ConfigError(f"'{options.model}' takes at most {limit} tokens. Lower --seq-len.")
    config = changed(
        config,
        tokens=config.tokens or options.batch_size * options.seq_len,
        accumulate=config.accumulate or options.accumulate,
    )
    return Job(options, ranks, config, model_config, model_class, on_cpu, machine)


def require_a_gpu_each(device: str | None, nproc: int | None) -> None:
    if (nproc or 1) > 1 and ":" in (device or ""):
        raise _core.ConfigError(
            f"device={device} would put all {nproc} ranks on one GPU. Use --device cuda, and "
            "choose the GPUs with CUDA_VISIBLE_DEVICES."
        )


def _split_batch(options: JobOptions, deepspeed: Mapping[str, Any], ranks: int) -> dict[str, int]:
    """DeepSpeed's train_batch_size is the micro-batch times accumulation times ranks."""
    total = deepspeed.get("global_batch_size")
    if total is None or {"batch_size", "accumulate"} <= options.given:
        return {}
    size, accumulate = (
        getattr(options, name) if name in options.given else deepspeed.get(name)
        for name in ("batch_size", "accumulate")
    )
    size = size or max(1, total // ranks // (accumulate or 1))
    accumulate = accumulate or max(1, total // ranks // size)
    if size * accumulate * ranks != total:
        raise _core.ConfigError(
            f"'{options.config}': train_batch_size is {total}, and {ranks} ranks with "
            f"{accumulate} micro-batches of {size} make {size * accumulate * ranks}. Change it, "
            "or give both --batch-size and --accumulate."
        )
    return {"batch_size": size, "accumulate": accumulate}
