"""What a call of an offloaded module runs. See Note [Compiling]."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from overspill._core import UsageError
from overspill._library.activations.activations import Activations
from overspill._library.modules.compiling import (
    in_list,
    is_block,
    is_compiled,
    skip_own_frame,
)
from overspill._library.modules.lending import Lender
from overspill._library.modules.recomputing import Recomputation
from overspill._library.modules.slicing import Slicer
from overspill._library.parameters.guard import Args, Kwargs
from overspill._library.parameters.held import Held
from overspill._library.parameters.refusals import require_unsharded
from overspill._library.parameters.units import Unit
from overspill._library.passes.calls import Places
from overspill._library.passes.parts import Parts
from overspill._support.frames import current_compiler, hide_from_compiler, with_compiler
from overspill._support.interrupts import with_cleanup


class _OfThread(threading.local):
    compiler: object = None


class Shared:
    """What the forwards of one engine share."""

    def __init__(self, parts: Parts, units: list[Unit], slice_tokens: int | None) -> None:
        self.run_module = parts.forward.run_module
        self.lender = Lender(parts)
        self.slicer = Slicer(parts, self.lender, units, slice_tokens)
        moves = any(parts.core.plan.kept_activation_bytes[tier] for tier in ("host", "nvme"))
        #: None if the plan keeps all activations on the device.
        self.activations = Activations(parts.core, parts.passes) if moves else None
        #: How many units can be lent at once without copies.
        self.most_lent = parts.leases.most_pins
        self.attached = True
        self.turns = parts.turns
        #: `compiler` is the one that a running call hands down to its blocks.
        self.of_thread = _OfThread()


class UnitForward:
    """Replaces a unit's `forward`, since hooks miss direct calls of it and some exceptions."""

    def __init__(self, shared: Shared, unit: Unit, inside: list[UnitForward]) -> None:
        """`inside` has the forwards of the units within this one."""
        self.inner: Callable[..., Any] = unit.module.forward
        functools.update_wrapper(self, self.inner, updated=())
        self.places = _places_in(unit.members)
        self._members = unit.members
        self._shared = shared
        self._module = unit.module
        self._inside = inside
        self._is_block = not inside and is_block(unit)
        #: Set if this block's units can all be leased at once, so that it compiles as one graph.
        self._all_places: Places | None = None
        if inside and in_list(unit) and unit.part_of is None:  # A split block is too large.
            every = _places_in([m for forward in (self, *inside) for m in forward._members])
            self._all_places = every if len(every) <= shared.most_lent else None
        self._inner_is_compiled = is_compiled(self.inner)
        # The layers that the user might compile singly. A compiled unit covers them all.
        self._layers = [] if self._inner_is_compiled else unit.members[1:]
        self._slices = any(member in shared.slicer.forwards for member in unit.members)
        self._recomputation = Recomputation()
        skip_own_frame(unit.module._compiled_call_impl)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._shared.attached:  # The engine has closed, but another wrapper calls this.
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
        shared = self._shared
        require_unsharded(self._module)
        places, run = self.places, self._run
        compiles = compiler is not None or self._inner_is_compiled
        # A group sums the gradients of one unit at a time, so it takes a block's units singly.
        singly = shared.turns.running or shared.slicer.is_long(args, kwargs)
        if self._all_places and compiles and not singly:
            places, run = self._all_places, self._run_as_one
        call, is_leaf = (compiler, args, kwargs), not self._inside
        if shared.activations is None:
            return shared.run_module(places, run, call, is_leaf=is_leaf)
        return shared.activations.during(
            lambda: shared.run_module(places, run, call, is_leaf=is_leaf)
        )

    def _run(self, compiler: object, args: Args, kwargs: Kwargs) -> Any:
        shared, module = self._shared, self._module
        if compiler is None and self._is_block:
            compiler = shared.of_thread.compiler
        compiler = self._recomputation.compiler_for_call(compiler)
        if compiler is None and not self._inner_is_compiled:
            self._adopt_compiled_layers()
            return self.inner(*args, **kwargs)
        if not self._inside:
            if not self._inner_is_compiled and self._slices and shared.slicer.is_long(args, kwargs):
                return shared.slicer.compiling_slices(compiler, lambda: self.inner(*args, **kwargs))
            return shared.lender.run_compiled(module, compiler, self.inner, args, kwargs)
        outer = shared.of_thread.compiler

        def hand_down() -> Any:
            shared.of_thread.compiler = compiler
            return self.inner(*args, **kwargs)

        return with_cleanup(hand_down, lambda: setattr(shared.of_thread, "compiler", outer))

    def _run_as_one(self, compiler: object, args: Args, kwargs: Kwargs) -> Any:
        inside = [forward for forward in self._inside if forward._module.forward is forward]

        def run() -> Any:
            for forward in inside:
                forward._module.forward = forward.inner
            return self._shared.lender.run_compiled(
                self._module, compiler, self.inner, args, kwargs
            )

        def restore() -> None:
            for forward in inside:
                forward._module.forward = forward

        return with_cleanup(run, restore)

    def _adopt_compiled_layers(self) -> None:
        """Runs at each call, since the user may compile a layer at any time."""
        for layer in self._layers:
            attributes = layer.__dict__
            for name in _COMPILED_CALLS:
                if name in attributes and is_compiled(attributes[name]):
                    attributes[name] = _CompiledLayer(self._shared, layer, attributes[name])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)  # The copy's weights are ordinary tensors.

    def __reduce__(self) -> Any:
        raise UsageError("An offloaded model cannot be pickled. To save it, call Engine.export.")


hide_from_compiler(UnitForward.__call__, callees=False)

#: Where `layer.compile()` and `torch.compile(layer)` keep what they make.
_COMPILED_CALLS = ("_compiled_call_impl", "forward")


class _CompiledLayer:
    """Lends the weights of a compiled layer whose unit is not compiled."""

    def __init__(self, shared: Shared, layer: nn.Module, compiled: Callable[..., Any]) -> None:
        self.inner = compiled
        self._shared = shared
        self._layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # The unit has been compiled since, and has lent them.
            return self.inner(*args, **kwargs)
        shared, work = self._shared, (self._layer, None, self.inner, args, kwargs)
        return with_compiler(None, shared.run_module, {}, shared.lender.run_compiled, work)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)


def _places_in(members: list[nn.Module]) -> Places:
    places: Places = {}
    for member in dict.fromkeys(members):
        for name, parameter in member._parameters.items():
            if held := Held.of(parameter):
                places.setdefault(held.unit, {}).setdefault(held, []).append((member, name))
    return places
