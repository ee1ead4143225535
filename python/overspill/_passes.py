"""Follows the trainer's forward and backward passes, and tells the engine about them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import currentframe
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from overspill import _core
from overspill._backward import Backward, graph_task
from overspill._copies import KernelCopies
from overspill._finality import Finality
from overspill._gradients import Gradients
from overspill._guard import Args, Geometry, Guard, Kwargs, Loan, no_memory
from overspill._held import Held
from overspill._interrupts import with_cleanup
from overspill._leases import Leases, current_stream
from overspill._turns import Turn, Turns

if TYPE_CHECKING:
    from overspill._engine import Engine

#: Each unit's parameters within a module, with the places where the module keeps them.
Places = dict[int, dict[Held, list[tuple[dict[str, Any], str]]]]

_Result = TypeVar("_Result")


def _in_backward() -> bool:
    return graph_task() != -1


def _in_function_forward() -> bool:
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class _Take(torch.autograd.Function):
    """Gives one call of a module its own guards, and the engine that call's gradients.

    Hooks on the parameters would not do: after two forwards they fire only in the second pass,
    and autograd would hold the whole model's gradient until then.
    """

    @staticmethod
    def forward(ctx: Any, homes: list[Held], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.taken_homes = homes
        ctx.recomputed = _in_backward()
        return tuple(parameter.detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        homes: list[Held] = ctx.taken_homes
        if not torch.autograd._is_checkpoint_valid():  # The caller has named the inputs it wants.
            return None, *gradients
        found = {home: g for home, g in zip(homes, gradients, strict=True) if g is not None}
        homes[0].passes.finish_call(homes[0].unit, found, recomputed=ctx.recomputed)
        return (None,) * (1 + len(homes))


class _Scope:
    """A stretch of code that uses the engine."""

    #: Only a thread's outermost scope takes one.
    turn: Turn | None = None


class _Call(_Scope):
    """A call of a module, with what its end must undo. See Note [Ctrl-C]."""

    def __init__(self, places: Places) -> None:
        self.places = places
        self.swapped: list[tuple[dict[str, Any], str, Tensor]] = []
        #: The thread whose autocast cache the call has turned off.
        self.uncached: int | None = None
        self.is_pass = False


class Passes:
    """Only the thread that has the turn may change any of this. See Note [Turns]."""

    engine: Engine

    def __init__(self, core: _core.Engine, unit_sizes: list[int], timeout: float) -> None:
        self.core = core
        self.plan = core.plan
        self.device = torch.device(self.plan.device)
        self.homes: list[Held] = []
        self.leases = leases = Leases(core, self.device)
        self.turns = Turns(timeout, lambda: leases.operations)
        self.copies = KernelCopies()
        self.gradients = Gradients(core, self.device, unit_sizes)
        self.finality = Finality()
        self._calls: list[_Call] = []
        self._backward: Backward | None = None

    @property
    def stream(self) -> int:
        return current_stream(self.device)

    @property
    def active(self) -> bool:
        """Whether this thread is inside a pass."""
        return _in_backward() or (bool(self._calls) and self._has_turn())

    def expects(self, unit: int) -> bool:
        """Whether `lend` would have nothing to note about a use of the unit."""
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
            for _, home in guards:
                if self._call_of(home.unit) is None:
                    self.finality.doubtful.add(home.unit)
        self.leases.lend(guards, loan)

    def copy_for_kernel(self, home: Held, geometry: Geometry) -> Tensor:
        if not self.active:
            raise no_memory(home)
        if _in_backward():
            self._join_backward()
        owner = self._call_of(home.unit) or self._backward or self._calls[-1]
        return self.copies.get(home, geometry, owner)

    def run_module(
        self, places: Places, forward: Callable[..., Any], args: Args, kwargs: Kwargs
    ) -> Any:
        call = _Call(places)
        try:  # As with_cleanup, without its closures.
            self._begin_call(call, currentframe())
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
        scope = _Scope()

        def in_turn() -> _Result:
            if _in_backward():
                self._join_backward()
            else:
                self.turns.drop_abandoned()
                self._open(scope, purpose, currentframe())
            return work()

        return with_cleanup(in_turn, lambda: self._close(scope))

    def with_all_ranks(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        if self.plan.ranks > 1 and not _in_backward() and not self._has_turn():
            self.turns.require_no_other_trainer(purpose)
        return self.exclusively(purpose, work)

    def look(self, work: Callable[[], _Result]) -> _Result:
        """A query needs no turn, unless a progress callback has the engine locked."""
        turn = self.turns.current()
        return self.exclusively("a query", work) if turn and turn.reporting else work()

    def reporting_to(self, progress: Callable[[int, int], None]) -> Callable[[int, int], None]:
        turn = self.turns.current()
        assert turn is not None

        def report(done: int, total: int) -> None:
            turn.reporting = True
            progress(done, total)

        return report

    def run_backward(self, loss: Tensor) -> None:
        """Within this thread's turn. On a GPU, another thread runs the pass."""
        turn = self.turns.current()
        assert turn is not None
        with loss.register_hook(lambda _: setattr(turn, "task", graph_task())):
            loss.backward()
        self.exclusively("the end of a step", lambda: None)

    def finish_call(self, unit: int, gradients: dict[Held, Tensor], *, recomputed: bool) -> None:
        self._join_backward()
        last = self.finality.finish_call(unit, recomputed=recomputed)
        self.copies.free(self._backward, unit)
        if gradients:
            # A gradient may be a view of a weight.
            real = {home: g.clone() if isinstance(g, Guard) else g for home, g in gradients.items()}
            self.leases.release()
            self.gradients.submit(unit, real, last=last)

    def take_accumulated(self, parameter: Tensor) -> None:
        home = Held.of(parameter)
        assert home is not None
        # First, so that a pass that is refused leaves nothing for the next one to add to.
        gradient = home.take_accumulated()
        self._join_backward()
        if gradient is not None:
            self.gradients.add_loose(home, gradient)

    def _has_turn(self) -> bool:
        """Outside backward."""
        turn = self.turns.current()
        return turn is not None and turn.caller.ident == get_ident() and self._backward is None

    def _call_of(self, unit: int) -> _Call | None:
        for call in reversed(self._calls):
            if unit in call.places:
                return call
        return None

    def _open(self, scope: _Scope, purpose: str, frame: FrameType | None) -> None:
        """Outside backward."""
        turn = self.turns.of_this_thread()
        if turn and (backward := self._backward) and turn is backward.turn:
            self.turns.give_back(turn)  # This thread has left that pass, so it has failed.
            turn = self.turns.of_this_thread()
        if turn is None:
            scope.turn = Turn(purpose, frame)
            self.turns.take(scope.turn)
            self._tidy(calls=True)
        else:
            _require_no_callback(turn)
            if not self._has_turn():
                self.turns.wait_for(turn)
                self._tidy(calls=False)

    def _close(self, scope: _Scope) -> None:
        if scope.turn is not None:
            self.turns.give_back(scope.turn)

    def _tidy(self, *, calls: bool) -> None:
        """Clears away what a failed pass has left."""
        if calls and self._calls:
            self._undo_calls(0)
        if self._backward is not None:
            self.leases.release()
            self.copies.free(self._backward)
            self.gradients.tear(self.homes)
            self._backward = None

    def _begin_call(self, call: _Call, frame: FrameType | None) -> None:
        if _in_backward():
            self._join_backward()
        elif not (self._calls and self._has_turn()):
            self._open(call, "a forward pass", frame)
            if not self._calls:
                call.is_pass = True
                self.gradients.apply_own_resets()
        self._calls.append(call)
        # Autocast would keep its cast of every weight that is a leaf, as all are under no_grad.
        if torch.is_autocast_cache_enabled():
            call.uncached = get_ident()
            torch.set_autocast_cache_enabled(False)
        for unit, homes in call.places.items():
            for home, taken in self._take(unit, homes).items():
                for parameters, name in homes[home]:
                    call.swapped.append((parameters, name, parameters[name]))
                    parameters[name] = taken

    def _complete_call(self, call: _Call) -> None:
        if call.is_pass:
            self.leases.release()
            self.core.end_forward(self.stream)
        self._end_call(call)

    def _end_call(self, call: _Call) -> None:
        if call in self._calls:
            if call.is_pass and self._has_turn():
                self.leases.release()
            self._undo_calls(self._calls.index(call))
        self._close(call)

    def _undo_calls(self, depth: int) -> None:
        while len(self._calls) > depth:
            call = self._calls[-1]
            for parameters, name, original in call.swapped:
                parameters[name] = original
            if call.uncached is not None and call.uncached == get_ident():
                torch.set_autocast_cache_enabled(True)
            self.copies.free(call)
            self._calls.pop()

    def _take(
        self, unit: int, places: dict[Held, list[tuple[dict[str, Any], str]]]
    ) -> dict[Held, Tensor]:
        homes = []
        for home, spots in places.items():
            parameter = home.parameter
            # Something else may stand in for it, and users' hooks need autograd's own route.
            if not parameter.requires_grad or any(p.get(n) is not parameter for p, n in spots):
                continue
            only_ours = len(parameter._post_accumulate_grad_hooks or ()) == 1
            if home.trainable and only_ours and not parameter._backward_hooks:
                homes.append(home)
            else:
                self.finality.doubtful.add(unit)
        if not homes or not torch.is_grad_enabled():
            self.finality.hidden[unit] += bool(homes) and _in_function_forward()
            return {}
        return dict(zip(homes, _Take.apply(homes, *(h.parameter for h in homes)), strict=True))

    def _end_lone_operation(self) -> None:
        if self._has_turn():
            self.leases.release()
            self.core.fence(self.stream)

    def _join_backward(self) -> None:
        task, running = graph_task(), self._backward
        if running is not None and task in running.tasks:
            running.threads.add(get_ident())
            return
        self.turns.drop_abandoned()
        new = Backward(self.turns)
        if running is not None and running.can_adopt(new):
            running.follow(task, self._finish_backward)
            return
        try:
            holder = self.turns.current()
            ended = running is not None and holder is running.turn
            if nested := holder is not None and not ended and new.is_started_by(holder, task):
                assert holder is not None
                _require_no_callback(holder)
                self.turns.take_from_holder(new.turn)
            else:
                self.turns.take(new.turn)
            self._tidy(calls=not nested)
            self._backward = new
            self.gradients.apply_resets()
            new.follow(task, self._finish_backward)
        except BaseException:
            self.turns.give_back(new.turn)
            raise

    def _finish_backward(self) -> None:
        self.gradients.submit_loose()
        self.leases.release()
        self.copies.free(self._backward)
        self.core.end_backward(self.stream)
        self._backward = None


def _require_no_callback(turn: Turn) -> None:
    if turn.reporting:
        raise _core.UsageError(
            "The engine and the model cannot be used from a progress callback. Use them once "
            f"{turn.purpose} has returned."
        )
