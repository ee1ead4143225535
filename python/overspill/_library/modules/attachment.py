"""Attaches the engine to a model's modules."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from overspill._hooks import _RefuseStateDict
from overspill._library.modules.compiling import units_inside
from overspill._library.modules.forwards import Parts, UnitForward
from overspill._library.parameters.held import Held
from overspill._library.parameters.units import Unit
from overspill._library.parameters.wrappers import refuse_wrappers
from overspill._library.passes.passes import Passes, Places
from overspill._support.interrupts import with_cleanup

_Result = TypeVar("_Result")


class _Uncompiled:
    """Replaces transformers' `get_compiled_call`.

    With a static cache, `generate` compiles the model with CUDA graphs, and their replays would
    read slots that hold other weights by then.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self.model.__call__

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin: Any = copy.deepcopy(self.model, memo)
        return type(twin).get_compiled_call.__get__(twin)


class TakeAccumulated:
    """A parameter's hook. Its references are weak, since the collector cannot see into hooks."""

    def __init__(self, passes: Passes, held: Held) -> None:
        self._passes, self._held = weakref.proxy(passes), weakref.ref(held)

    def __call__(self, parameter: Tensor) -> None:
        self._passes.take_accumulated(self._held())


class Hooks:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._passes = parts.passes
        self._refusal = _RefuseStateDict(enabled=True)
        self._forwards: dict[nn.Module, UnitForward] = {}

    def attach(self, model: nn.Module, units: list[Unit], weights: list[Held], ranks: int) -> None:
        """Call it once the model's parameters are guards."""
        passes = self._passes
        self._had_own = {unit.module for unit in units if "forward" in unit.module.__dict__}
        self._handles: list[RemovableHandle] = [refuse_wrappers()]
        weakref.finalize(self._parts, self._handles[0].remove)  # That hook is a global one.
        inside = units_inside(units)
        for unit in sorted(units, key=lambda unit: len(inside[unit.module])):
            within = [self._forwards[module] for module in inside[unit.module]]
            forward = UnitForward(self._parts, unit, _places_in(unit), within)
            unit.module.forward = self._forwards[unit.module] = forward
            if ranks > 1:
                self._handles.append(unit.module.register_state_dict_pre_hook(self._refusal))
        self._compilers = [m for m in model.modules() if hasattr(type(m), "get_compiled_call")]
        for module in self._compilers:
            vars(module)["get_compiled_call"] = _Uncompiled(module)
        for held in weights:
            if held.trainable:
                hook = TakeAccumulated(passes, held)
                self._handles.append(held.parameter.register_post_accumulate_grad_hook(hook))

    def calling(self, module: nn.Module) -> AbstractContextManager[None]:
        """Makes all calls of a unit's module in the block count as one, with one gradient."""
        forward = self._forwards.get(module)
        return self._passes.call(forward.places if forward else {})

    def allowing_state_dict(self, work: Callable[[], _Result]) -> _Result:
        def exempt() -> _Result:
            self._refusal.exempt = get_ident()
            return work()

        return with_cleanup(exempt, lambda: setattr(self._refusal, "exempt", None))

    def remove(self) -> None:
        self._parts.attached = False
        for handle in self._handles:
            handle.remove()
        for module in self._compilers:
            vars(module).pop("get_compiled_call", None)
        for module, forward in self._forwards.items():
            forward.detach()
            if module.__dict__.get("forward") is forward:
                del module.forward
                if module in self._had_own:
                    module.forward = forward.inner


def _places_in(unit: Unit) -> Places:
    places: Places = {}
    for member in dict.fromkeys(unit.members):
        for name, parameter in member._parameters.items():
            if held := Held.of(parameter):
                spots = places.setdefault(held.unit, {}).setdefault(held, [])
                spots.append((member, name))
    return places
