"""Train models that are too big for their GPUs, on one machine."""

import importlib
import importlib.metadata
from typing import TYPE_CHECKING

from overspill import _private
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

# These import PyTorch, which the command line puts off until it has read its flags.
_LATER = {
    "AdamW": "_optimizer",
    "Config": "_settings",
    "Engine": "_engine",
    "from_config": "_models.loading",
    "from_pretrained": "_models.loading",
    "latest_checkpoint": "_storage.checkpoints",
    "offload": "_offload",
}

if TYPE_CHECKING:
    from overspill._engine import Engine
    from overspill._models.loading import from_config, from_pretrained
    from overspill._offload import offload
    from overspill._optimizer import AdamW
    from overspill._settings import Config
    from overspill._storage.checkpoints import latest_checkpoint
else:

    def __getattr__(name: str) -> object:
        if name not in _LATER and name not in ("accelerate", "transformers"):
            raise AttributeError(f"module 'overspill' has no attribute '{name}'")
        _private.require("torch")
        if name == "transformers":
            _private.require("transformers.trainer")
        if name not in _LATER:
            return importlib.import_module(f"overspill.{name}")
        return getattr(importlib.import_module(f"overspill.{_LATER[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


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
