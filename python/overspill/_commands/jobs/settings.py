"""The engine's settings as flags. C++ parses their values, and has their defaults."""

_TIERS = "auto|device|host|nvme"

#: For `--help`: each setting's values, meaning and default.
SETTINGS = {
    "stage": ("auto|0|1|2|3", "the ZeRO stage; auto takes the fastest by prediction", "auto"),
    "weights": (_TIERS, "where the weights live", "auto"),
    "gradients": (_TIERS, "where the gradients live", "auto"),
    "optimizer": (_TIERS, "where the optimizer's state lives", "auto"),
    "activations": (_TIERS, "where activations wait for backward", "auto"),
    "algorithm": (
        "adamw|sgd|muon",
        "the optimizer; muon leaves all but matrices to AdamW",
        "adamw",
    ),
    "moments": ("fp32|bf16|int8", "how AdamW's moments are stored; it changes results", "fp32"),
    "device": ("auto|cuda|cuda:N|cpu", "where the model computes; auto prefers a GPU", "auto"),
    "device_memory": (
        "SIZE",
        "the engine's budget on each device, such as 60GiB",
        "what is free, less --activation-memory",
    ),
    "activation_memory": ("SIZE", "what PyTorch gets of each device", "estimated from the model"),
    "host_memory": ("SIZE", "the engine's budget in RAM, for all ranks", "80% of what is free"),
    "nvme_dirs": ("DIR", "scratch space: a directory on each drive", "none"),
    "slice_tokens": ("auto|N", "the most tokens that an MLP or a norm works on at once", "auto"),
    "lockstep": ("auto|N", "how many micro-batches share each fetch of a unit", "auto"),
    "gradient_dtype": ("same|fp32", "the precision in which gradients are accumulated", "same"),
    "reduce_dtype": ("same|fp32", "the precision in which ranks sum their gradients", "same"),
    "io": ("auto|io_uring|threads", "how drives are accessed; auto prefers io_uring", "auto"),
    "timeout": ("SECONDS", "how long a job may make no progress before it fails", "1800"),
    "update": ("auto|host|device", "where offloaded optimizer state is updated", "auto"),
    "write_moments": (
        "auto|forward|backward",
        "the pass during which a clipped step writes its offloaded moments",
        "auto",
    ),
    "tokens": ("N", "plan for so many tokens in a rank's micro-batch", "batch-size x seq-len"),
    "accumulate": ("N", "plan for so many micro-batches in a step", "1"),
    "machine": ("FILE", "plan with this machine file's rates", "nominal rates"),
}

#: The rows of `overspill compare`.
PLACEMENTS = {
    "none": dict.fromkeys(["weights", "gradients", "optimizer", "activations"], "device"),
    "optimizer-host": {"weights": "device", "gradients": "auto", "optimizer": "host"},
    "all-host": {"weights": "host", "gradients": "auto", "optimizer": "host"},
    "weights-nvme": {"weights": "nvme", "gradients": "auto", "optimizer": "host"},
    "all-nvme": {"weights": "nvme", "gradients": "auto", "optimizer": "nvme"},
    "auto": {"weights": "auto", "gradients": "auto", "optimizer": "auto"},
}
