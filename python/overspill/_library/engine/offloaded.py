"""What reading, editing and differentiating an offloaded parameter do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overspill._core import Field, UsageError
from overspill._library.optimizers.steps import Steppable, Steps
from overspill._library.parameters.guard import (
    Geometry,
    Guard,
    Loan,
    forbid_address,
    no_memory,
    require_alike,
)
from overspill._library.parameters.held import Held
from overspill._library.parameters.pending import Pending
from overspill._library.passes.parts import Parts
from overspill._library.passes.routing import TakeAccumulated
from overspill._support.tensors import bytes_of, held_as


class Offloaded(Steppable):
    def __init__(
        self, name: str, parameter: Tensor, tensor_id: tuple[int, int], parts: Parts, steps: Steps
    ) -> None:
        super().__init__(name, parameter, tensor_id, parts.core, parts.device)
        self._parts = parts
        self._fetcher = parts.fetcher
        self._gradients = parts.gradients
        self._passes = parts.passes
        self.steps = steps

    def zero_grad(self, *, drop: bool) -> None:
        self._gradients.reset(self, drop=drop)

    def lend(self, guards: list[Guard], loan: Loan) -> None:
        of_this_engine: list[tuple[Guard, Held]] = [
            (guard, held)
            for guard in guards
            if type(held := guard.backing) is Offloaded
            and held.core is self.core
            and id(guard) not in loan.values
        ]
        self._fetcher.for_operation(of_this_engine, loan)

    def lend_quickly(self, guard: Guard, first: bool) -> Tensor | None:
        return self._fetcher.for_product(guard, self, first)

    def read_field(self, field: Field, dtype: torch.dtype) -> Tensor:
        values = torch.empty(self.meta.shape, dtype=dtype, device="cpu")
        self._passes.with_all_ranks(
            f"a read of '{self.name}'",
            lambda: self.core.read(self.id, field, held_as(dtype), bytes_of(values)),
        )
        return values

    def read(self) -> Tensor:
        def read() -> Tensor:
            newer = self._parts.lent.newer_values(self)
            return self.read_field(Field.WEIGHT, self.dtype) if newer is None else newer

        return self._passes.with_all_ranks(f"a read of '{self.name}'", read).to(self.device)

    def exclusively(self, edit: Callable[[], Any]) -> Any:
        return self._passes.with_all_ranks(f"an edit of '{self.name}'", edit)

    def check_edit(self, values: Tensor) -> None:
        """Refuses an edit that differs between ranks, since the engine keeps only rank 0's."""
        if not self.agrees_with_rank_0(values):
            raise UsageError(
                f"An edit in place gives '{self.name}' other values on some ranks than on rank 0, "
                "so it was not made. Make the same edit on every rank, with the same seed if it "
                "is random. An embedding's max_norm edits the rows that each rank looks up: leave "
                "it out, and renormalise the whole table between steps."
            )

    def write(self, values: Tensor) -> None:
        def write() -> None:
            if not self._parts.lent.show_edit(self, values):
                self._parts.leases.release()
                self.store(values)

        self.exclusively(write)

    def assign(self, guard: Guard, value: Tensor) -> None:
        require_alike(guard, value)
        if guard is not self.parameter:
            raise UsageError(
                f"'{self.name}' is offloaded, so its `data` cannot be assigned inside a pass or "
                "through a view. Call `data.copy_(values)`."
            )
        # In PyTorch the views from before keep the old values, such as those of a `state_dict()`.
        # Loops that swap an average in and out need that.
        if views := [view for view in self.views() if view is not guard]:
            old = self.read().cpu()
            earlier = Pending(self.name, self.meta, make=old.clone, device=self.device)
            for view in views:
                view.backing = earlier
                earlier.note_view(view)
        guard.data.copy_(value.detach())

    def keep_own_hook_last(self, guard: Guard) -> None:
        hooks: Any = guard._post_accumulate_grad_hooks
        for key, hook in list(hooks.items()):
            if type(hook) is TakeAccumulated:
                hooks[key] = hooks.pop(key)

    def real_view(self, geometry: Geometry) -> Tensor:
        return self._fetcher.for_call(self, geometry)

    def storage(self) -> torch.UntypedStorage:
        return self.real_view(self.whole).untyped_storage()

    def copy_to_save(self, guard: Guard) -> Tensor:
        if self._parts.ranks > 1:
            raise no_memory(self)
        return super().copy_to_save(guard)

    def gradient(self, guard: Guard) -> Tensor | None:
        if not self._is_trained(guard):
            return super().gradient(guard)
        if guard.is_leaf or guard.retains_grad:
            waiting = super().gradient(guard)  # It is set only while a user's hook runs.
            if waiting is not None:
                return waiting
        exists = self._passes.query(lambda: self._gradients.exists(self))
        if exists or self._passes.query(lambda: self._gradients.is_defined(self)):
            return HeldGradient(self, consumed=not exists)
        return None

    def set_gradient(self, guard: Guard, value: Tensor | None) -> None:
        if not self._is_trained(guard):
            super().set_gradient(guard, value)
        elif value is None:
            super().set_gradient(guard, None)
            self.zero_grad(drop=True)
        elif not (isinstance(value, HeldGradient) and value.backing is self):
            raise _out_of_reach(self, consumed=False)

    def _is_trained(self, guard: Guard) -> bool:
        """Whether it is the trainable parameter, or the guard that replaces it during a call."""
        is_parameter = guard is self.parameter or hasattr(guard.grad_fn, "taken_weights")
        return self.trainable and is_parameter


def _out_of_reach(held: Held, *, consumed: bool) -> UsageError:
    state = (
        "was in the engine, and the step has consumed it. Methods that read .grad after a step, "
        "such as AdaLoRA, are not supported"
        if consumed
        else "is in the engine, where only zero_grad, Engine.clip_grad_norm_ and overspill.AdamW "
        "can work on it. Use those"
    )
    return UsageError(
        f"The gradient of '{held.name}' {state}. To read it, call "
        "Engine.full_state(param, 'grad') or Engine.grad_norms() between backward and step."
    )


def _changes_nothing(name: str, func: Any, args: Any, kwargs: Any) -> bool:
    """Whether this is a `Module.to` that leaves the gradient as it is, as at Lightning's end."""
    if name == "__set__":
        return all(type(a) is HeldGradient and a.backing is args[0].backing for a in args)
    if name not in ("to", "cpu", "cuda", "float", "bfloat16") or type(args[0]) is not HeldGradient:
        return False
    like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
    return (
        not any(type(a) is HeldGradient for a in args[1:])
        and func(like, *args[1:], **kwargs) is like
    )


class HeldGradient(Tensor):
    """What `.grad` shows. It can be zeroed, and any other use raises."""

    backing: Offloaded
    consumed: bool

    _HARMLESS = ("shape", "dtype", "device", "grad_fn", "requires_grad", "size", "numel", "dim")
    _ASKED_BY_TO = (
        Tensor.is_floating_point,
        Tensor.is_complex,
        torch._has_compatible_shallow_copy_type,
    )

    @staticmethod
    def __new__(cls: type[HeldGradient], held: Offloaded, *, consumed: bool) -> HeldGradient:
        gradient = Tensor._make_wrapper_subclass(
            cls, held.meta.shape, dtype=held.dtype, device=held.device
        )
        forbid_address(gradient)
        gradient.backing, gradient.consumed = held, consumed
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in cls._HARMLESS or func in cls._ASKED_BY_TO:
            return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})
        if _changes_nothing(name, func, args, kwargs or {}):
            return args[0]
        if name == "zero_":
            args[0].backing.zero_grad(drop=False)
        if name in ("zero_", "data", "detach", "detach_", "requires_grad_"):
            return args[0]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        first = next(leaf for leaf in leaves if isinstance(leaf, HeldGradient))
        raise _out_of_reach(first.backing, consumed=first.consumed)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<gradient of {self.backing.name}, in the engine>"
