"""Saves and loads a trainer's folder as a whole: engines' checkpoints, and the trainer's files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from overspill import _core
from overspill._integrations.trainers.offloaded_model import Job
from overspill._library.checkpoints import staging
from overspill._library.checkpoints.save_and_load import Checked, on_every_rank
from overspill._library.engine.engine import Engine
from overspill._support.progress import byte_progress


@contextmanager
def writing(engine: Engine, folder: Path) -> Iterator[Path]:
    """Gives the place where every rank writes the folder's new save. See Note [Staged saves]."""
    core = engine._core
    with ExitStack() as stack:

        def begin() -> bool:
            has_files = engine.rank == 0 and folder.is_dir() and any(folder.iterdir())
            if has_files:
                stack.enter_context(staging.replacing(folder))
            return has_files

        is_staged = core.mean(on_every_rank(core, begin, _core.IoError)) > 0
        yield staging.draft_in(folder) if is_staged else folder
        engine.barrier()
        on_every_rank(core, stack.close, _core.IoError)


def load(folders: Mapping[Job, Path], accept: Callable[[Checked], None], needed: str = "") -> None:
    """No engine changes until all checkpoints have been checked, and `accept` has seen the first.

    That one's attachments are checked too, if their names start with `needed`.
    """
    first, folder = next(iter(folders.items()))
    core, checked = first.engine._core, {}

    def verify() -> None:
        if core.rank == 0:
            _core.Checkpoint(folder).verify_attachments(needed)

    on_every_rank(core, verify)
    for job, place in folders.items():
        with byte_progress("checking", shown=core.rank == 0) as bar:
            checked[job] = job.engine._check_load(place, bar)
    on_every_rank(core, lambda: accept(checked[first]))
    for job, place in folders.items():
        job.keep_stage(place)
        with byte_progress("loading", shown=job.engine.rank == 0) as bar:
            job.engine._load(checked[job], bar)


def load_weights(engine: Engine, folder: Path) -> None:
    """As `load_state_dict` of the model: the optimizer keeps its moments and settings."""
    with byte_progress("loading", shown=engine.rank == 0) as bar:
        engine._load(engine._check_load(folder, bar, _core.LoadScope.WEIGHTS), bar)
