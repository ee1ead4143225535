"""The folders of `save_state`: the engines' checkpoints, beside the files that accelerate writes.

Every save has a random mark, which the engines store and which is written last. A folder is
complete if they agree. A save over a folder that has files is staged: see Note [Staged saves].
"""

from __future__ import annotations

import operator
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from overspill import _core
from overspill._core import CheckpointError, UsageError
from overspill._integrations.trainers import atomic
from overspill._integrations.trainers.offloaded_model import Job
from overspill._library.checkpoints import staging
from overspill._library.checkpoints.save_and_load import attach, on_every_rank, read_shared

_MARK = "complete"
_PREFIX = "checkpoint_"
#: What a load needs besides the first engine's checkpoint. The files of hooks are the user's.
_NEEDED = re.compile(
    r"(scheduler|optimizer|sampler|dl_state_dict|pytorch_model)(_\d+)?\.bin"
    r"|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|engines/\d+/manifest\.json"
)


@contextmanager
def saving(jobs: Sequence[Job], folder: Path, barrier: Callable[[], None]) -> Iterator[Path]:
    """The block saves the other files, in the place that it is given."""
    for index, job in enumerate(jobs):
        if job.engine._has_unused_gradients():
            raise UsageError(
                f"engines[{index}] holds gradients that no step has used, and a checkpoint would "
                "lose them. Save after step(), or drop them with zero_grad()."
            )
    mark = uuid.uuid4().hex
    first = jobs[0].engine
    with atomic.writing(first, folder) as draft:
        for index, job in enumerate(jobs):
            job.engine.save(_folder_of(index, draft), {"mark": mark, "engines": len(jobs)})
        yield draft
        barrier()
        attach(first._core, draft, _NEEDED.fullmatch)
        if first.rank == 0:
            staging.sync(*draft.rglob("*"))
            (draft / _MARK).write_text(mark)
            staging.sync(draft / _MARK, draft)
    barrier()


def load(jobs: Sequence[Job], folder: Path, *, schedulers: int, registered: int) -> None:
    """Loads the engines, unless the stock class would then fail to load the rest."""
    count = on_every_rank(jobs[0].engine._core, lambda: _complete_engines(folder))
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

    def require_the_rest(_: object) -> None:
        for kind, pattern, wanted, is_enough in (
            ("schedulers", "scheduler*.bin", schedulers, operator.ge),
            ("registered objects", "custom_checkpoint_*.pkl", registered, operator.eq),
        ):
            if not is_enough(found := len([*folder.glob(pattern)]), wanted):
                raise CheckpointError(
                    f"'{folder}' holds {found} {kind}, and the Accelerator has {wanted}. Prepare "
                    "and register the same ones as when it was saved."
                )

    folders = {job: _folder_of(index, folder) for index, job in enumerate(jobs)}
    atomic.load(folders, require_the_rest)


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
            (folder / _MARK).unlink(missing_ok=True)  # First, in case the rest is cut short.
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
    staging.finish(folder)
    names = (_MARK, "model.safetensors", "pytorch_model.bin")
    ours = (folder / "manifest.json").exists()
    return any((folder / name).exists() for name in (names[:1] if ours else names))


def _folder_of(index: int, folder: Path) -> Path:
    """The first engine's checkpoint is the folder itself, so the commands can open it."""
    return folder / "engines" / str(index) if index else folder


def _complete_engines(folder: Path) -> int | None:
    """The number of engines in the folder, or None if it is not complete."""
    staging.finish(folder)
    if not (folder / _MARK).exists():
        return None
    extra = read_shared(_core.Checkpoint(folder), folder)["extra"]
    mark = (folder / _MARK).read_text(errors="replace")
    # The first engine saves first, so its mark is the newest.
    complete = isinstance(extra, dict) and extra.get("mark") == mark
    return extra["engines"] if complete else None
