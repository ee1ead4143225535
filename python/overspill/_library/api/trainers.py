"""Calls on an engine that trainers need and users do not. Every rank makes each of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from overspill._library.checkpoints.save_and_load import Checked, attach, on_every_rank
from overspill._library.exports.exporter import write_export
from overspill._library.lockstep.trial import Trial
from overspill._library.passes.turns import without_handing_over
from overspill._support.world import broadcast_json

if TYPE_CHECKING:
    from overspill._core import LoadScope, _Progress
    from overspill._library.engine.engine import Engine
    from overspill._library.lockstep.group import OwnAttributes


def accumulate(
    engine: Engine, function: Callable[[Any], Any], batches: Iterable[Any], own: OwnAttributes
) -> list[Any]:
    """As `Engine.accumulate`, where each micro-batch also has these attributes to itself."""
    return engine._lockstep.accumulate(function, batches, own)


def group_size(engine: Engine) -> int:
    """The plan's `lockstep`, or 1 if a trial has failed."""
    return engine._lockstep.size


def try_lockstep(
    engine: Engine,
    run: Callable[[int], Any],
    *,
    trains: bool,
    undoing: Callable[[], AbstractContextManager[Any]] = nullcontext,
    own: OwnAttributes = (),
) -> None:
    """Turns lockstep off if it changes the results of `run(0)` and `run(1)`. See `Trial`."""

    def grad_norms() -> dict[str, float]:
        return engine.grad_norms() if has_unused_gradients(engine) else {}

    if group_size(engine) > 1:
        Trial(engine._lockstep, run, grad_norms if trains else None, undoing, own).decide()


def broadcast(engine: Engine, value: Any) -> Any:
    """Rank 0's value, which must fit in JSON."""
    return broadcast_json(engine._core, value)


def calling(engine: Engine, module: nn.Module) -> AbstractContextManager[None]:
    """Makes the block count as a call of the module, for code that uses its weights directly."""
    return engine._hooks.calling(module)


def export_tensors(
    engine: Engine,
    directory: Path,
    files: Mapping[str, Mapping[str, Tensor]],
    add_files: Callable[[Path], object],
    file_bytes: int | None = None,
) -> None:
    """As `Engine.export`, for tensors and other files that the caller chooses."""

    def write() -> None:
        write_export(engine._core, directory, files, add_files, file_bytes=file_bytes)

    engine._with_state_dict("export", write)


def check_load(engine: Engine, folder: Path, progress: _Progress, scope: LoadScope) -> Checked:
    """The first half of `Engine.load`. It changes nothing."""
    return engine._check_load(folder, progress, scope)


def finish_load(engine: Engine, checked: Checked, progress: _Progress) -> None:
    """The second half of `Engine.load`."""
    engine._load(checked, progress)


def has_unused_gradients(engine: Engine) -> bool:
    """Whether any rank holds gradients that no step has used."""
    return engine._has_unused_gradients()
