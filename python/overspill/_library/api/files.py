"""Finding checkpoints, staged saves, and the names of exported files. It needs no PyTorch."""

from overspill._library.checkpoints import staging
from overspill._library.checkpoints.latest import find_checkpoint, latest_checkpoint
from overspill._library.exports.folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DIFFUSERS_WEIGHTS,
    WEIGHTS,
    failure_in,
)
