"""Runs a module on real tensors, which the compiler can trace. See Note [Lent weights]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from overspill._library.activations.saved_tensors import (
    current_hooks,
    modified_in_place,
    with_hooks,
)
from overspill._library.modules.compiling import run_compiled
from overspill._library.modules.data_edits import counting_data_edits
from overspill._library.parameters.guard import (
    Args,
    Geometry,
    Guard,
    Kwargs,
    attributes_of,
    require_alike,
)
from overspill._library.parameters.held import Held
from overspill._library.passes.backward import in_backward, in_transform
from overspill._library.passes.parts import Parts

_Result = TypeVar("_Result")


class _Lend(torch.autograd.Function):
    """Passes the gradients of real tensors on to the guards that they stand for."""

    @staticmethod
    def forward(ctx: Any, view_of: Callable[[Guard], Tensor], *guards: Guard) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(map(view_of, guards))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients


class _SavedWeight(NamedTuple):
    held: Held
    geometry: Geometry
    version: int


class Lender:
    def __init__(self, parts: Parts) -> None:
        self._core = parts.core
        self._calls = parts.passes.calls
        self._lent = parts.lent

    def run_compiled(
        self,
        module: nn.Module,
        compiler: object,
        forward: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Call it inside `Forward.run_module`, whose end puts the guards back."""
        if in_transform():  # It allows neither hooks on saved tensors nor our autograd functions.
            return forward(*args, **kwargs)
        return self._during(
            module, lambda: run_compiled(compiler, type(module), forward, args, kwargs)
        )

    def _during(self, module: nn.Module, forward: Callable[[], _Result]) -> _Result:
        pairs = self._replace_guards(module)
        outer = current_hooks()

        def pack(tensor: Tensor) -> Any:
            if held := self._lent.weight_behind(tensor):
                return _SavedWeight(held, Geometry.of(tensor), held.parameter._version)
            # An output would refer to the node that saves it, in a cycle.
            return outer[0](tensor) if outer else (tensor.detach(), tensor._version)

        def unpack(saved: Any) -> Tensor:
            if type(saved) is _SavedWeight:
                return self._unpack_weight(saved)
            if outer:
                return outer[1](saved)
            tensor: Tensor = saved[0]
            if tensor._version != saved[1]:
                raise modified_in_place(tensor.dtype, tensor.shape)
            return tensor

        def run() -> _Result:
            return with_hooks(pack, unpack, forward) if torch.is_grad_enabled() else forward()

        result = counting_data_edits(self._lent, run)
        for guard, real in pairs:
            self._keep_assignment(guard, real)
        return result

    def _keep_assignment(self, guard: Guard, real: Tensor) -> None:
        """Copies the values of `weight.data = other` in, since that re-points only the view."""
        unmoved = self._lent.weight_behind(real) is guard.backing
        if (unmoved and Geometry.of(real) == guard.geometry) or not guard.numel():
            return
        require_alike(guard, real)
        with torch.no_grad():
            self._view_of(guard).copy_(real.clone())  # It may overlap the weight.

    def _replace_guards(self, module: nn.Module) -> list[tuple[Guard, Tensor]]:
        """Returns each guard with the tensor that stands for it."""
        # A subclass of Guard stays, since its layer knows more about it than a view would show.
        spots: list[tuple[nn.Module, str, Guard]] = []
        for member in module.modules():
            parameters: dict[str, Any] = member._parameters
            for name, guard in parameters.items():
                if type(guard) is Guard and (held := Held.of(guard)) and held.core is self._core:
                    spots.append((member, name, guard))
        guards = {id(guard): guard for _, _, guard in spots}
        trained = [g for g in guards.values() if g.requires_grad and torch.is_grad_enabled()]
        views = _Lend.apply(self._view_of, *trained) if trained else ()
        real = dict(zip(map(id, trained), views, strict=True))
        # These are plain tensors, since the compiler would keep the Parameters that it traces with.
        real |= {key: self._view_of(guard) for key, guard in guards.items() if key not in real}
        for key, guard in guards.items():
            real[key].__dict__.update(attributes_of(guard))
        for member, name, guard in spots:
            self._calls.swap(member, name, real[id(guard)])
        return [(guard, real[key]) for key, guard in guards.items()]

    def _view_of(self, guard: Guard) -> Tensor:
        return guard.backing.real_view(guard.geometry)

    def _unpack_weight(self, saved: _SavedWeight) -> Tensor:
        held, geometry, version = saved
        if held.parameter._version != version:
            raise modified_in_place(held.dtype, geometry.shape)
        return held.real_view(geometry) if in_backward() else Guard(held, geometry)
