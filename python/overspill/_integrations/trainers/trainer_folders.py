"""The `checkpoint-N` folders of transformers' Trainer."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

import transformers

from overspill._core import CheckpointError
from overspill._library.api.files import latest_checkpoint, staging

#: The files that get checksums: what a resume reads, and what `overspill export` copies.
ATTACHED = re.compile(
    r"rng_state|generation_config|tokenizer|vocab|merges|\w*(tokens|chat_template|processor)"
    r"|[\w.]+\.model$"
)


def last_complete(root: Path) -> str:
    """The newest complete checkpoint. The stock class would also take a half-written one."""
    for folder in reversed(_numbered(root)):
        if _was_finished(folder) and latest_checkpoint(folder):
            return str(folder)
    raise CheckpointError(
        f"'{root}' has no complete checkpoint. Start without resume_from_checkpoint."
    )


def rotate(saved: Path, limit: int | None, best: str | None) -> None:
    """First deletes half-written later checkpoints, which the stock rotation might keep."""
    if not limit or limit < 0:
        return
    folders = _numbered(saved.parent)
    for later in folders[folders.index(saved) + 1 :]:
        if not _was_finished(later):
            shutil.rmtree(later, ignore_errors=True)
    transformers.trainer_utils.rotate_checkpoints(str(saved.parent), limit, best, use_mtime=True)


def _numbered(root: Path) -> list[Path]:
    names = (folder.name.removeprefix("checkpoint-") for folder in root.glob("checkpoint-*"))
    return [root / f"checkpoint-{n}" for n in sorted(filter(str.isdigit, names), key=int)]


def _was_finished(folder: Path) -> bool:
    staging.finish(folder)
    state = folder / "trainer_state.json"
    return state.exists() and state.read_bytes().rstrip().endswith(b"\n}")
