"""What a call of an offloaded module runs. See Note [Compiling]."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from overspill._core import UsageError
from overspill._library.activations.activations import Activations
from overspill._library.modules.compiling import (
    in_list,
    is_block,
    is_compiled,
    run_compiled,
    skip_own_frame,
)
from overspill._library.modules.lending import Lender
from overspill._library.modules.recomputing import Recomputation
from overspill._library.parameters.guard import Args, Kwargs
from overspill._library.parameters.units import Unit
from overspill._library.parameters.wrappers import require_unsharded
from overspill._library.passes.passes import Passes, Places, in_transform
from overspill._support.frames import current_compiler, hide_from_compiler, with_compiler
from overspill._support.interrupts import with_cleanup


@dataclass
class Parts:
    """What the forwards of one engine share."""

    passes: Passes
    lender: Lender
    #: Without it, autograd keeps what it saves.
    activations: Activations | None
    #: How many units can be lent at once without copies.
    most_lent: int
    attached: bool = True
    #: The compiler that a running call hands down to its blocks.
    compiler: object = None


class UnitForward:
    """Replaces a unit's `forward`, since hooks miss direct calls of it and some exceptions."""

    def __init__(self, parts: Parts, unit: Unit, places: Places, inside: list[UnitForward]) -> None:
        """`inside` has the forwards of the units within this one."""
        self.inner: Callable[..., Any] = unit.module.forward
        functools.update_wrapper(self, self.inner, updated=())
        self.places = places
        self._parts = parts
        self._module = unit.module
        self._inside = inside
        self._is_block = not inside and is_block(unit)
        #: Those of a list's element that is several units, if all can be on lease at once.
        self._all_places: Places | None = None
        if inside and in_list(unit) and unit.part_of is None:  # A split block is too large.
            every = _merged([places, *(forward.places for forward in inside)])
            self._all_places = every if len(every) <= parts.most_lent else None
        self._inner_is_compiled = is_compiled(self.inner)
        # A unit that is an OptimizedModule covers all its layers.
        self._layers = [] if self._inner_is_compiled else unit.members[1:]
        self._recomputation = Recomputation()
        skip_own_frame(unit.module._compiled_call_impl)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._parts.attached:  # It stays in use if something else has wrapped it since.
            return self.inner(*args, **kwargs)
        compiler = current_compiler()
        if compiler is None:
            return self._call(None, args, kwargs)
        return with_compiler(None, self._call, compiler, args, kwargs)

    __code__ = __call__.__code__  # torch.export asks for it before it meets a guard.

    def detach(self) -> None:
        for layer in self._layers:
            for name in _COMPILED_CALLS:
                if type(call := layer.__dict__.get(name)) is _CompiledLayer:
                    layer.__dict__[name] = call.inner

    def _call(self, compiler: object, args: Args, kwargs: Kwargs) -> Any:
        parts = self._parts
        require_unsharded(self._module)
        places, run = self.places, self._run
        if self._all_places and (compiler is not None or self._inner_is_compiled):
            places, run = self._all_places, self._run_as_one
        call = compiler, args, kwargs
        if parts.activations is None:
            return parts.passes.run_module(places, run, call, {})
        return parts.activations.during(lambda: parts.passes.run_module(places, run, call, {}))

    def _run(self, compiler: object, args: Args, kwargs: Kwargs) -> Any:
        parts, module = self._parts, self._module
        if compiler is None and self._is_block:
            compiler = parts.compiler
        compiler = self._recomputation.compiler_for_call(compiler)
        if compiler is None and not self._inner_is_compiled:
            self._adopt_compiled_layers()
            return self.inner(*args, **kwargs)
        if not self._inside:
            return _run_lent(parts, module, compiler, self.inner, args, kwargs)
        outer = parts.compiler

        def hand_down() -> Any:
            parts.compiler = compiler
            return self.inner(*args, **kwargs)

        return with_cleanup(hand_down, lambda: setattr(parts, "compiler", outer))

    def _run_as_one(self, compiler: object, args: Args, kwargs: Kwargs) -> Any:
        inside = [forward for forward in self._inside if forward._module.forward is forward]

        def run() -> Any:
            for forward in inside:
                forward._module.forward = forward.inner
            return _run_lent(self._parts, self._module, compiler, self.inner, args, kwargs)

        def restore() -> None:
            for forward in inside:
                forward._module.forward = forward

        return with_cleanup(run, restore)

    def _adopt_compiled_layers(self) -> None:
        """At each call, since a layer may be compiled at any time."""
        for layer in self._layers:
            attributes = layer.__dict__
            for name in _COMPILED_CALLS:
                if name in attributes and is_compiled(attributes[name]):
                    attributes[name] = _CompiledLayer(self._parts, layer, attributes[name])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)  # The copy's weights are ordinary tensors.

    def __reduce__(self) -> Any:
        raise UsageError("An offloaded model cannot be pickled. To save it, call Engine.export.")


hide_from_compiler(UnitForward.__call__, callees=False)

#: Where `layer.compile()` and `torch.compile(layer)` keep what they make.
_COMPILED_CALLS = ("_compiled_call_impl", "forward")


class _CompiledLayer:
    """Lends the weights of a compiled layer whose unit is not compiled."""

    def __init__(self, parts: Parts, layer: nn.Module, compiled: Callable[..., Any]) -> None:
        self.inner = compiled
        self._parts = parts
        self._layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # The unit has been compiled since, and has lent them.
            return self.inner(*args, **kwargs)
        work = self._parts, self._layer, None, self.inner, args, kwargs
        return with_compiler(None, self._parts.passes.run_module, {}, _run_lent, work, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)


def _merged(many: list[Places]) -> Places:
    merged: Places = {}
    for places in many:
        for unit, weights in places.items():
            for held, spots in weights.items():
                merged.setdefault(unit, {}).setdefault(held, []).extend(spots)
    return merged


def _run_lent(
    parts: Parts,
    module: nn.Module,
    compiler: object,
    forward: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
) -> Any:
    if in_transform():  # It allows neither hooks on saved tensors nor our autograd functions.
        return forward(*args, **kwargs)
    return parts.lender.during(
        module, lambda: run_compiled(compiler, type(module), forward, args, kwargs)
    )
