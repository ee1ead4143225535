"""An adopted optimizer's `state`. It holds nothing: reads and edits go to the engine."""

from __future__ import annotations

import abc
import copy
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import Tensor

from overspill._library.optimizers.layouts import State, leaves, map_leaves
from overspill._library.parameters.guard import Guard
from overspill._library.parameters.held import Held
from overspill._library.parameters.whole_reads import ReadWhole


class StateSource(abc.ABC):
    #: The entries whose keys are no parameters.
    shared: dict[Any, Any]

    @abc.abstractmethod
    def weights_with_state(self) -> list[Held]: ...

    @abc.abstractmethod
    def outline(self, held: Held) -> State:
        """The state, with meta tensors for those in the engine. It needs no other rank."""

    @abc.abstractmethod
    def read(self, held: Held) -> State: ...

    @abc.abstractmethod
    def write(self, held: Held, state: State) -> None: ...


class _Entry(ReadWhole):
    """One tensor of a parameter's state, by its key and its place among that key's leaves."""

    def __init__(self, source: StateSource, held: Held, place: tuple[Any, int], like: Tensor):
        device = held.device if like.is_meta else like.device
        super().__init__(f"{place[0]} of {held.name}", like.shape, like.dtype, device)
        self._source, self._held, self._place = source, held, place

    def read(self) -> Tensor:
        values = self._within(self._source.outline(self._held))
        values = self._within(self._source.read(self._held)) if values.is_meta else values
        return values.to(self.device, copy=True)

    def write(self, values: Tensor) -> None:
        state = self._source.read(self._held)
        self._within(state).copy_(values)
        self._source.write(self._held, state)

    def check_edit(self, values: Tensor) -> None:
        self._held.require_alike_on_ranks(values, self.name)

    def _within(self, state: State) -> Tensor:
        key, number = self._place
        values: Tensor = leaves(state[key])[number]
        return values


class _OfParameter(MutableMapping[Any, Any]):
    def __init__(self, source: StateSource, held: Held) -> None:
        self._source, self._held = source, held

    def __getitem__(self, key: Any) -> Any:
        seen: list[Any] = []

        def shown(leaf: Any) -> Any:
            seen.append(leaf)
            if not isinstance(leaf, Tensor):
                return leaf
            return Guard(_Entry(self._source, self._held, (key, len(seen) - 1), leaf))

        return map_leaves(shown, self._source.outline(self._held)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        entry = value.backing if isinstance(value, Guard) else None
        is_there = isinstance(entry, _Entry) and (entry._held, entry._place) == (
            self._held,
            (key, 0),
        )
        if not (is_there and value.geometry == entry.whole):  # type: ignore[union-attr]
            self._source.write(self._held, self._source.read(self._held) | {key: value})

    def __delitem__(self, key: Any) -> None:
        state = self._source.read(self._held)
        del state[key]
        self._source.write(self._held, state)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source.outline(self._held))

    def __len__(self) -> int:
        return len(self._source.outline(self._held))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (self._source.read(self._held),)

    def clear(self) -> None:
        self._source.write(self._held, {})


class StateView(MutableMapping[Any, Any]):
    def __init__(self, source: StateSource) -> None:
        self._source = source

    def __getitem__(self, key: Any) -> Any:
        if held := Held.of(key):
            return _OfParameter(self._source, held)
        return self._source.shared.setdefault(key, {})

    def __setitem__(self, key: Any, value: Any) -> None:
        if held := Held.of(key):
            self._source.write(held, copy.deepcopy(dict(value)))
        else:
            self._source.shared[key] = value

    def __delitem__(self, key: Any) -> None:
        if held := Held.of(key):
            self._source.write(held, {})
        else:
            del self._source.shared[key]

    def __contains__(self, key: object) -> bool:
        held = Held.of(key)
        return bool(self._source.outline(held)) if held else key in self._source.shared

    def __iter__(self) -> Iterator[Any]:
        weights = self._source.weights_with_state()
        return iter([*(held.parameter for held in weights), *self._source.shared])

    def __len__(self) -> int:
        return len(self._source.weights_with_state()) + len(self._source.shared)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(self.items()),)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return {}.pop(key, *default)
        held = Held.of(key)
        value = self._source.read(held) if held else self[key]
        del self[key]
        return value

    def clear(self) -> None:
        for key in list(self):
            del self[key]
