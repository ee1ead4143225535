"""Tries an optimizer on made-up tensors before it is adopted. It changes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from overspill._core import ConfigError
from overspill._library.optimizers import layouts
from overspill._library.optimizers.layouts import State, leaves, map_leaves
from overspill._library.optimizers.shadow import (
    Changes,
    Member,
    Shadow,
    Slot,
    is_same,
    needs_all_parameters,
)
from overspill._library.parameters.held import Held

#: The size of the gradients in each step. A rule such as clipping shows only at some sizes.
_SCALES = 1.0, 1e3, 1e-3, 1.0
_TENSORS_OF_A_GROUP = 3
_LONGEST_SIDE = 6
#: An optimizer may batch its products, and so round differently with more tensors.
_TOLERANCE = 1e-3


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise ConfigError(
                "The optimizer's step calls other ranks, but the engine shares the tensors out "
                "itself. Use its form for a single device."
            )
        return func(*args, **kwargs or {})


def require_adoptable(shadow: Shadow, slots: list[Slot], states: Mapping[Held, State]) -> None:
    """`states` is what the optimizer has already."""
    _require_no_references(shadow, slots)
    device = slots[0].held.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        try:
            with _NoCollectives():
                _Trial(shadow, slots, states).run()
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"{shadow.kind.__name__} cannot be adopted. The engine runs its step on a few "
                "tensors at a time, with dense gradients and no closure, and a trial of that "
                f"raised {type(error).__name__}: {error}. Choose an optimizer that does not need "
                "all parameters at once."
            ) from error


def _require_no_references(shadow: Shadow, slots: list[Slot]) -> None:
    """A step sees copies of the parameters, so it would not recognise them."""
    ids = {id(slot.held.parameter) for slot in slots}

    def refers(value: Any) -> bool:
        if isinstance(value, Mapping):
            return refers([*value, *value.values()])
        if isinstance(value, list | tuple | set | frozenset):
            return any(map(refers, value))
        is_id = type(value) is int and value in ids
        return is_id or id(value) in ids or isinstance(value, torch.optim.Optimizer)

    for place in (shadow.attributes(), *shadow.places[1:]):
        for key, value in place.items():
            if key != "params" and refers(value):
                raise ConfigError(
                    f"{shadow.kind.__name__} holds parameters or another optimizer in '{key}', so "
                    "it may need all parameters at once, and the engine runs it on a few at a "
                    "time. Choose an optimizer that has them only in param_groups and state."
                )


class _Trial:
    def __init__(self, shadow: Shadow, slots: list[Slot], states: Mapping[Held, State]) -> None:
        self._shadow, self._slots, self._states = shadow, slots, states
        self._kind = shadow.kind
        self._skips = False

    def run(self) -> None:
        kinds = {
            (slot.group, slot.held.meta.shape, slot.held.moments): slot for slot in self._slots
        }
        for slot in kinds.values():
            member = self._member(slot, slot.held.meta.shape, 0)
            member.parameter.grad = torch.randn_like(member.parameter)
            self._fresh_shadow().step([member])
            layouts.pack(member.state, slot.held, slot.held.meta.shape)
        chosen = self._sample()
        self._skips = self._takes_no_gradient(chosen[0])
        try:
            shrunk = [[min(n, _LONGEST_SIDE) for n in slot.held.meta.shape] for slot in chosen]
            shapes = list(map(torch.Size, shrunk))
            whole = self._train(chosen, shapes, in_parts=False)
        except ConfigError:
            raise
        except Exception:  # It may need the real shapes.
            shapes = [slot.held.meta.shape for slot in chosen]
            whole = self._train(chosen, shapes, in_parts=False)
        self._compare(whole, self._train(chosen, shapes, in_parts=True))
        self._require_one_evaluation(self._member(chosen[0], shapes[0], 0))

    def _takes_no_gradient(self, slot: Slot) -> bool:
        """A simple optimizer may assume that every parameter has one."""
        try:
            self._fresh_shadow().step([self._member(slot, slot.held.meta.shape, 0)])
        except Exception:
            return False
        return True

    def _sample(self) -> list[Slot]:
        """The smallest few tensors of each group and each number of dimensions."""
        kinds: dict[tuple[int, int], list[Slot]] = {}
        for slot in sorted(self._slots, key=lambda slot: slot.held.meta.numel()):
            kinds.setdefault((slot.group, slot.held.meta.dim()), []).append(slot)
        chosen = [slot for slots in kinds.values() for slot in slots[:_TENSORS_OF_A_GROUP]]
        return sorted(chosen, key=lambda slot: slot[1:])

    def _fresh_shadow(self) -> Shadow:
        shadow = self._shadow.detached()
        for group in shadow.places[2:]:
            if isinstance(group.get("lr"), float | int) and group["lr"] < 1e-3:
                group["lr"] = 1e-3  # A warm-up starts at zero, where any two steps are alike.
        return shadow

    def _member(self, slot: Slot, shape: torch.Size, seed: int) -> Member:
        def fitted(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if leaf.shape == slot.held.meta.shape:
                leaf = leaf[tuple(map(slice, shape))]
            return leaf.to(slot.held.device if leaf.dim() else leaf.device).clone()

        state = map_leaves(fitted, self._states.get(slot.held, {}))
        return Member.of(slot, _random(shape, seed, slot.held.device), None, state)

    def _train(
        self, slots: list[Slot], shapes: list[torch.Size], *, in_parts: bool
    ) -> tuple[list[Tensor], Changes]:
        """How far each weight has moved after each step, and the changes of the last step."""
        shadow, moves = self._fresh_shadow(), []
        members = [self._member(*pair, n) for n, pair in enumerate(zip(slots, shapes, strict=True))]
        changes: Changes = {}
        for step, scale in enumerate(_SCALES):
            before = [member.parameter.detach().clone() for member in members]
            for number, (member, start) in enumerate(zip(members, before, strict=True)):
                gradient = _random(start.shape, 1000 * (step + 1) + number, start.device)
                sits_out = self._skips and step == len(_SCALES) - 1 and number == 0
                member.parameter.grad = None if sits_out else gradient * scale * (1 + number)
            torch.manual_seed(step)
            if in_parts:
                changes = {}
                for number, member in enumerate(members):
                    if member.parameter.grad is not None:
                        members[number] = member = _as_stored(member)
                        shadow.merge(changes, shadow.step([member]))
            else:
                changes = shadow.step(members)
            shadow.apply(changes)
            moves += [m.parameter.detach() - old for m, old in zip(members, before, strict=True)]
        self._require_no_hidden_state(shadow)
        return moves, changes

    def _compare(self, *runs: tuple[list[Tensor], Changes]) -> None:
        (moves, changes), (moves_in_parts, changes_in_parts) = runs
        for whole, part in zip(moves, moves_in_parts, strict=True):
            difference = (whole - part).nan_to_num().norm()
            if difference > _TOLERANCE * whole.nan_to_num().norm():
                raise needs_all_parameters(self._kind, "a trial by parts gave other weights")
        for place, key in changes.keys() & changes_in_parts.keys():
            if not is_same(changes[place, key], changes_in_parts[place, key]):
                raise needs_all_parameters(self._kind, f"its '{key}' depends on all of them")

    def _require_no_hidden_state(self, shadow: Shadow) -> None:
        def count(value: Any) -> int:
            return sum(isinstance(leaf, Tensor) and leaf.dim() > 0 for leaf in leaves(value))

        before = self._shadow.attributes()
        for name, value in shadow.attributes().items():
            if count(value) > count(before.get(name)):
                raise ConfigError(
                    f"{self._kind.__name__} keeps tensors in '{name}', where the engine can "
                    "neither offload nor save them. Keep them in its state, by parameter."
                )

    def _require_one_evaluation(self, member: Member) -> None:
        calls: list[None] = []

        def closure() -> Tensor:
            calls.append(None)
            return member.parameter.detach().sum()

        member.parameter.grad = torch.ones_like(member.parameter)
        try:
            self._fresh_shadow().step([member], closure)
        except TypeError:  # It takes no closure.
            return
        if len(calls) > 1:
            raise needs_all_parameters(self._kind, "it evaluates the model during its step")


def _random(shape: torch.Size, seed: int, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=device)


def _as_stored(member: Member) -> Member:
    """A real step gets new tensors each time, which share no memory with any others."""
    state = map_leaves(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, member.state)
    return Member.of(member.slot, member.parameter.detach().clone(), member.parameter.grad, state)
