"""Attaches the engine to a model's modules."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle

from overspill._core import UsageError
from overspill._held import Held
from overspill._interrupts import with_cleanup
from overspill._passes import Passes, Places
from overspill._units import Unit

_Result = TypeVar("_Result")


class _Forward:
    """Replaces `forward`, since hooks miss direct calls of it and some exceptions."""

    def __init__(self, forward: Callable[..., Any], passes: Passes, places: Places) -> None:
        functools.update_wrapper(self, forward, updated=())
        self.inner = forward
        self.passes: Passes | None = passes
        self.places = places

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.passes is None:
            return self.inner(*args, **kwargs)
        return self.passes.run_module(self.places, self.inner, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)  # The copy's weights are ordinary tensors.

    def __reduce__(self) -> Any:
        raise UsageError("An offloaded model cannot be pickled. To save it, call Engine.export.")


class _RefuseStateDict:
    """On several ranks, one that saved alone would wait for the others' shards."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        #: The thread that is saving, loading or exporting.
        self.exempt: int | None = None

    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if self.enabled and not keep_vars and self.exempt != get_ident():
            raise UsageError(
                "The weights are shared out over the ranks, so state_dict() cannot give them. To "
                "save them, call Engine.export on every rank."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> _RefuseStateDict:
        return _RefuseStateDict(enabled=False)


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
    def __init__(self, model: nn.Module, units: list[Unit], passes: Passes) -> None:
        self._refusal = _RefuseStateDict(enabled=True)
        self.forwards: dict[nn.Module, _Forward] = {}
        self._had_own = {unit.module for unit in units if "forward" in unit.module.__dict__}
        self._handles: list[RemovableHandle] = []
        self._places = [
            (module._parameters, name, home)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if (home := Held.of(parameter))
        ]
        for unit in units:
            forward = _Forward(unit.module.forward, passes, _places_in(unit))
            unit.module.forward = self.forwards[unit.module] = forward
            if passes.plan.ranks > 1:
                self._handles.append(unit.module.register_state_dict_pre_hook(self._refusal))
        self._compilers = [m for m in model.modules() if hasattr(type(m), "get_compiled_call")]
        for module in self._compilers:
            vars(module)["get_compiled_call"] = _Uncompiled(module)
        for home in passes.homes:
            if home.trainable:
                hook = passes.take_accumulated
                self._handles.append(home.parameter.register_post_accumulate_grad_hook(hook))

    def allowing_state_dict(self, work: Callable[[], _Result]) -> _Result:
        def exempt() -> _Result:
            self._refusal.exempt = get_ident()
            return work()

        return with_cleanup(exempt, lambda: setattr(self._refusal, "exempt", None))

    def require_unchanged(self) -> None:
        for parameters, name, home in self._places:
            if parameters.get(name) is not home.parameter:
                raise UsageError(
                    f"'{home.name}' was replaced after offload, so the engine would train a "
                    "weight that the model no longer uses. Change it in place, with copy_."
                )
            if home.parameter.requires_grad and not home.trainable:
                raise UsageError(
                    f"'{home.name}' was frozen at offload, so it has no optimizer state. Offload "
                    "it trainable, and freeze it afterwards for as long as you need."
                )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for module in self._compilers:
            vars(module).pop("get_compiled_call", None)
        for module, forward in self.forwards.items():
            forward.passes = None  # For those that something else has wrapped since.
            if module.__dict__.get("forward") is forward:
                del module.forward
                if module in self._had_own:
                    module.forward = forward.inner


def _places_in(unit: Unit) -> Places:
    places: Places = {}
    for member in dict.fromkeys(unit.members):
        for name, parameter in member._parameters.items():
            if home := Held.of(parameter):
                spots = places.setdefault(home.unit, {}).setdefault(home, [])
                spots.append((member._parameters, name))
    return places
