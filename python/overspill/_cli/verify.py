"""`overspill verify`."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from overspill import _core
from overspill._checkpoints import latest_checkpoint
from overspill._progress import byte_progress


def find_checkpoint(path: Path) -> Path:
    """The directory itself, or else the newest checkpoint of the run that it names."""
    if (path / "manifest.json").exists() or not path.is_dir():
        return path
    return latest_checkpoint(path) or latest_checkpoint(path / "checkpoints") or path


def run(arguments: argparse.Namespace, words: list[str]) -> int:
    directory = find_checkpoint(arguments.checkpoint)
    checkpoint = _core.Checkpoint(directory)
    with byte_progress("verifying") as progress:
        checkpoint.verify(progress)
    tensors = checkpoint.tensors()
    parameters = sum(math.prod(shape) for _, shape, _, _ in tensors)
    steps = max((checkpoint.step_count(name) for name, *_ in tensors), default=0)
    print(
        f"'{directory}' is whole: {_core.format_size(checkpoint.size)} in {checkpoint.ranks} "
        f"file{'s' * (checkpoint.ranks > 1)}, with {parameters:,} parameters after {steps} steps."
    )
    return 0
