"""Train models that are too big for their GPUs, on one machine."""

import importlib
import importlib.metadata
import sys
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
    "from_config": "_models",
    "from_pretrained": "_models",
    "latest_checkpoint": "_checkpoints",
    "offload": "_offload",
}

if TYPE_CHECKING:
    from overspill._checkpoints import latest_checkpoint
    from overspill._engine import Engine
    from overspill._models import from_config, from_pretrained
    from overspill._offload import offload
    from overspill._optimizer import AdamW
    from overspill._settings import Config
else:

    def __getattr__(name: str) -> object:
        if name not in _LATER and name != "transformers":
            raise AttributeError(f"module 'overspill' has no attribute '{name}'")
        _private.require("torch")
        # A Trainer comes here for `offload` as it is built, however its module was imported.
        if name == "transformers" or "overspill.transformers" in sys.modules:
            _private.require("transformers.trainer")
        if name == "transformers":
            return importlib.import_module("overspill.transformers")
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
