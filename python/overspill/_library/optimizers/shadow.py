"""Runs an optimizer's own `step` on some of its parameters.

Note [Steps in parts]
Each part gets a new instance of the optimizer's class, which has real fp32 tensors as parameters.
A step may also change values that belong to no parameter, such as a counter in a group. So each
part starts from the values before the step, and the parts' changes are applied once, at the end.
If two parts change a value differently, the optimizer needs all parameters at once.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from overspill._core import ConfigError
from overspill._library.optimizers.layouts import PLAIN, State, leaves, map_leaves
from overspill._library.parameters.guard import attributes_of
from overspill._library.parameters.held import Held

#: By the place of each value and its key there. A place is an index into `Shadow.places`.
Changes = dict[tuple[int, Any], Any]

#: What `adopt` sets on an optimizer, and what holds its parameters.
OURS = ("step", "zero_grad", "state_dict", "load_state_dict", "state", "param_groups", "adoption")
_MEMBERS = "params", "param_names"


class Slot(NamedTuple):
    """A weight's place in an optimizer."""

    held: Held
    group: int
    index: int  # type: ignore[assignment]


@dataclass
class Member:
    slot: Slot
    parameter: nn.Parameter
    state: State

    @staticmethod
    def of(slot: Slot, master: Tensor, gradient: Tensor | None, state: State) -> Member:
        parameter = nn.Parameter(master)
        vars(parameter).update(attributes_of(slot.held.parameter))
        parameter.grad = gradient
        return Member(slot, parameter, state)


def needs_all_parameters(kind: type, sign: str) -> ConfigError:
    return ConfigError(
        f"{kind.__name__} seems to need all parameters at once, since {sign}. The engine runs an "
        "optimizer on a few tensors at a time. Choose one that updates each tensor by itself."
    )


def is_same(first: Any, second: Any) -> bool:
    def alike(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            comparable = (a.shape, a.dtype) == (b.shape, b.dtype)
            return comparable and torch.allclose(a.cpu(), b.cpu(), rtol=0, atol=0, equal_nan=True)
        return a is b or (isinstance(a, PLAIN) and type(a) is type(b) and repr(a) == repr(b))

    ours, theirs = leaves(first), leaves(second)
    return len(ours) == len(theirs) and all(map(alike, ours, theirs))


def _cloned(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, value)


class Shadow:
    """An optimizer's class, and its values that belong to no parameter.

    `places` are its attributes, the entries of its `state` that have other keys than parameters,
    and then its groups. They are the optimizer's own dicts.
    """

    def __init__(self, kind: type[torch.optim.Optimizer], places: list[dict[Any, Any]]) -> None:
        self.kind = kind
        self.places = places

    def attributes(self) -> dict[str, Any]:
        found = self.places[0].items()
        return {k: v for k, v in found if k not in OURS and not k.endswith("_hooks")}

    def detached(self) -> Shadow:
        """A copy whose steps leave the optimizer alone."""
        groups = [
            {k: v if k in _MEMBERS else copy.deepcopy(v) for k, v in group.items()}
            for group in self.places[2:]
        ]
        values = copy.deepcopy({k: v for k, v in self.attributes().items() if not callable(v)})
        return Shadow(self.kind, [self.places[0] | values, copy.deepcopy(self.places[1]), *groups])

    def step(self, members: list[Member], closure: Callable[[], Any] | None = None) -> Changes:
        """Updates the members in place. See Note [Steps in parts]."""
        instance = self._instance(members)
        step: Any = self.kind.step
        step = step.__wrapped__ if getattr(step, "hooked", False) else step  # Hooks run only once.
        step(instance, closure) if closure else step(instance)
        for member in members:
            member.state = instance.state.pop(member.parameter, {})
        found = [vars(instance), instance.state, *instance.param_groups]
        return {
            (place, key): value
            for place, (before, after) in enumerate(zip(self.places, found, strict=True))
            for key, value in after.items()
            if self._is_followed(place, key, value)
            and (key not in before or not is_same(before[key], value))
        }

    def merge(self, changes: Changes, more: Changes) -> None:
        for (place, key), value in more.items():
            if not is_same(changes.setdefault((place, key), value), value):
                raise needs_all_parameters(self.kind, f"its '{key}' depends on all of them")

    def apply(self, changes: Changes) -> None:
        for (place, key), value in changes.items():
            if place < len(self.places):
                self.places[place][key] = value

    @staticmethod
    def _is_followed(place: int, key: Any, value: Any) -> bool:
        if place > 0:
            return key not in _MEMBERS
        return key not in OURS and isinstance(value, (*PLAIN, Tensor, tuple))

    def _instance(self, members: Iterable[Member]) -> Any:
        instance: Any = object.__new__(self.kind)
        attributes: MutableMapping[str, Any] = vars(instance)
        attributes.update({name: {} for name in self.places[0] if name.endswith("_hooks")})
        for name, value in self.attributes().items():
            if isinstance(value, MethodType) and isinstance(value.__self__, self.kind):
                value = MethodType(value.__func__, instance)
            attributes[name] = _cloned(value) if isinstance(value, Tensor | tuple) else value
        instance.state = defaultdict(dict, _cloned(self.places[1]))
        groups = self.places[2:]
        instance.param_groups = [
            {k: [] if k in _MEMBERS else _cloned(v) for k, v in group.items()} for group in groups
        ]
        for member in members:
            _, group, index = member.slot
            instance.param_groups[group]["params"].append(member.parameter)
            if names := groups[group].get("param_names"):
                instance.param_groups[group]["param_names"].append(names[index])
            if member.state:
                instance.state[member.parameter] = member.state
        return instance
