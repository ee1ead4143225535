"""Follows the trainer's forward and backward passes, and tells the engine about them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import currentframe
from threading import get_ident
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._library.integration import StepChecks
from overspill._library.parameters.buffers import FollowedBuffers
from overspill._library.parameters.guard import Args, Geometry, Guard, Kwargs, Loan, no_memory
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import Leases, current_stream
from overspill._library.parameters.lent import LentWeights
from overspill._library.passes.backward import Backward, graph_task
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.last_uses import LastUses
from overspill._library.passes.turns import Turn, Turns
from overspill._support.interrupts import let_ctrl_c_end_waits, with_cleanup

#: For each parameter, the layers that have it and its names there.
Spots = dict[Held, list[tuple[nn.Module, str]]]
#: The same by unit, for all the parameters within a module.
Places = dict[int, Spots]

_Result = TypeVar("_Result")


def _in_backward() -> bool:
    return graph_task() != -1


def in_transform() -> bool:
    """Whether one of `torch.func`'s transforms is running."""
    return torch._C._are_functorch_transforms_active()


def in_function_forward() -> bool:
    """Whether an autograd function's forward is running, as under reentrant checkpointing."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _stand_in(parameter: Tensor) -> Tensor:
    """A layer may read attributes of its parameter. Only a leaf may count as a `Parameter`."""
    guard = parameter.detach()
    guard.__dict__ = attributes = parameter.__dict__.copy()
    attributes.pop("_is_param", None)
    return guard


class _Take(torch.autograd.Function):
    """Gives one call of a module its own guards, and hands that call's gradients to the engine.

    Hooks on the parameters would not do: after two forwards they fire only in the second pass,
    and autograd would hold the whole model's gradient until then.
    """

    @staticmethod
    def forward(
        ctx: Any, passes: Passes, weights: list[Held], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.passes = passes
        ctx.taken_weights = weights
        ctx.recomputed = _in_backward()
        return tuple(map(_stand_in, parameters))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        weights: list[Held] = ctx.taken_weights
        if not torch.autograd._is_checkpoint_valid():  # The caller has named the inputs it wants.
            return None, None, *gradients
        found = {held: g for held, g in zip(weights, gradients, strict=True) if g is not None}
        ctx.passes.finish_call(weights[0].unit, found, recomputed=ctx.recomputed)
        return (None,) * (2 + len(weights))


class _Scope:
    """A stretch of code that uses the engine."""

    #: Only a thread's outermost scope takes one.
    turn: Turn | None = None


class _Call(_Scope):
    """A call of a module, with what its end must undo. See Note [Ctrl-C]."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.swapped: dict[tuple[nn.Module, str], Any] = {}
        #: The thread whose autocast cache the call has turned off.
        self.uncached: int | None = None
        self.is_pass = False


class Passes:
    """Tracks the running calls and backward pass. Only the holder of the turn may change it.

    See Note [Turns].
    """

    def __init__(
        self,
        core: _core.Engine,
        *,
        leases: Leases,
        lent: LentWeights,
        gradients: Gradients,
        turns: Turns,
        last_uses: LastUses,
        buffers: FollowedBuffers,
        checks: StepChecks,
    ) -> None:
        self._core = core
        self._ranks = core.plan.ranks
        self._device = torch.device(core.plan.device)
        self._leases = leases
        self._lent = lent
        self._gradients = gradients
        self._turns = turns
        self._last_uses = last_uses
        self._buffers = buffers
        self.checks = checks
        self._calls: list[_Call] = []
        self._backward: Backward | None = None

    @property
    def active(self) -> bool:
        """Whether this thread is inside a pass."""
        return _in_backward() or (bool(self._calls) and self._has_turn())

    @property
    def reporting(self) -> bool:
        """Whether a progress callback is running. The C++ engine is locked meanwhile."""
        turn = self._turns.current()
        return turn is not None and turn.reporting

    def expects(self, unit: int) -> bool:
        """Whether the running pass already covers a use of the unit, so `lend` can be skipped."""
        if (task := graph_task()) != -1:
            backward = self._backward
            return backward is not None and task in backward.tasks
        return self._has_turn() and self._call_of(unit) is not None

    def lend(self, guards: list[tuple[Guard, Held]], loan: Loan) -> None:
        if _in_backward():
            self._join_backward()
        else:
            if not (self._calls and self._has_turn()):
                scope = _Scope()
                loan.afterwards.append(lambda: self._close(scope))
                self._open(scope, "a use of a weight", loan.frame)
                if not self._calls:
                    loan.afterwards.append(self._end_lone_operation)
            for _, held in guards:
                if self._call_of(held.unit) is None:
                    self._last_uses.unpredictable.add(held.unit)
        self._leases.lend(guards, loan)

    def holds(self, guard: Guard) -> bool:
        """Whether it is one of this engine's weights, or a view of one."""
        return isinstance(guard.backing, Held) and guard.backing.core is self._core

    def real_view(self, held: Held, geometry: Geometry) -> Tensor:
        """See Note [Lent weights]."""
        if not self.active:
            raise no_memory(held)
        if _in_backward():
            self._join_backward()
        elif self._call_of(held.unit) is None:
            self._last_uses.unpredictable.add(held.unit)
        owner = self._call_of(held.unit) or self._backward or self._calls[-1]
        return self._lent.view(held, geometry, owner, in_backward=owner is self._backward)

    def swap(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        """Replaces a parameter until the running call ends."""
        self._calls[-1].swapped.setdefault((module, name), module._parameters[name])
        module._parameters[name] = tensor  # type: ignore[assignment]

    def run_module(
        self, places: Places, forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        call = _Call(places)
        try:  # As with_cleanup, without its closures.
            self._begin_call(call, currentframe())
            if call.is_pass:
                self.checks.note_inputs((args, kwargs))
            result = forward(*args, **kwargs)
            self._complete_call(call)
        except BaseException:
            self._end_call(call)
            raise
        return result

    @contextmanager
    def call(self, places: Places) -> Iterator[None]:
        """Makes the block count as a call of a module."""
        call = _Call(places)
        try:
            self._begin_call(call, None)
            yield
            self._complete_call(call)
        except BaseException:
            self._end_call(call)
            raise

    def exclusively(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        """Runs the work in a turn. `purpose` names it in errors."""
        scope = _Scope()

        def in_turn() -> _Result:
            if _in_backward():
                self._join_backward()
            else:
                self._turns.drop_abandoned()
                self._open(scope, purpose, currentframe())
            return work()

        return with_cleanup(in_turn, lambda: self._close(scope))

    def with_all_ranks(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        """As `exclusively`, for work that every rank must do in the same order."""
        if self._ranks > 1 and not _in_backward() and not self._has_turn():
            self._turns.require_no_other_trainer(purpose)
        return self.exclusively(purpose, work)

    def query(self, work: Callable[[], _Result]) -> _Result:
        """Runs work that needs no turn. It still waits while a progress callback runs."""
        return self.exclusively("a query", work) if self.reporting else work()

    def reporting_to(self, progress: Callable[[int, int], None]) -> Callable[[int, int], None]:
        turn = self._turns.current()
        assert turn is not None

        def report(done: int, total: int) -> None:
            turn.reporting = True
            progress(done, total)

        return report

    def run_backward(self, loss: Tensor) -> None:
        """Runs backward in the turn that this thread has. On a GPU, autograd's thread runs it."""
        turn = self._turns.current()
        assert turn is not None
        with loss.register_hook(lambda _: setattr(turn, "task", graph_task())):
            loss.backward()
        self.exclusively("the end of a step", lambda: None)

    def release_memory(self) -> None:
        """Gives up all leases, before the engine closes."""
        self._lent.clear()
        self._leases.release()

    def finish_call(self, unit: int, gradients: dict[Held, Tensor], *, recomputed: bool) -> None:
        self._join_backward()
        last = self._last_uses.finish_call(unit, recomputed=recomputed)
        self._lent.take_back(self._backward, unit)
        if gradients:
            # A gradient may be a view of a weight.
            real = {held: g.clone() if isinstance(g, Guard) else g for held, g in gradients.items()}
            self._leases.release()
            self._gradients.submit(unit, real, last=last)

    def take_accumulated(self, held: Held) -> None:
        """It also runs, with nothing to take, for each gradient that `_Take` has handed over."""
        # Take it first, so that a refused pass leaves nothing for the next one to add to.
        gradient = held.take_accumulated()
        if gradient is not None or self._backward is None:
            self._join_backward()
        if gradient is not None:
            self._gradients.add_loose(held, gradient)

    def _has_turn(self) -> bool:
        """Whether this thread has the turn. Call it only outside backward."""
        turn = self._turns.current()
        return turn is not None and turn.caller.ident == get_ident() and self._backward is None

    def _call_of(self, unit: int) -> _Call | None:
        for call in reversed(self._calls):
            if unit in call.places:
                return call
        return None

    def _open(self, scope: _Scope, purpose: str, frame: FrameType | None) -> None:
        """Takes a turn, or waits for the one that this thread has. Not for use in backward."""
        turn = self._turns.of_this_thread()
        if turn and (backward := self._backward) and turn is backward.turn:
            self._turns.give_back(turn)  # This thread has left that pass, so it has failed.
            turn = self._turns.of_this_thread()
        if turn is None:
            scope.turn = Turn(purpose, frame)
            self._turns.take(scope.turn)
            let_ctrl_c_end_waits()
            self._tidy(calls=True)
        else:
            _require_no_callback(turn)
            if not self._has_turn():
                self._turns.wait_for(turn)
                self._tidy(calls=False)

    def _close(self, scope: _Scope) -> None:
        if scope.turn is not None:
            self._turns.give_back(scope.turn)

    def _tidy(self, *, calls: bool) -> None:
        """Clears away what a failed pass has left."""
        if calls and self._calls:
            self._undo_calls(0)
        if self._backward is not None:
            self._lent.take_back(self._backward)
            self._leases.release()
            self._gradients.mark_incomplete()
            self._backward = None

    def _begin_call(self, call: _Call, frame: FrameType | None) -> None:
        if _in_backward():
            self._join_backward()
        elif not (self._calls and self._has_turn()):
            self._open(call, "a forward pass", frame)
            if not self._calls:
                call.is_pass = True
                self._gradients.apply_own_resets()
        self._calls.append(call)
        # Autocast would keep its cast of every weight that is a leaf, as all are under no_grad.
        if torch.is_autocast_cache_enabled():
            call.uncached = get_ident()
            torch.set_autocast_cache_enabled(False)
        for unit, weights in call.places.items():
            for held, taken in self._take(unit, weights).items():
                for module, name in weights[held]:
                    call.swapped[module, name] = held.parameter
                    module._parameters[name] = taken  # type: ignore[assignment]

    def _complete_call(self, call: _Call) -> None:
        if call.is_pass:
            self._undo_calls(self._calls.index(call))
            self._leases.release()
            self._core.end_forward(current_stream(self._device))
        self._end_call(call)

    def _end_call(self, call: _Call) -> None:
        if call in self._calls:
            self._undo_calls(self._calls.index(call))
        if call.is_pass and not self._calls and self._has_turn():
            self._leases.release()
        self._close(call)

    def _undo_calls(self, depth: int) -> None:
        while len(self._calls) > depth:
            call = self._calls[-1]
            for (module, name), original in call.swapped.items():
                module._parameters[name] = original
                # Removing a parametrization puts what is not a Parameter among the buffers.
                module._buffers.pop(name, None)
            if call.uncached is not None and call.uncached == get_ident():
                torch.set_autocast_cache_enabled(True)
            if self._backward is None:
                self._lent.take_back(call)
            else:
                self._lent.hand_over(call, self._backward)
            self._calls.pop()

    def _take(self, unit: int, places: Spots) -> dict[Held, Tensor]:
        weights = []
        usual = not in_transform()
        for held, spots in places.items():
            parameter = held.parameter
            if not parameter.requires_grad or _is_replaced(parameter, spots):
                continue
            # A user's hook needs autograd's own route. So does a transform, which refuses `_Take`.
            only_ours = len(parameter._post_accumulate_grad_hooks or ()) == 1
            if held.trainable and only_ours and not parameter._backward_hooks and usual:
                weights.append(held)
            else:
                self._last_uses.unpredictable.add(unit)
        if not weights or not torch.is_grad_enabled():
            self._last_uses.hidden[unit] += bool(weights) and in_function_forward()
            return {}
        taken = _Take.apply(self, weights, *(held.parameter for held in weights))
        return dict(zip(weights, taken, strict=True))

    def _end_lone_operation(self) -> None:
        if self._has_turn():
            self._leases.release()
            self._core.fence(current_stream(self._device))

    def _join_backward(self) -> None:
        task, running = graph_task(), self._backward
        if running is not None and task in running.tasks:
            running.threads.add(get_ident())
            return
        self._turns.drop_abandoned()
        new = Backward(self._turns)
        if running is not None and running.can_adopt(new):
            running.follow(task, self._finish_backward)
            return
        try:
            holder = self._turns.current()
            ended = running is not None and holder is running.turn
            if nested := holder is not None and not ended and new.is_started_by(holder, task):
                assert holder is not None
                _require_no_callback(holder)
                self._turns.take_from_holder(new.turn)
            else:
                self._turns.take(new.turn)
            self._tidy(calls=not nested)
            self._backward = new
            self._gradients.apply_resets()
            new.follow(task, self._finish_backward)
        except BaseException:
            self._turns.give_back(new.turn)
            raise

    def _finish_backward(self) -> None:
        self._gradients.submit_loose()
        self._lent.take_back(self._backward)
        self._leases.release()
        self._core.end_backward(current_stream(self._device))
        self._buffers.follow_rank_0()
        self._backward = None


def _is_replaced(parameter: Tensor, spots: list[tuple[nn.Module, str]]) -> bool:
    return any(module._parameters.get(name) is not parameter for module, name in spots)


def _require_no_callback(turn: Turn) -> None:
    if turn.reporting:
        raise _core.UsageError(
            "The engine and the model cannot be used from a progress callback. Use them once "
            f"{turn.purpose} has returned."
        )
