"""Saves and loads a trainer's folder as a whole: engines' checkpoints, and the trainer's files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from overspill import _core
from overspill._integrations.trainers.offloaded_model import OffloadedModel
from overspill._library.api.engine import Engine
from overspill._library.api.files import staging
from overspill._library.api.trainers import Checked, check_load, finish_load, on_every_rank
from overspill._support.progress import byte_progress


@contextmanager
def writing(engine: Engine, folder: Path) -> Iterator[Path]:
    """Yields the directory in which all ranks write the new save. See Note [Staged saves]."""
    with ExitStack() as stack:

        def begin() -> bool:
            has_files = engine.rank == 0 and folder.is_dir() and any(folder.iterdir())
            if has_files:
                stack.enter_context(staging.replacing(folder))
            return has_files

        is_staged = engine.mean(on_every_rank(engine, begin, _core.IoError)) > 0
        yield staging.draft_in(folder) if is_staged else folder
        engine.barrier()
        on_every_rank(engine, stack.close, _core.IoError)


def load(
    folders: Mapping[OffloadedModel, Path], accept: Callable[[Checked], None], needed: str = ""
) -> None:
    """Checks every checkpoint, passes the first to `accept`, and only then loads them.

    It also checks the first checkpoint's attachments whose names start with `needed`.
    """
    first, folder = next(iter(folders.items()))
    checked = {}

    def verify() -> None:
        if first.engine.rank == 0:
            _core.Checkpoint(folder).verify_attachments(needed)

    on_every_rank(first.engine, verify)
    for model, place in folders.items():
        with byte_progress("checking", shown=model.engine.rank == 0) as bar:
            checked[model] = check_load(model.engine, place, bar, _core.LoadScope.EVERYTHING)
    on_every_rank(first.engine, lambda: accept(checked[first]))
    for model, place in folders.items():
        model.keep_stage(place)
        with byte_progress("loading", shown=model.engine.rank == 0) as bar:
            finish_load(model.engine, checked[model], bar)


def load_weights(engine: Engine, folder: Path) -> None:
    """As `load_state_dict` of the model: the optimizer keeps its moments and settings."""
    with byte_progress("loading", shown=engine.rank == 0) as bar:
        finish_load(engine, check_load(engine, folder, bar, _core.LoadScope.WEIGHTS), bar)
