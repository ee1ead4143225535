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
    "AdamW": "_library.api.engine",
    "Config": "_library.api.settings",
    "Engine": "_library.api.engine",
    "from_config": "_integrations.loading.from_pretrained",
    "from_pretrained": "_integrations.loading.from_pretrained",
    "latest_checkpoint": "_library.api.files",
    "offload": "_integrations.offload",
}

if TYPE_CHECKING:
    from overspill._integrations.loading.from_pretrained import from_config, from_pretrained
    from overspill._integrations.offload import offload
    from overspill._library.api.engine import AdamW, Engine
    from overspill._library.api.files import latest_checkpoint
    from overspill._library.api.settings import Config
else:

    def __getattr__(name: str) -> object:
        if name not in _LATER and name not in ("accelerate", "lightning", "transformers"):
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
