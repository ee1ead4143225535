"""State of the process that each micro-batch must have to itself: attributes and generators."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable
from itertools import compress, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from overspill import _core

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_ABSENT = object()
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Changes(NamedTuple):
    #: By the number of a dictionary: the new values, or `_ABSENT`.
    entries: dict[int, dict[Any, Any]]
    #: The parameters whose `requires_grad` has changed, by number.
    toggled: list[int]


class ModuleAttributes:
    """Takes a micro-batch's changes out of the modules, and puts them back at its next turn.

    That covers attributes, parameters, submodules, hooks and `requires_grad`. The buffers of the
    state dict stay shared, since running statistics must see every micro-batch. Changes are found
    by comparing, since code may write to a module's dictionaries directly.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parents = {child: each for each in model.modules() for child in each.children()}
        self._dicts: list[dict[Any, Any]] = []
        #: For each dictionary of buffers, the names that are not shared.
        self._own_buffers: dict[int, set[str]] = {}
        self._of_hooks: set[int] = set()
        self._numbers: dict[nn.Module, range] = {}
        for module in model.modules():
            first = len(self._dicts)
            self._own_buffers[first] = module._non_persistent_buffers_set
            self._dicts += [module._buffers, vars(module), module._parameters, module._modules]
            self._of_hooks.update(range(len(self._dicts), len(self._dicts) + len(_HOOKS)))
            self._dicts += [getattr(module, name) for name in _HOOKS]
            self._numbers[module] = range(first, len(self._dicts))
        self._originals = list(map(dict, self._dicts))
        self._parameters = list(model.parameters())
        self._flags = list(map(_REQUIRES_GRAD, self._parameters))
        self._watched: dict[nn.Module | None, list[int]] = {None: list(range(len(self._dicts)))}
        self._put_back = Changes({}, [])

    def take(self, block: nn.Module | None = None) -> Changes:
        """Returns the changes, and undoes them.

        With `block`, only that module's code has run since `put_back`. New changes are then sought
        only in it and in the modules around it, since a split block hands over many times.
        """
        numbers = self._watched.get(block) or self._watch(block)
        changed = _core.differing_dicts(self._dicts, self._originals, numbers)
        entries = self._undo({*changed, *self._put_back.entries})
        toggled = self._put_back.toggled
        if block is None:
            flags = map(_REQUIRES_GRAD, self._parameters)
            toggled = list(compress(count(), map(operator.ne, flags, self._flags)))
        for number in toggled:
            self._parameters[number].requires_grad_(self._flags[number])
        self._put_back = Changes({}, [])
        return Changes(entries, toggled)

    def put_back(self, changes: Changes) -> None:
        self._put_back = changes
        for number, entries in changes.entries.items():
            _assign(self._dicts[number], entries)
        for number in changes.toggled:
            self._parameters[number].requires_grad_(not self._flags[number])

    def keep(self, all_changes: list[Changes]) -> None:
        """Applies what the micro-batches have left, in their order."""
        for changes in all_changes:
            # Each may have added the hook that a model installs at its first call.
            self._undo(self._of_hooks.intersection(changes.entries))
            self.put_back(changes)

    def _watch(self, block: nn.Module | None) -> list[int]:
        assert block is not None
        modules, outer = list(block.modules()), block
        while outer in self._parents and (outer := self._parents[outer]) not in modules:
            modules.append(outer)
        self._watched[block] = [n for module in modules for n in self._numbers.get(module, ())]
        return self._watched[block]

    def _undo(self, numbers: Iterable[int]) -> dict[int, dict[Any, Any]]:
        undone = {}
        for number in numbers:
            now, original = self._dicts[number], self._originals[number]
            entries = dict.fromkeys(original, _ABSENT) | dict(now)
            entries = {k: v for k, v in entries.items() if v is not original.get(k, _ABSENT)}
            if number in self._own_buffers:
                shared = entries.keys() - self._own_buffers[number]
                _assign(original, {name: entries.pop(name) for name in shared})
            _assign(now, {key: original.get(key, _ABSENT) for key in entries})
            if entries:
                undone[number] = entries
        return undone


def _assign(dictionary: dict[Any, Any], entries: dict[Any, Any]) -> None:
    for key, value in entries.items():
        if value is _ABSENT:
            dictionary.pop(key, None)
        else:
            dictionary[key] = value


class RandomStates:
    """Checkpointing rewinds a generator to recompute a block, so micro-batches cannot share one.

    The first micro-batch goes on with the caller's numbers, and the others' seeds are hashes of
    that state. So a resumed run draws the same masks, and a model without dropout draws nothing.
    """

    def __init__(self, device: torch.device, batches: int) -> None:
        self._generators = generators_of(device)
        self._first = [_derived(each, batches) for each in self._generators]
        self._states = [list(states) for states in self._first]

    def take(self, index: int) -> None:
        for generator, states in zip(self._generators, self._states, strict=True):
            states[index] = generator.get_state()

    def put_back(self, index: int) -> None:
        for generator, states in zip(self._generators, self._states, strict=True):
            generator.set_state(states[index])

    def keep(self) -> None:
        """The caller goes on from the first micro-batch that has drawn a number."""
        for generator, first, last in zip(self._generators, self._first, self._states, strict=True):
            drawn = (new for old, new in zip(first, last, strict=True) if not new.equal(old))
            generator.set_state(next(drawn, first[0]))


def generators_of(device: torch.device) -> list[torch.Generator]:
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def _derived(generator: torch.Generator, batches: int) -> list[Tensor]:
    states = [generator.get_state()]
    digest = hashlib.blake2b(bytes(states[0].tolist()), digest_size=8)
    for _ in range(1, batches):
        digest.update(b"+")
        seed = int.from_bytes(digest.digest(), "little")
        states.append(torch.Generator(generator.device).manual_seed(seed).get_state())
    return states
