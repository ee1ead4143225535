"""Routes gradients from autograd to the engine, as soon as backward has made them."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from overspill._library.parameters.guard import Guard
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import Leases
from overspill._library.parameters.lent import LentWeights
from overspill._library.passes.backward import in_backward, in_transform
from overspill._library.passes.calls import UnitPlaces
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.last_uses import LastUses
from overspill._library.passes.passes import Passes
from overspill._support.sums import stand_in


def in_function_forward() -> bool:
    """Whether an autograd function's forward is running, as under reentrant checkpointing."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class _Take(torch.autograd.Function):
    """Gives one call of a module its own guards, and hands that call's gradients to the engine.

    Hooks on the parameters would not do: after two forwards they fire only in the second pass,
    and autograd would hold the whole model's gradient until then.
    """

    @staticmethod
    def forward(
        ctx: Any, router: GradientRouter, weights: list[Held], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.router = router
        ctx.taken_weights = weights
        ctx.recomputed = in_backward()
        return tuple(map(stand_in, parameters))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        weights: list[Held] = ctx.taken_weights
        if not torch.autograd._is_checkpoint_valid():  # As in autograd.grad, with chosen inputs.
            return None, None, *gradients
        found = {held: g for held, g in zip(weights, gradients, strict=True) if g is not None}
        ctx.router.finish_call(weights[0].unit, found, recomputed=ctx.recomputed)
        return (None,) * (2 + len(weights))


class TakeAccumulated:
    """A parameter's hook, for the gradients that do not come through `_Take`.

    Its references are weak, since the garbage collector cannot see into hooks.
    """

    def __init__(self, router: GradientRouter, held: Held) -> None:
        self._router, self._held = weakref.proxy(router), weakref.ref(held)

    def __call__(self, parameter: Tensor) -> None:
        self._router.take_accumulated(self._held())


class GradientRouter:
    def __init__(
        self, passes: Passes, leases: Leases, lent: LentWeights, out: Gradients, uses: LastUses
    ) -> None:
        self._passes = passes
        self._leases = leases
        self._lent = lent
        self._gradients = out
        self._last_uses = uses

    def take(self, unit: int, places: UnitPlaces) -> dict[Held, Tensor]:
        """The guards that replace a unit's trainable parameters during one call."""
        weights = []
        usual = not in_transform()
        for held, spots in places.items():
            parameter = held.parameter
            if not parameter.requires_grad or any(
                module._parameters.get(name) is not parameter for module, name in spots
            ):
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
        if (batch := self._passes.turns.running) and not in_backward():
            batch.open_calls[unit] += 1
        taken = _Take.apply(self, weights, *(held.parameter for held in weights))
        return dict(zip(weights, taken, strict=True))

    def finish_call(self, unit: int, gradients: dict[Held, Tensor], *, recomputed: bool) -> None:
        self._passes.join_backward()
        self._lent.take_back(self._passes.backward, unit)
        if batch := self._passes.turns.running:
            if gradients:  # It waits here only for a unit that has others nested in it.
                self._passes.turns.wait_for_units({unit})
            batch.open_calls[unit] -= not recomputed
        last = self._last_uses.finish_call(unit, recomputed=recomputed)
        if gradients:
            # A gradient may be a view of a weight.
            real = {held: g.clone() if isinstance(g, Guard) else g for held, g in gradients.items()}
            self._leases.release()
            self._gradients.submit(unit, real, last=last)

    def take_accumulated(self, held: Held) -> None:
        """It also runs, with nothing to take, for each gradient that `_Take` has handed over."""
        # Take it first, so that a refused pass leaves nothing for the next one to add to.
        gradient = held.take_accumulated()
        if gradient is not None or self._passes.backward is None:
            self._passes.join_backward()
        if gradient is not None:
            self._gradients.add_loose(held, gradient)
