"""Calls on an engine that trainers need and users do not. Every rank makes each of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from overspill._library.checkpoints.save_and_load import Checked, attach, on_every_rank
from overspill._library.exports.exporter import write_export
from overspill._support.world import broadcast_json

if TYPE_CHECKING:
    from overspill._core import LoadScope, _Progress
    from overspill._library.engine.engine import Engine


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
