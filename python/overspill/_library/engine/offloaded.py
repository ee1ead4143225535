"""What reading, editing and differentiating an offloaded parameter do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from overspill._core import Field, UsageError
from overspill._library.engine import saving
from overspill._library.engine.gradient import Gradient
from overspill._library.optimizers.steps import Steppable, Steps
from overspill._library.parameters.guard import (
    Args,
    Geometry,
    Guard,
    Kwargs,
    Loan,
    make_ordinary,
    require_alike,
    was_assigned_as_data,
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
        self._last_data: Guard | None = None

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
        self.release_views()
        guard.data.copy_(value.detach())

    def note_data(self, data: Guard) -> None:
        self._last_data = data

    def release_views(self) -> None:
        """As in PyTorch, so that a `state_dict()` from before a swap can bring the weights back.

        The old values stay in RAM. But a `data` becomes an ordinary tensor on the device, since an
        exchange assigns it to another tensor next.
        """
        would_be_lost = self._last_data is not None and was_assigned_as_data(self._last_data)
        self._last_data = None
        if would_be_lost:
            raise UsageError(
                f"The `data` of '{self.name}' was assigned to another tensor, which got no values, "
                "since that weight is offloaded. Assign `data.clone()` instead."
            )
        views = [view for view in self.views() if view is not self.parameter]
        if not views and self._parts.ranks == 1:  # All ranks read, since any may have views.
            return
        with torch.inference_mode(False):
            old = self.read()
            earlier = Pending(self.name, self.meta, make=old.cpu().clone, device=self.device)
            for view in views:
                view.backing = earlier
                earlier.note_view(view)
                if view.is_data:
                    make_ordinary(view, view.geometry.within(old).detach())

    def keep_own_hook_last(self, guard: Guard) -> None:
        hooks: Any = guard._post_accumulate_grad_hooks
        for key, hook in list(hooks.items()):
            if type(hook) is TakeAccumulated:
                hooks[key] = hooks.pop(key)

    def real_view(self, geometry: Geometry) -> Tensor:
        return self._fetcher.for_call(self, geometry)

    def storage(self) -> torch.UntypedStorage:
        return self.real_view(self.whole).untyped_storage()

    def for_saver(self, guard: Guard) -> Tensor | None:
        return None if self._passes.active else saving.shown_to_saver(guard, self)

    def postpone(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return saving.moved_for_saver(func, args, kwargs, self)

    def copy_to_save(self, guard: Guard) -> Tensor:
        return guard.geometry.within(saving.host_copy(self))

    def gradient(self, guard: Guard) -> Tensor | None:
        if not self._is_trained(guard):
            return super().gradient(guard)
        if guard.is_leaf or guard.retains_grad:
            waiting = super().gradient(guard)  # It is set only while a user's hook runs.
            if waiting is not None:
                return waiting
        if self._passes.query(lambda: self._gradients.is_defined(self)):
            return Guard(Gradient(self, self._gradients))
        return None

    def set_gradient(self, guard: Guard, value: Tensor | None) -> None:
        if not self._is_trained(guard):
            super().set_gradient(guard, value)
        elif value is None:
            super().set_gradient(guard, None)
            self.zero_grad(drop=True)
        elif (
            guard.is_leaf and super().gradient(guard) is not None
        ):  # A hook changes this rank's own gradient.
            super().set_gradient(guard, value)
        elif not Guard(gradient := Gradient(self, self._gradients)).is_same_view(value):
            gradient.replace(value)

    def _is_trained(self, guard: Guard) -> bool:
        """Whether it is the trainable parameter, or the guard that replaces it during a call."""
        is_parameter = guard is self.parameter or hasattr(guard.grad_fn, "taken_weights")
        return self.trainable and is_parameter
