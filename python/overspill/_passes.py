"""Follows the trainer's forward and backward passes, and tells the engine about them."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from overspill import _core
from overspill._finality import Finality
from overspill._gradients import Gradients
from overspill._guard import Guard, Loan
from overspill._held import Held
from overspill._leases import Leases, current_stream

if TYPE_CHECKING:
    from overspill._engine import Engine

#: Each unit's parameters within a module, with the places where the module keeps them.
Places = dict[int, dict[Held, list[tuple[dict[str, Any], str]]]]

_graph_task: Callable[[], int] = torch._C._current_graph_task_id


def _in_backward() -> bool:
    return _graph_task() != -1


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


class Passes:
    engine: Engine

    def __init__(self, core: _core.Engine, unit_sizes: list[int]) -> None:
        self.core = core
        self.plan = core.plan
        self.device = torch.device(self.plan.device)
        self.homes: list[Held] = []
        self.leases = Leases(core, self.device)
        self.gradients = Gradients(core, self.device, unit_sizes)
        self.finality = Finality()
        self._depth = 0
        self._called: Counter[int] = Counter()
        self._backward: weakref.finalize[Any, Any] | None = None

    @property
    def stream(self) -> int:
        return current_stream(self.device)

    @property
    def active(self) -> bool:
        return self._depth > 0 or _in_backward()

    def expects(self, unit: int) -> bool:
        """Whether `lend` would have nothing to note about a use of the unit."""
        return self._backward is not None if _in_backward() else self._called[unit] > 0

    def lend(self, guards: list[tuple[Guard, Held]], loan: Loan) -> None:
        if _in_backward():
            self._join_backward()
        else:
            for _, home in guards:
                if not self._called[home.unit]:
                    self.finality.doubtful.add(home.unit)
            if self._depth == 0:
                loan.afterwards.append(self._end_lone_operation)
        self.leases.lend(guards, loan)

    @contextmanager
    def call(self, places: Places) -> Iterator[None]:
        """Surrounds a module's forward."""
        if _in_backward():
            self._join_backward()
        elif self._depth == 0:
            self.gradients.apply_resets()
        self._depth += 1
        for unit in places:
            self._called[unit] += 1
        swapped: list[tuple[dict[str, Any], str, Tensor]] = []
        try:
            for unit, homes in places.items():
                for home, taken in self._take(unit, homes).items():
                    for parameters, name in homes[home]:
                        swapped.append((parameters, name, parameters[name]))
                        parameters[name] = taken
            yield
        finally:
            for parameters, name, original in swapped:
                parameters[name] = original
            for unit in places:
                self._called[unit] -= 1
            self._depth -= 1
            if not self.active:
                self.leases.end_pass()
        if not self.active:
            self.core.end_forward(self.stream)

    def finish_call(self, unit: int, gradients: dict[Held, Tensor], *, recomputed: bool) -> None:
        self._join_backward()
        last = self.finality.finish_call(unit, recomputed=recomputed)
        if gradients:
            # A gradient may be a view of a weight.
            real = {home: g.clone() if isinstance(g, Guard) else g for home, g in gradients.items()}
            self.leases.release()
            self.gradients.submit(unit, real, last=last)

    def take_accumulated(self, parameter: Tensor) -> None:
        home = Held.of(parameter)
        assert home is not None
        self._join_backward()
        if (gradient := home.take_accumulated()) is not None:
            self.gradients.add_loose(home, gradient)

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
        self.leases.release()
        self.core.fence(self.stream)

    def _join_backward(self) -> None:
        if self._backward is not None:
            return

        def end() -> None:
            assert self._backward is not None
            self._backward.detach()
            self.gradients.submit_loose()
            self.leases.end_pass()
            self._backward = None
            self.core.end_backward(self.stream)

        self.gradients.apply_resets()
        # After an exception, autograd drops its callbacks without calling them.
        self._backward = weakref.finalize(end, self.notice_failed_backward)
        self._backward.atexit = False
        torch.autograd.Variable._execution_engine.queue_callback(end)

    def notice_failed_backward(self) -> None:
        if self._backward is not None:
            self._backward.detach()
            self._backward = None
            self.leases.end_pass()
            self.gradients.tear(self.homes)
