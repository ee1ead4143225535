"""Attaches the engine to a model's modules."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from threading import get_ident
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from overspill._hooks import _AfterStateDict
from overspill._library.modules.compiling import units_inside
from overspill._library.modules.forwards import Shared, UnitForward
from overspill._library.parameters.refusals import refuse_wrappers
from overspill._library.parameters.units import Unit
from overspill._library.passes.parts import Parts
from overspill._library.passes.routing import TakeAccumulated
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


class Hooks:
    """All that the engine adds to a model. Make it once the parameters are guards."""

    def __init__(
        self,
        parts: Parts,
        model: nn.Module,
        units: list[Unit],
        share_entries: Callable[[dict[str, Any], str], None],
        slice_tokens: int | None,
    ) -> None:
        self._forward = parts.forward
        self._shared = Shared(parts, units, slice_tokens)
        self._sharing = _AfterStateDict()
        self._sharing.action = share_entries
        self._forwards: dict[nn.Module, UnitForward] = {}
        self._had_own = {unit.module for unit in units if "forward" in unit.module.__dict__}
        self._handles: list[RemovableHandle] = []
        refuse_wrappers()
        inside = units_inside(units)
        for unit in sorted(units, key=lambda unit: len(inside[unit.module])):
            within = [self._forwards[module] for module in inside[unit.module]]
            forward = UnitForward(self._shared, unit, within)
            unit.module.forward = self._forwards[unit.module] = forward
            if parts.ranks > 1:
                self._handles.append(unit.module.register_state_dict_post_hook(self._sharing))
        self._compilers = [m for m in model.modules() if hasattr(type(m), "get_compiled_call")]
        for module in self._compilers:
            vars(module)["get_compiled_call"] = _Uncompiled(module)
        for held in parts.weights:
            if held.trainable:
                hook = TakeAccumulated(parts.router, held)
                self._handles.append(held.parameter.register_post_accumulate_grad_hook(hook))

    def calling(self, module: nn.Module) -> AbstractContextManager[None]:
        """In this context, all calls of a unit's module count as one, with one gradient."""
        forward = self._forwards.get(module)
        return self._forward.call(forward.places if forward else {})

    def without_gathering(self, work: Callable[[], _Result]) -> _Result:
        """Runs work whose calls of `state_dict` need the weights' guards, and not their values."""

        def exempt() -> _Result:
            self._sharing.exempt = get_ident()
            return work()

        return with_cleanup(exempt, lambda: setattr(self._sharing, "exempt", None))

    def remove(self) -> None:
        self._shared.attached = False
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
        self._shared.slicer.remove()
