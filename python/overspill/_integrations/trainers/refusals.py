"""The options of accelerate that cannot work with an engine."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from overspill._core import ConfigError, World

#: Other ways to shard a model, with the arguments and the environment variable that select each.
_RIVALS = {
    "DeepSpeed": (("deepspeed_plugin", "deepspeed_plugins"), "ACCELERATE_USE_DEEPSPEED"),
    "FSDP": (("fsdp_plugin",), "ACCELERATE_USE_FSDP"),
    "Megatron-LM": (("megatron_lm_plugin",), "ACCELERATE_USE_MEGATRON_LM"),
    "Tensor or context parallelism": (
        ("parallelism_config", "torch_tp_plugin"),
        "ACCELERATE_USE_PARALLELISM_CONFIG",
    ),
}


def require_supported(arguments: Mapping[str, Any]) -> None:
    """Call it before the stock class takes the arguments, since that sets global state."""
    for rival, (names, variable) in _RIVALS.items():
        if os.environ.get(variable, "").lower() == "true" or any(map(arguments.get, names)):
            raise ConfigError(
                f"{rival} cannot be combined with offload, which shards the model itself. Leave "
                f"{names[0]} out, also from the configuration of `accelerate launch`."
            )
    require_precision(
        arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")
    )


def require_precision(mixed_precision: object) -> None:
    if (name := str(mixed_precision).lower()) in ("fp16", "fp8"):
        raise ConfigError(f"mixed_precision='{name}' cannot be combined with offload. Use 'bf16'.")


def require_ranks(processes: int) -> None:
    """Under a launcher but without GPUs, accelerate takes each process for the only one."""
    if processes == 1 and (ranks := World.from_environment().size) > 1:
        raise ConfigError(
            f"The job has {ranks} ranks and accelerate sees one, so all would train on the same "
            "batches. Start it with `accelerate launch` or torchrun. Without GPUs, pass cpu=True, "
            "or to the Trainer use_cpu=True."
        )
