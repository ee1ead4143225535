"""Finds checkpoints. It needs no PyTorch, so neither does `overspill verify`."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from overspill import _core
from overspill._library.checkpoints.staging import finish
from overspill._support.interrupts import let_ctrl_c_end_waits


def latest_checkpoint(root: str | os.PathLike[str]) -> Path | None:
    """The complete checkpoint that was saved last, among `root` and the directories in it.

    It skips unfinished saves, and with a warning those that have a damaged manifest or a missing or
    short file. It does not read the data. It returns None if there is no checkpoint.
    """
    return _core.Checkpoint.latest(Path(root), logging.getLogger("overspill").warning)


def find_checkpoint(path: Path) -> Path:
    """The directory itself, or else the newest checkpoint of the run that it names."""
    let_ctrl_c_end_waits()  # The commands that go on to read it have no engine to do that.
    if not (path / "manifest.json").exists() and path.is_dir():
        path = latest_checkpoint(path) or latest_checkpoint(path / "checkpoints") or path
    finish(path)
    return path
