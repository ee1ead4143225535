"""What a checkpoint records of optimizers: their groups, and whose and what the moments are."""

from __future__ import annotations

import gc
import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overspill import _core
from overspill._library.checkpoints.module_state import unwrapped
from overspill._library.optimizers.adoption import adoption_of
from overspill._library.optimizers.layouts import bytes_used
from overspill._library.optimizers.moment_owners import OPTIMIZERS, MomentOwners
from overspill._library.parameters.held import Held
from overspill._library.parameters.splits import split_stacks

_Group = dict[str, Any]

_EXPERT_GROUP = re.compile(r"(?<=\bexperts)\.groups\.\d+")


def optimizer_state(core: _core.Engine, model: nn.Module, owners: MomentOwners) -> dict[str, Any]:
    """The optimizers' part of a checkpoint."""
    wholes = {part: name for name, parts in split_stacks(model).items() for part in parts}

    def saved(group: _Group) -> _Group:
        names = (wholes.get(held.name, held.name) for held in _weights_in(group, core))
        return {"params": [*dict.fromkeys(names)], "settings": _settings_of(group)}

    newest, *older = ([*map(saved, groups)] for groups in _generations(core))
    outsiders = owners.outsiders(_holders(core, model))
    return {
        "groups": newest,
        "older_groups": older,
        "outsiders": {_key(held.name): places for held, places in outsiders.items()},
        "kinds": {_key(held.name): kind for held, kind in owners.states.kinds.items()},
        "layouts": {_key(held.name): layout for held, layout in owners.states.layouts.items()},
        "progress": owners.states.progress,
    }


class SavedOptimizers:
    """A checkpoint's `optimizer_state`. Up to release 0.2.0, it had only `groups`."""

    def __init__(self, saved: dict[str, Any], directory: Path) -> None:
        self._generations = [saved["groups"], *saved.get("older_groups", ())]
        self._outsiders = saved.get("outsiders", {})
        self._kinds, self._layouts = saved.get("kinds", {}), saved.get("layouts", {})
        self._progress = saved.get("progress", {})
        self._directory = directory

    def require_fitting(self, core: _core.Engine, model: nn.Module) -> None:
        for held in _weights_in({"params": model.parameters()}, core):
            used = bytes_used(self._layouts.get(_key(held.name), {}), held.meta.shape)
            if held.trainable and used > 4 * held.moments * held.meta.numel():
                raise _core.CheckpointError(
                    f"The optimizer's state for '{held.name}' in '{self._directory}' exceeds the "
                    "plan's room. Set algorithm and moments as they were at the save."
                )
        if any(_generations(core)):
            gc.collect()  # An optimizer that the program has dropped must not get the state.
        saved, live = self._generations[0], _generations(core)[0]
        if saved and live and (difference := _difference(saved, live, core)):
            raise _core.CheckpointError(
                f"'{self._directory}' {difference}. Build it as it was saved, or after load to "
                "keep its own settings."
            )

    def restore(self, core: _core.Engine, model: nn.Module, owners: MomentOwners) -> None:
        generations, holders, states = _generations(core), _holders(core, model), owners.states
        keys = {held: _key(held.name) for held in holders if held.trainable}
        states.kinds = {held: self._kinds[k] for held, k in keys.items() if k in self._kinds}
        states.layouts = {held: self._layouts[k] for held, k in keys.items() if k in self._layouts}
        states.progress = self._progress
        for optimizer in list(OPTIMIZERS):
            if (adoption := adoption_of(optimizer)) and _weights_of(optimizer, core):
                adoption.resume()
        for saved, live in zip(self._generations, generations, strict=False):
            if not _difference(saved, live, core):
                for group, stored in zip(live, saved, strict=True):
                    group.update(stored["settings"])
        outsiders = {held: self._outsiders.get(_key(held.name), {}) for held in holders}
        owners.restore(holders, outsiders)
        lacks_one = len(generations) < len(self._generations)
        if lacks_one and core.rank == 0 and any(0 in places for places in outsiders.values()):
            logging.getLogger("overspill").warning(
                "'%s' has the moments of an earlier optimizer than the newest at the save. To go "
                "on with them, build the same optimizers before load.",
                self._directory,
            )


def _key(name: str) -> str:
    """A name that is the same with split experts as without.

    Release 0.2.0 stored the names of the parts.
    """
    return _EXPERT_GROUP.sub("", unwrapped(name))


def _weights_in(group: _Group, core: _core.Engine) -> list[Held]:
    return [held for held in map(Held.of, group["params"]) if held and held.core is core]


def _weights_of(optimizer: torch.optim.Optimizer, core: _core.Engine) -> set[Held]:
    return {held for group in optimizer.param_groups for held in _weights_in(group, core)}


def _settings_of(group: _Group) -> _Group:
    """Functions are left out, since they belong to the program and not to its state."""
    return {
        k: v for k, v in group.items() if k not in ("params", "param_names") and not callable(v)
    }


def _holders(core: _core.Engine, model: nn.Module) -> dict[Held, list[int]]:
    holders: dict[Held, list[int]] = {
        held: [] for held in _weights_in({"params": model.parameters()}, core)
    }
    for optimizer, number in reversed(list(OPTIMIZERS.items())):
        for held in _weights_of(optimizer, core):
            holders.setdefault(held, []).append(number)
    return holders


def _generations(core: _core.Engine) -> list[list[_Group]]:
    """The groups of this engine's optimizers, with the newest generation first.

    A generation is a set of optimizers that share no weight, such as one for each part of a model.
    """
    generations: list[tuple[list[_Group], set[Held]]] = [([], set())]
    for optimizer in reversed(list(OPTIMIZERS)):
        if weights := _weights_of(optimizer, core):
            if not any(weights.isdisjoint(taken) for _, taken in generations):
                generations.append(([], set()))
            groups, taken = next(each for each in generations if weights.isdisjoint(each[1]))
            groups[:0] = optimizer.param_groups
            taken |= weights
    return [groups for groups, _ in generations]


def _difference(saved: list[_Group], live: list[_Group], core: _core.Engine) -> str:
    places = defaultdict(set)
    for number, group in enumerate(saved):
        for name in group["params"]:
            places[_key(name)].add(number)
    moved = [
        held.name
        for number, group in enumerate(live)
        for held in _weights_in(group, core)
        if number not in places.get(_key(held.name), {number})
    ]
    if not moved and len(saved) == len(live):
        return ""
    example = f", and '{moved[0]}' is in another" if moved else ""
    return f"has {len(saved)} parameter groups, the optimizer has {len(live)}{example}"
