"""The folders of `save_state`: the engines' checkpoints, beside the files that accelerate writes.

The engines save first, so a save that they refuse changes nothing. Each save has a random mark. The
engines store it, and at the very end it is written to the file `complete`. A folder loads only if
the two marks agree. A save over a folder that has files is staged: see Note [Staged saves].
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
from overspill._integrations.trainers.offloaded_model import OffloadedModel
from overspill._library.api.engine import Engine
from overspill._library.api.files import staging
from overspill._library.api.trainers import attach, has_unused_gradients, on_every_rank
from overspill._library.api.weights import read_shared

_MARK = "complete"
_PREFIX = "checkpoint_"
#: The files that a load needs besides the first engine's checkpoint. Only these get checksums.
_NEEDED = re.compile(
    r"(scheduler|optimizer|sampler|dl_state_dict|pytorch_model)(_\d+)?\.bin"
    r"|(random_states|custom_checkpoint)_\d+\.pkl"
    r"|engines/\d+/manifest\.json"
)


@contextmanager
def saving(engines: Sequence[Engine], folder: Path, barrier: Callable[[], None]) -> Iterator[Path]:
    """Saves the engines, and yields the folder in which the caller must save the other files."""
    for index, engine in enumerate(engines):
        if has_unused_gradients(engine):
            raise UsageError(
                f"engines[{index}] holds gradients that no step has used, and a checkpoint would "
                "lose them. Save after step(), or drop them with zero_grad()."
            )
    mark = uuid.uuid4().hex
    first = engines[0]
    with atomic.writing(first, folder) as draft:
        for index, engine in enumerate(engines):
            engine.save(_folder_of(index, draft), {"mark": mark, "engines": len(engines)})
        yield draft
        barrier()
        attach(first, draft, _NEEDED.fullmatch)
        if first.rank == 0:
            staging.sync(*draft.rglob("*"))
            (draft / _MARK).write_text(mark)
            staging.sync(draft / _MARK, draft)
    barrier()


def load(
    models: Sequence[OffloadedModel], folder: Path, *, schedulers: int, registered: int
) -> None:
    """Loads the engines, unless the stock class would then fail to load the rest."""
    count = on_every_rank(models[0].engine, lambda: _complete_engines(folder))
    if count is None:
        raise CheckpointError(
            f"'{folder}' is no complete save_state of this Accelerator: its save was cut short, "
            "or something else wrote it. Load an earlier one, or open its weights as the model."
        )
    if count != len(models):
        raise CheckpointError(
            f"'{folder}' holds {count} offloaded models, and {len(models)} are prepared. Prepare "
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

    folders = {model: _folder_of(index, folder) for index, model in enumerate(models)}
    atomic.load(folders, require_the_rest)


def numbered(project: str | os.PathLike[str], number: int) -> Path:
    """The folder for this number under automatic naming. An unfinished save there is replaced."""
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
    """The stock Accelerator writes no mark, so its folder counts as finished if it has weights."""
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
