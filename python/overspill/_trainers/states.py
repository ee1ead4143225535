"""The folders of `save_state`: the engines' checkpoints, beside the files that accelerate writes.

Each engine's checkpoint is atomic, but the folder as a whole is not. So every save has a random
mark, which the engines store and which is written last. A folder is complete if they all agree.
"""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from overspill import _core
from overspill._core import CheckpointError, UsageError
from overspill._storage.checkpoints import read_shared
from overspill._trainers.jobs import Job

_MARK = "complete"
_PREFIX = "checkpoint_"


@contextmanager
def saving(jobs: Sequence[Job], folder: Path, barrier: Callable[[], None]) -> Iterator[None]:
    """Checks all engines first, so a refusal loses nothing. The block saves the other files."""
    for index, job in enumerate(jobs):
        if job.engine._has_unused_gradients():
            raise UsageError(
                f"engines[{index}] holds gradients that no step has used, and a checkpoint would "
                "lose them. Save after step(), or drop them with zero_grad()."
            )
    mark = uuid.uuid4().hex
    for index, job in enumerate(jobs):
        job.engine.save(_folder_of(index, folder), {"mark": mark, "engines": len(jobs)})
    yield
    barrier()
    if jobs[0].engine.rank == 0:
        _sync(*folder.iterdir())
        (folder / _MARK).write_text(mark)
        _sync(folder / _MARK, folder)
    barrier()


def load(jobs: Sequence[Job], folder: Path) -> None:
    count = _complete_engines(folder)
    if count is None:
        raise CheckpointError(
            f"'{folder}' is no complete save_state of this Accelerator: its save was cut short, "
            "or something else wrote it. Load an earlier one, or open its weights as the model."
        )
    if count != len(jobs):
        raise CheckpointError(
            f"'{folder}' holds {count} offloaded models, and {len(jobs)} are prepared. Prepare "
            "the same ones as when it was saved."
        )
    for index, job in enumerate(jobs):
        job.keep_stage(_folder_of(index, folder))
        job.engine.load(_folder_of(index, folder))


def numbered(project: str | os.PathLike[str], number: int) -> Path:
    """A new folder of accelerate's automatic naming. One that was cut short is used again."""
    folder = Path(project, "checkpoints", f"{_PREFIX}{number}")
    if _was_finished(folder):
        raise CheckpointError(
            f"'{folder}' exists already. Set project_configuration.iteration to the next number."
        )
    return folder


def newest(project: str | os.PathLike[str]) -> Path:
    for folder in reversed(_all_numbered(project)):
        if _complete_engines(folder):
            return folder
    raise CheckpointError(f"'{project}' has no complete checkpoint. Start without load_state.")


def keep_newest(project: str | os.PathLike[str], count: int, saved: Path) -> None:
    others = [folder for folder in _all_numbered(project) if folder != saved]
    kept = [folder for folder in reversed(others) if _was_finished(folder)][: max(0, count - 1)]
    for folder in others:
        if folder not in kept:
            shutil.rmtree(folder)


def _all_numbered(project: str | os.PathLike[str]) -> list[Path]:
    folders = {
        int(number): folder
        for folder in Path(project, "checkpoints").glob(f"{_PREFIX}*")
        if (number := folder.name.removeprefix(_PREFIX)).isdigit()
    }
    return [folders[number] for number in sorted(folders)]


def _was_finished(folder: Path) -> bool:
    """The stock class leaves no mark, but it writes the weights where this one does not."""
    names = (_MARK, "model.safetensors", "pytorch_model.bin")
    ours = (folder / "manifest.json").exists()
    return any((folder / name).exists() for name in (names[:1] if ours else names))


def _folder_of(index: int, folder: Path) -> Path:
    """The first engine's checkpoint is the folder itself, so the commands can open it."""
    return folder / "engines" / str(index) if index else folder


def _complete_engines(folder: Path) -> int | None:
    """The number of engines in the folder, or None if it is not complete."""
    if not (folder / _MARK).exists():
        return None
    extra = read_shared(_core.Checkpoint(folder), folder)["extra"]
    # The first engine saves first, so its mark is the newest.
    complete = isinstance(extra, dict) and extra.get("mark") == (folder / _MARK).read_text()
    return extra["engines"] if complete else None


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
