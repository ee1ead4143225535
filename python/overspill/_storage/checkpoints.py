"""Adds what the engine does not hold to a checkpoint: buffers, group settings and configs."""

from __future__ import annotations

import re
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._core import CheckpointError
from overspill._models.adapters import merge_status
from overspill._parameters.held import Held
from overspill._storage.export_model import describe_export
from overspill._storage.extras import pack, unpack
from overspill._storage.latest import latest_checkpoint as latest_checkpoint

if TYPE_CHECKING:
    from overspill._core import _Progress

#: Every live `AdamW` and its number, oldest first. One may be older than its engine.
OPTIMIZERS: weakref.WeakKeyDictionary[torch.optim.Optimizer, int] = weakref.WeakKeyDictionary()

_Group = dict[str, Any]

_EXPERT_GROUP = re.compile(r"(?<=\bexperts)\.groups\.\d+")


def read_shared(checkpoint: _core.Checkpoint, directory: Path) -> dict[str, Any]:
    empty: dict[str, Any] = dict.fromkeys(["extra", "export", "stage", "adapters"])
    empty |= {"buffers": {}, "groups": []}
    data = checkpoint.shared_extra()
    return empty | (unpack(data, directory) if data else {})


def save(
    core: _core.Engine,
    model: nn.Module,
    directory: Path,
    extras: tuple[Any, Any],
    progress: _Progress,
) -> None:
    buffers = _buffers(model)
    export = describe_export(model)  # On every rank, so that all fail if one does.
    shared = b""
    if core.rank == 0:
        groups = [
            {"params": _names_in(group, core), "settings": _settings_of(group)}
            for group in _groups(core)
        ]
        contents: dict[str, Any] = {"buffers": buffers, "groups": groups, "export": export}
        contents["adapters"] = merge_status(model)
        shared = pack(contents | {"stage": core.plan.stage, "extra": extras[0]}, "The checkpoint")
    # Running statistics differ between ranks.
    own = {"rank_extra": extras[1], "buffers": buffers if core.rank > 0 else None}
    core.save(directory, shared, pack(own, "The checkpoint"), progress)


def load(
    core: _core.Engine, model: nn.Module, directory: Path, progress: _Progress
) -> tuple[Any, Any]:
    checkpoint = _core.Checkpoint(directory)
    shared = read_shared(checkpoint, directory)
    shared["buffers"] = {_unwrapped(name): saved for name, saved in shared["buffers"].items()}
    buffers, groups = _buffers(model), _groups(core)
    _require_same_experts(directory, [row[0] for row in checkpoint.tensors()], model)
    _require_same_merge(directory, shared["adapters"], merge_status(model))
    _require_same_buffers(directory, shared["buffers"], buffers)
    _require_same_groups(directory, shared["groups"], [_names_in(g, core) for g in groups])
    data = core.load(directory, progress)
    own = unpack(data, directory) if data else {"rank_extra": None, "buffers": None}
    with torch.no_grad():
        for name, saved in (own["buffers"] or shared["buffers"]).items():
            buffers[_unwrapped(name)].copy_(saved)
    for group, saved in zip(groups, shared["groups"], strict=False):
        group.update(saved["settings"])
    return shared["extra"], own["rank_extra"]


def _unwrapped(name: str) -> str:
    """Release 0.1.0 stored the name of `torch.compile`'s wrapper."""
    return name.removeprefix("_orig_mod.")


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {k: v for k, v in state.items() if isinstance(v, Tensor) and not Held.of(v)}


def _names_in(group: _Group, core: _core.Engine) -> list[str]:
    weights = (Held.of(parameter) for parameter in group["params"])
    return [held.name for held in weights if held and held.core is core]


def _settings_of(group: _Group) -> _Group:
    kinds = (bool, int, float, str, tuple, list, Tensor)
    return {k: v for k, v in group.items() if not k.startswith("param") and isinstance(v, kinds)}


def _groups(core: _core.Engine) -> list[_Group]:
    """The groups of this engine's optimizers. Where two share a parameter, the newer counts."""
    groups: list[_Group] = []
    taken: set[str] = set()
    for optimizer in reversed(list(OPTIMIZERS)):
        names = {name for group in optimizer.param_groups for name in _names_in(group, core)}
        if names and names.isdisjoint(taken):
            groups[:0] = optimizer.param_groups
            taken |= names
    return groups


def _require_same_merge(directory: Path, saved: str | None, live: str) -> None:
    """Otherwise an adapter would count twice, or not at all. Release 0.1.0 did not save this."""
    if saved not in (None, live):
        raise CheckpointError(
            f"The adapters are {saved} in '{directory}', and {live} in the model. Bring the model "
            "to that state before load."
        )


def _require_same_experts(directory: Path, saved: list[str], model: nn.Module) -> None:
    live = dict(model.named_parameters())
    whole = {_EXPERT_GROUP.sub("", name): name for name in live}
    for name in saved:
        other = whole.get(_EXPERT_GROUP.sub("", name))
        if other and name not in live:
            raise CheckpointError(
                f"'{directory}' holds '{name}', and the model has '{other}'. Experts are split "
                "into groups only where they do not fit the device. Set device_memory as it was "
                "for the save, or start from an export of the checkpoint."
            )


def _require_same_buffers(
    directory: Path, saved: dict[str, Tensor], live: dict[str, Tensor]
) -> None:
    def form(buffer: Tensor | None) -> str:
        return "missing" if buffer is None else f"{buffer.dtype} {list(buffer.shape)}"

    for name in sorted(saved.keys() | live.keys()):
        if form(saved.get(name)) != form(live.get(name)):
            raise CheckpointError(
                f"The buffer '{name}' is {form(saved.get(name))} in '{directory}', and "
                f"{form(live.get(name))} in the model. Build the model as it was saved."
            )


def _require_same_groups(directory: Path, saved: list[_Group], live: list[list[str]]) -> None:
    place = {_unwrapped(n): number for number, group in enumerate(saved) for n in group["params"]}
    moved = [
        n for number, names in enumerate(live) for n in names if place.get(n, number) != number
    ]
    if saved and live and (moved or len(saved) != len(live)):
        example = f", and '{moved[0]}' is in another" if moved else ""
        raise CheckpointError(
            f"'{directory}' has {len(saved)} parameter groups, the optimizer has {len(live)}"
            f"{example}. Build it as it was saved, or after load to keep its own settings."
        )
