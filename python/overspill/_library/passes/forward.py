"""Begins and ends the calls of modules. The outermost call is a forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import currentframe
from types import FrameType
from typing import Any

from overspill import _core
from overspill._library.parameters.guard import Args
from overspill._library.parameters.leases import Leases, current_stream
from overspill._library.passes.backward import in_backward
from overspill._library.passes.calls import Call, Places
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.passes import Passes
from overspill._library.passes.routing import GradientRouter


class Forward:
    def __init__(
        self,
        core: _core.Engine,
        passes: Passes,
        leases: Leases,
        gradients: Gradients,
        router: GradientRouter,
    ) -> None:
        self._core = core
        self._passes = passes
        self._leases = leases
        self._gradients = gradients
        self._router = router
        #: Each gets a tuple that contains the arguments of a forward pass, before the pass runs.
        self.input_observers: list[Callable[[Any], None]] = []

    def run_module(self, places: Places, forward: Callable[..., Any], args: Args) -> Any:
        call = Call(places)
        try:  # This is `with_cleanup`, without the cost of its closures.
            self._begin(call, currentframe())
            if call.is_pass:
                for observe in self.input_observers:
                    observe(args)
            result = forward(*args)
            self._complete(call)
        except BaseException:
            self._end(call)
            raise
        return result

    @contextmanager
    def call(self, places: Places) -> Iterator[None]:
        """Makes the `with` block count as a call of a module."""
        call = Call(places)
        try:
            self._begin(call, None)
            yield
            self._complete(call)
        except BaseException:
            self._end(call)
            raise

    def _begin(self, call: Call, frame: FrameType | None) -> None:
        passes = self._passes
        if in_backward():
            passes.join_backward()
        elif not (passes.calls and passes.has_lock()):
            passes.open(call, "a forward pass", frame)
            if not passes.calls:
                call.is_pass = True
                self._gradients.apply_own_resets()
        passes.calls.push(call)
        for unit, weights in call.places.items():
            for held, taken in self._router.take(unit, weights).items():
                for module, name in weights[held]:
                    call.swapped[module, name] = held.parameter
                    module._parameters[name] = taken  # type: ignore[assignment]

    def _complete(self, call: Call) -> None:
        if call.is_pass:
            passes = self._passes
            passes.calls.unwind(passes.calls.index(call), passes.backward)
            self._leases.release()
            self._core.end_forward(current_stream(self._leases.device))
        self._end(call)

    def _end(self, call: Call) -> None:
        passes = self._passes
        if call in passes.calls:
            passes.calls.unwind(passes.calls.index(call), passes.backward)
        if call.is_pass and not passes.calls and passes.has_lock():
            self._leases.release()
        passes.close(call)
