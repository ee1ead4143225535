"""Train models that are too big for their GPUs, on one machine."""

import importlib.metadata

from overspill._checkpoints import latest_checkpoint
from overspill._core import (
    CapacityError,
    CheckpointError,
    ConfigError,
    DeviceError,
    Error,
    IoError,
    NonFiniteError,
    Plan,
    RankError,
    TimeoutError,
    UsageError,
)
from overspill._engine import Engine
from overspill._models import from_config, from_pretrained
from overspill._offload import offload
from overspill._optimizer import AdamW
from overspill._settings import Config

__version__ = importlib.metadata.version("overspill")

__all__ = [
    "AdamW",
    "CapacityError",
    "CheckpointError",
    "Config",
    "ConfigError",
    "DeviceError",
    "Engine",
    "Error",
    "IoError",
    "NonFiniteError",
    "Plan",
    "RankError",
    "TimeoutError",
    "UsageError",
    "from_config",
    "from_pretrained",
    "latest_checkpoint",
    "offload",
]
