"""Runs the modules that treat each token alone, such as MLPs and norms, a slice at a time.

Note [Slices]
A sliced module keeps only its input for backward, which recomputes one slice at a time. A module
is sliced only if it lies within one unit, so all slices share one fetch, and only if `trial.py`
finds that slices give the same result. Any other module runs whole, and its children are tried.

The input is saved before the first slice runs. Checkpointing stops recomputing a block at its last
saved tensor, so the MLP that ends a block still runs only twice.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint

from overspill._library.activations.saved_tensors import with_hooks
from overspill._library.modules.compiling import is_compiled
from overspill._library.modules.lending import Lender
from overspill._library.modules.tokens import TokenCall, joined, token_shape
from overspill._library.modules.trial import slices_are_right
from overspill._library.parameters.guard import Args, Kwargs
from overspill._library.parameters.units import Unit
from overspill._library.passes.backward import in_transform
from overspill._library.passes.parts import Parts
from overspill._support.frames import current_compiler
from overspill._support.interrupts import with_cleanup
from overspill._support.sums import term_of, total_of

#: These save only their input, so slices would gain nothing.
_SINGLE_LAYERS = (nn.Linear, nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d)

#: Whether a slice or a trial is running. The modules within it then run whole.
_in_slice = ContextVar("in_slice", default=False)
#: The compiler for the slices of the running block.
_compiler: ContextVar[object] = ContextVar("compiler", default=None)


def candidates(unit: Unit) -> list[nn.Module]:
    """The unit's modules that slices may be tried on, outermost first."""
    members = set(unit.members)
    return [
        module
        for module in unit.members
        if not isinstance(module, _SINGLE_LAYERS)
        and type(module).forward is not nn.Module.forward
        and not is_compiled(module.forward)
        and all(m in members or next(m.parameters(), None) is None for m in module.modules())
    ]


def _during(variable: ContextVar[Any], value: object, work: Callable[[], Any]) -> Any:
    before = variable.get()

    def run() -> Any:
        variable.set(value)
        return work()

    def restore() -> None:
        variable.set(before)

    return with_cleanup(run, restore)


class Slicer:
    """One engine's slicing. See Note [Slices]."""

    def __init__(self, parts: Parts, lender: Lender, units: list[Unit], size: int | None) -> None:
        self.size = size
        self.calls = parts.passes.calls
        self.run_module = parts.forward.run_module
        self.lender = lender
        modules = [module for unit in units for module in candidates(unit)] if size else []
        self.forwards = {module: SlicedForward(self, module) for module in modules}

    def is_long(self, args: Args, kwargs: Kwargs) -> bool:
        first = args[0] if args else next(iter(kwargs.values()), None)
        return self.size is not None and math.prod(token_shape(first) or (0,)) > self.size

    def compiling_slices(self, compiler: object, block: Callable[[], Any]) -> Any:
        """The compiler cannot trace the loop over slices, so it gets each slice and no more."""
        return _during(_compiler, compiler, block)

    def remove(self) -> None:
        self.size = None
        for forward in self.forwards.values():
            forward.remove()


class SlicedForward:
    """Replaces a module's `forward`, so the module's own hooks still see all the tokens."""

    def __init__(self, slicer: Slicer, module: nn.Module) -> None:
        self.inner: Callable[..., Any] = module.forward
        self._had_own = "forward" in vars(module)
        self._slicer = slicer
        self._module = module
        #: The trials' results, by all that might change them.
        self.verdicts: dict[object, bool] = {}

        # The compiler compares a method by its code, and any other `forward` by its identity.
        # With this object as the `forward`, equal blocks would not share a graph.
        @functools.wraps(type(module).forward)
        def forward(owner: Any, *args: Any, **kwargs: Any) -> Any:
            return owner.forward_in_slices(*args, **kwargs)

        self._method = MethodType(forward, module)
        vars(module).update(forward=self._method, forward_in_slices=self)

    def remove(self) -> None:
        """If another wrapper has replaced the method since, that one still calls it."""
        attributes = vars(self._module)
        if attributes.get("forward") is self._method:
            del attributes["forward"], attributes["forward_in_slices"]
            if self._had_own:
                attributes["forward"] = self.inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slicer = self._slicer
        if is_dynamo_compiling() or not slicer.is_long(args, kwargs) or not self._may_slice():
            return self.inner(*args, **kwargs)
        call = TokenCall.of(args, kwargs)
        if call is None or not self._passes_trial(call):
            return self.inner(*args, **kwargs)
        return slicer.run_module({}, _Slices(slicer, self._module, self.inner, call).run, ())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.inner, memo)

    def _may_slice(self) -> bool:
        """Hooks within the module, such as those that collect routers' logits, need all tokens."""
        if _in_slice.get() or current_compiler() is not None or in_transform():
            return False
        _, *within = self._module.modules()
        # PEFT's parametrizations last for one call, so backward could not recompute with them.
        return not is_parametrized(self._module) and not any(map(_needs_whole_calls, within))

    def _passes_trial(self, call: TokenCall) -> bool:
        values = (value for module in self._module.modules() for value in vars(module).values())
        key = call.form(), tuple(value for value in values if type(value) is bool)
        if key not in self.verdicts:
            trial = functools.partial(
                slices_are_right, self._module, self.inner, call, self._slicer.size or 1
            )
            self.verdicts[key] = self._slicer.run_module({}, _during, (_in_slice, True, trial))
        return self.verdicts[key]


def _needs_whole_calls(layer: nn.Module) -> bool:
    forward_hooks = layer._forward_hooks or layer._forward_pre_hooks
    backward_hooks = layer._backward_hooks or layer._backward_pre_hooks
    compiled = layer._compiled_call_impl or is_compiled(layer.forward)
    return bool(forward_hooks or backward_hooks or compiled or is_parametrized(layer))


class _Keep(torch.autograd.Function):
    """Saves tensors as an operation would, so that checkpointing and offloading get them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


class _Slices:
    """One sliced call. Its slices' saved tensors keep it alive until backward has used them."""

    def __init__(
        self, slicer: Slicer, module: nn.Module, forward: Callable[..., Any], call: TokenCall
    ) -> None:
        self._slicer = slicer
        self._module = module
        self._forward = forward
        self._call = call
        self._count = math.ceil(math.prod(call.shape) / (slicer.size or 1))
        self._compiler = _compiler.get()
        self._attributes = {layer: vars(layer).copy() for layer in module.modules()}
        self._spots = [
            (layer, name, weight)
            for layer in self._attributes
            for name, weight in layer._parameters.items()
            if weight is not None
        ]
        self._totals: dict[int, Tensor] = {}
        self._kept: Any = None
        self._pieces: list[list[Tensor]] = []

    def run(self) -> Any:
        inputs = self._call.take_tensors()
        self._pieces = self._call.split(inputs, self._count)
        if not torch.is_grad_enabled():
            return joined(list(map(self._run_slice, range(self._count))), self._call.shape)
        weights = {id(weight): weight for _, _, weight in self._spots}
        # It tells checkpoint the device, whose random state and autocast it must restore.
        anchor = inputs[0].new_empty(0).requires_grad_()
        # The weights are saved so that autograd notices if they change before backward.
        self._kept = _Keep.apply(anchor, [*inputs, *weights.values()])
        self._totals = {key: total_of(w) for key, w in weights.items() if w.requires_grad}

        def run_all() -> list[Any]:
            return [
                checkpoint(self._run_slice, number, anchor, use_reentrant=False)
                for number in range(self._count)
            ]

        results = with_hooks(Tensor.detach, Tensor.detach, run_all)  # The block's hooks miss these.
        self._pieces = []
        return joined(results, self._call.shape)

    def _run_slice(self, number: int, anchor: Tensor | None = None) -> Any:
        if not self._pieces:
            saved = self._kept.grad_fn.saved_tensors
            self._pieces = self._call.split(saved[: len(self._call.places)], self._count)
        args, kwargs = self._call.arguments(self._pieces[number])
        # A recomputation must see forward's mode and active adapters, which may have changed since.
        newer = [
            (vars(layer), name, vars(layer)[name], value)
            for layer, attributes in self._attributes.items()
            for name, value in attributes.items()
            if vars(layer).get(name, value) is not value and name != "forward"
        ]

        def run() -> Any:
            for attributes, name, _, value in newer:
                attributes[name] = value
            terms = {key: term_of(total) for key, total in self._totals.items()}
            for layer, name, weight in self._spots:
                self._slicer.calls.swap(layer, name, terms.get(id(weight), weight))
            if self._compiler is None:
                return self._forward(*args, **kwargs)
            work = self._module, self._compiler, self._forward, args, kwargs
            return self._slicer.lender.run_compiled(*work)

        def restore() -> None:
            for attributes, name, value, _ in newer:
                attributes[name] = value

        work = functools.partial(self._slicer.run_module, {}, _during, (_in_slice, True, run))
        return with_cleanup(work, restore)
