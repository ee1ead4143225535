"""A job's options and their defaults. The parser needs them before PyTorch is imported."""

from __future__ import annotations

from typing import Any

_TIERS = "auto|device|host|nvme"

SETTINGS = {
    "stage": ("auto|0|1|2|3", "ZeRO stage; auto is predicted to be the fastest"),
    "weights": (_TIERS, "home of the weights"),
    "gradients": (_TIERS, "home of the gradients"),
    "optimizer": (_TIERS, "home of the optimizer's state"),
    "activations": (_TIERS, "home of what forward keeps for backward"),
    "moments": ("fp32|bf16|int8", "how AdamW's moments are stored (fp32, or the resumed run's)"),
    "device": ("auto|cuda|cuda:N|cpu", "where the model computes"),
    "device_memory": ("SIZE", "the engine's budget on each device, such as 60GiB"),
    "activation_memory": ("SIZE", "left on each device for activations; estimated if not given"),
    "host_memory": ("SIZE", "the engine's budget in RAM, for all ranks together"),
    "nvme_dirs": ("DIR", "scratch space: a directory on each drive"),
    "gradient_dtype": ("same|fp32", "precision in which gradients are accumulated"),
    "reduce_dtype": ("same|fp32", "precision in which gradients are summed over ranks"),
    "io": ("auto|io_uring|threads", "how the drives are read and written"),
    "timeout": ("SECONDS", "how long nothing may progress before that is an error"),
    "update": ("auto|host|device", "where optimizer state that lives off the device is updated"),
    "write_moments": ("auto|forward|backward", "under which pass a clipped step's moments go home"),
    "tokens": ("N", "in a rank's micro-batch, to plan for (batch-size x seq-len)"),
    "accumulate": ("N", "micro-batches in a step"),
    "machine": ("FILE", "a machine file, whose rates to plan with (nominal ones)"),
}

#: A flag that is left out takes its value from a DeepSpeed file, the resumed run, or else here.
DEFAULTS: dict[str, Any] = {
    "batch_size": 1,
    "seq_len": None,
    "accumulate": 1,
    "dtype": None,
    "max_grad_norm": 1.0,
    "steps": None,
    "lr": 2e-5,
    "warmup_steps": 0,
    "schedule": "constant",
    "betas": [0.9, 0.999],
    "eps": 1e-8,
    "weight_decay": 0.01,
    "router_loss": None,
    "seed": 0,
    "save_every": None,
    "keep_checkpoints": 2,
    "epochs": None,
    "packing": "auto",
    "columns": None,
    "eval_data": None,
    "eval_every": None,
    "report_to": None,
    "lora_rank": None,
    "lora_alpha": None,
    "lora_targets": None,
    "quantize": None,
    "merge": False,
    "attention": None,
    "compile": False,
    "units": None,
    "random_init": False,
}

#: These decide what the weights and the position in the data mean, so a resumed run keeps them.
FIXED = ("dtype", "packing", "lora_rank", "lora_alpha", "lora_targets", "quantize")

#: The settings that change results, which a resumed run keeps unless they are given. For the stage
#: see `SavedStage`.
ARITHMETIC = ("moments", "gradient_dtype", "reduce_dtype")

PLACEMENTS = {
    "none": dict.fromkeys(["weights", "gradients", "optimizer", "activations"], "device"),
    "optimizer-host": {"weights": "device", "gradients": "auto", "optimizer": "host"},
    "all-host": {"weights": "host", "gradients": "auto", "optimizer": "host"},
    "weights-nvme": {"weights": "nvme", "gradients": "auto", "optimizer": "host"},
    "all-nvme": {"weights": "nvme", "gradients": "auto", "optimizer": "nvme"},
    "auto": {"weights": "auto", "gradients": "auto", "optimizer": "auto"},
}
