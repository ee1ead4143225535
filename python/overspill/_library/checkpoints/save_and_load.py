"""Adds what the engine does not hold to a checkpoint: buffers, group settings and configs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from torch import nn

from overspill import _core
from overspill._core import CheckpointError, ConfigError
from overspill._library.checkpoints import staging
from overspill._library.checkpoints.extras import pack, unpack
from overspill._library.checkpoints.module_state import SavedModules, module_state
from overspill._library.checkpoints.optimizer_state import SavedOptimizers, optimizer_state
from overspill._library.integration import Integration
from overspill._library.optimizers.moment_owners import MomentOwners
from overspill._library.parameters.splits import split_stacks

if TYPE_CHECKING:
    from overspill._core import _Progress

_Result = TypeVar("_Result")


class Ranks(Protocol):
    """An `Engine`, or the C++ engine inside it."""

    @property
    def rank(self) -> int: ...
    def barrier(self) -> None: ...
    def mean(self, value: float, /) -> float: ...


@dataclass
class Checked:
    """A checkpoint that is whole and fits the model. Nothing of it has been loaded."""

    state: _core.CheckedLoad
    modules: SavedModules
    #: None if only the weights are wanted.
    optimizers: SavedOptimizers | None
    extra: Any
    rank_extra: Any


def read_shared(checkpoint: _core.Checkpoint, directory: Path) -> dict[str, Any]:
    """What rank 0 saved from Python, such as `extra`, and `export` for `overspill export`."""
    return _shared(checkpoint.shared_extra(), directory)


def _shared(data: bytes, directory: Path, device: str = "cpu") -> dict[str, Any]:
    empty: dict[str, Any] = dict.fromkeys(["extra", "export", "stage", "adapters"])
    empty |= {"buffers": {}, "groups": [], "lockstep": 1}
    return empty | (unpack(data, directory, device) if data else {})


def on_every_rank(
    ranks: Ranks, work: Callable[[], _Result], kind: type[Exception] = CheckpointError
) -> _Result:
    """If the work raises on one rank, the others raise `kind`, and the engine stays usable."""
    try:
        result = work()
    except Exception:
        ranks.mean(True)
        raise
    if ranks.mean(False) > 0:
        raise kind("Another rank has failed to save or load the checkpoint. See its error.")
    return result


def save(
    core: _core.Engine,
    model: nn.Module,
    integration: Integration,
    owners: MomentOwners,
    directory: Path,
    extras: tuple[Any, Any],
    progress: _Progress,
) -> None:
    def packed() -> tuple[bytes, bytes]:
        modules, export = module_state(model), integration.describe_export(model)
        own = {"rank_extra": extras[1], "buffers": None}
        if core.rank > 0:  # Running statistics may differ between ranks.
            return b"", pack(own | modules, "The checkpoint")
        staging.finish(directory)  # An unfinished earlier save would later replace this one.
        shared = modules | optimizer_state(core, model, owners)
        shared["export"] = _with_whole_stacks(export, split_stacks(model))
        shared["adapters"] = integration.merge_status(model)
        shared |= {"stage": core.plan.stage, "lockstep": core.plan.lockstep, "extra": extras[0]}
        return pack(shared, "The checkpoint"), pack(own, "The checkpoint")

    contents = on_every_rank(core, packed, ConfigError)
    files = integration.save_for_export(core, model, directory)
    core.save(directory, *contents, progress)
    if files:
        attach(core, directory, lambda name: name in files)


def attach(ranks: Ranks, directory: Path, is_wanted: Callable[[str], object]) -> None:
    """Adds other files' checksums to a checkpoint. Every rank calls it, after its writes."""

    def record() -> None:
        if ranks.rank == 0:
            _core.Checkpoint.attach(directory, [*filter(is_wanted, staging.files_in(directory))])

    ranks.barrier()
    on_every_rank(ranks, record, _core.IoError)


def accept(
    core: _core.Engine,
    model: nn.Module,
    integration: Integration,
    directory: Path,
    state: _core.CheckedLoad,
) -> Checked:
    """Checks the parts that Python saved, once the C++ engine has checked its own."""

    def check() -> Checked:
        shared = _shared(state.shared, directory, core.plan.device)
        own = unpack(state.own, directory, core.plan.device) if state.own else {}
        modules = SavedModules(shared if own.get("buffers") is None else own)
        _require_same_merge(directory, shared["adapters"], integration.merge_status(model))
        modules.require_fitting(model, directory)
        optimizers = None
        if state.scope == _core.LoadScope.EVERYTHING:
            optimizers = SavedOptimizers(shared, directory)
            optimizers.require_fitting(core, model)
        return Checked(state, modules, optimizers, shared["extra"], own.get("rank_extra"))

    return on_every_rank(core, check)


def _with_whole_stacks(description: Any, stacks: dict[str, list[str]]) -> Any:
    """Replaces each list of a stack's parts by the stack's name, as the checkpoint has it."""
    if isinstance(description, dict):
        return {key: _with_whole_stacks(value, stacks) for key, value in description.items()}
    if not isinstance(description, list):
        return description
    return next((name for name, parts in stacks.items() if parts == description), description)


def _require_same_merge(directory: Path, saved: str | None, live: str) -> None:
    """Otherwise an adapter would be applied twice, or never. Release 0.1.0 has no status."""
    if saved not in (None, live):
        raise CheckpointError(
            f"The adapters are {saved} in '{directory}', and {live} in the model. Bring the model "
            "to that state before load."
        )
