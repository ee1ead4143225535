"""Begins and ends the calls of modules. The outermost call is a forward pass."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import currentframe
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._library.parameters.guard import Args
from overspill._library.parameters.leases import Leases, current_stream
from overspill._library.parameters.refusals import require_unswapped
from overspill._library.passes.backward import in_backward
from overspill._library.passes.calls import Call, Places
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.passes import Passes
from overspill._library.passes.routing import GradientRouter
from overspill._library.passes.turns import Turns


def _before_backward(turns: weakref.ref[Turns], units: set[int], depth: int, _: object) -> None:
    """Its reference is weak, since the garbage collector cannot see into hooks."""
    if alive := turns():
        alive.wait_for_backward(units, depth)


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

    def run_module(
        self, places: Places, forward: Callable[..., Any], args: Args, *, is_leaf: bool = True
    ) -> Any:
        """`is_leaf` says that no other unit is nested in the module."""
        call = Call(places)
        try:  # This is `with_cleanup`, without the cost of its closures.
            self._begin(call, currentframe(), is_leaf=is_leaf)
            if call.is_pass:
                for observe in self.input_observers:
                    observe(args)
            if is_leaf and places and self._passes.turns.running:
                result = self._run_in_group(places, forward, args)
            else:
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
            self._begin(call, None, is_leaf=True)
            yield
            self._complete(call)
        except BaseException:
            self._end(call)
            raise

    def _run_in_group(self, places: Places, forward: Callable[..., Any], args: Args) -> Any:
        """Makes backward wait for its turn before this call's first node.

        By its first use of a weight, it could have fetched activations or made a whole gradient.
        """
        turns = self._passes.turns
        units, depth, first = set(places), turns.depth, torch._C._autograd._get_sequence_nr()
        result = forward(*args)
        outputs = [result] if type(result) is Tensor else torch.utils._pytree.tree_leaves(result)
        nodes = [each.grad_fn for each in outputs if isinstance(each, Tensor) and each.grad_fn]
        last = max(nodes, key=lambda node: node._sequence_nr(), default=None)
        # An older node belongs to an input that the call has passed on.
        if last is not None and last._sequence_nr() >= first and turns.expect_backward(depth):
            last.register_prehook(
                functools.partial(_before_backward, weakref.ref(turns), units, depth)
            )
        return result

    def _begin(self, call: Call, frame: FrameType | None, *, is_leaf: bool) -> None:
        passes = self._passes
        if in_backward():
            passes.join_backward()
        elif not (passes.calls and passes.has_lock()):
            passes.open(call, "a forward pass", frame)
            if not passes.calls:
                call.is_pass = True
                self._gradients.apply_own_resets()
                passes.turns.begin_forward(call.places)
        if is_leaf and call.places and passes.turns.running:
            passes.turns.wait_for_call(call.places.keys())
        passes.calls.push(call)
        for unit, weights in call.places.items():
            for held, taken in self._router.take(unit, weights).items():
                require_unswapped(held)
                for module, name in weights[held]:
                    call.swapped[module, name] = held.parameter
                    module._parameters[name] = taken  # type: ignore[assignment]

    def _complete(self, call: Call) -> None:
        if call.is_pass:
            passes = self._passes
            passes.calls.unwind(passes.calls.index(call), passes.backward)
            self._leases.release()
            passes.turns.end_forward(call.places)
            self._core.end_forward(current_stream(self._leases.device))
        self._end(call)

    def _end(self, call: Call) -> None:
        passes = self._passes
        if call in passes.calls:
            passes.calls.unwind(passes.calls.index(call), passes.backward)
        if call.is_pass and not passes.calls and passes.has_lock():
            self._leases.release()
        passes.close(call)
