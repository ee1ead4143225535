"""A parameter whose values and gradient the engine holds."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from overspill._core import DType, Field, UsageError
from overspill._guard import Geometry, Guard, Home, Loan, no_memory

if TYPE_CHECKING:
    from overspill._passes import Passes

DTYPES = {torch.float32: DType.FP32, torch.bfloat16: DType.BF16}


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class Held(Home):
    def __init__(self, passes: Passes, name: str, parameter: Tensor, unit: int, index: int) -> None:
        super().__init__(name, parameter.shape, parameter.dtype, passes.device)
        self.passes = passes
        self.parameter = parameter
        self.trainable = parameter.requires_grad
        self.unit = unit
        self.index = index
        self.id = (unit, index)

    @staticmethod
    def of(tensor: object) -> Held | None:
        return tensor.home if isinstance(tensor, Guard) and isinstance(tensor.home, Held) else None

    def lend(self, guards: list[Guard], loan: Loan) -> None:
        passes = self.passes
        held = [
            (guard, home)
            for guard in guards
            if type(home := guard.home) is Held
            and home.passes is passes
            and id(guard) not in loan.values
        ]
        passes.lend(held, loan)

    def lend_quickly(self, guard: Guard, first: bool) -> Tensor | None:
        passes = self.passes
        return passes.leases.lend_one(guard, self, first) if passes.expects(self.unit) else None

    def read_field(self, field: Field, dtype: torch.dtype) -> Tensor:
        """On the CPU."""
        values = torch.empty(self.meta.shape, dtype=dtype, device="cpu")
        self.passes.with_all_ranks(
            f"a read of '{self.name}'",
            lambda: self.passes.core.read(self.id, field, DTYPES[dtype], bytes_of(values)),
        )
        return values

    def read(self) -> Tensor:
        return self.read_field(Field.WEIGHT, self.dtype).to(self.device)

    def exclusively(self, edit: Callable[[], Any]) -> Any:
        return self.passes.with_all_ranks(f"an edit of '{self.name}'", edit)

    def check_edit(self, values: Tensor) -> None:
        """The engine would take rank 0's values, and the other ranks' edits would be lost."""
        core = self.passes.core
        if self.passes.plan.ranks == 1:
            return
        mine = hashlib.sha256(bytes_of(values.cpu()).numpy().data).digest()
        rank_0 = bytearray(mine)
        core.broadcast(torch.frombuffer(rank_0, dtype=torch.uint8))
        if core.mean(rank_0 != mine) > 0:
            raise UsageError(
                f"An edit in place gives '{self.name}' other values on some ranks than on rank 0, "
                "so it was not made. Make the same edit on every rank, with the same seed if it "
                "is random. An embedding's max_norm edits the rows that each rank looks up: leave "
                "it out, and renormalise the whole table between steps."
            )

    def write(self, values: Tensor) -> None:
        def write() -> None:
            self.passes.leases.release()
            self.passes.core.write(self.id, bytes_of(values.cpu()))
            self.passes.copies.refresh(self, values)

        self.exclusively(write)

    def assign(self, guard: Guard, value: Tensor) -> None:
        alike = (value.shape, value.dtype, value.device) == (guard.shape, guard.dtype, guard.device)
        if guard is not self.parameter or not alike:
            raise UsageError(
                f"'{self.name}' is offloaded, so its shape, dtype and device are fixed. Resize "
                "or convert the model before offload, and do not move it."
            )
        guard.data.copy_(value.detach())

    def copy_for_kernel(self, geometry: Geometry) -> Tensor:
        return self.passes.copy_for_kernel(self, geometry)

    def storage(self) -> torch.UntypedStorage:
        return self.copy_for_kernel(self.whole).untyped_storage()

    def copy_to_save(self, guard: Guard) -> Tensor:
        if self.passes.plan.ranks > 1:
            raise no_memory(self)
        return super().copy_to_save(guard)

    def gradient(self, guard: Guard) -> Tensor | None:
        if not self._is_trained(guard):
            return super().gradient(guard)
        if guard.is_leaf or guard.retains_grad:
            waiting = super().gradient(guard)  # Only while a user's hook looks at it.
            if waiting is not None:
                return waiting
        exists = self.passes.look(lambda: self.passes.gradients.exists(self))
        return HeldGradient(self) if exists else None

    def set_gradient(self, guard: Guard, value: Tensor | None) -> None:
        if not self._is_trained(guard):
            super().set_gradient(guard, value)
        elif value is None:
            super().set_gradient(guard, None)
            self.passes.gradients.reset(self, drop=True)
        elif not (isinstance(value, HeldGradient) and value.home is self):
            raise _out_of_reach(self)

    def _is_trained(self, guard: Guard) -> bool:
        """During a call of a module, all threads find that call's guards in its parameters."""
        is_parameter = guard is self.parameter or hasattr(guard.grad_fn, "taken_homes")
        return self.trainable and is_parameter

    def take_accumulated(self) -> Tensor | None:
        """What autograd has put in the parameter's own `grad`."""
        assert isinstance(self.parameter, Guard)
        gradient = super().gradient(self.parameter)
        if gradient is not None:
            super().set_gradient(self.parameter, None)
        return gradient


def _out_of_reach(home: Held) -> UsageError:
    return UsageError(
        f"The gradient of '{home.name}' is in the engine, where only zero_grad, "
        "Engine.clip_grad_norm_ and overspill.AdamW can work on it. Use those."
    )


class HeldGradient(Tensor):
    """What `.grad` shows. It can be zeroed, and any other use raises."""

    home: Held

    _HARMLESS = ("shape", "dtype", "device", "grad_fn", "requires_grad", "size", "numel", "dim")

    @staticmethod
    def __new__(cls: type[HeldGradient], home: Held) -> HeldGradient:
        gradient = Tensor._make_wrapper_subclass(
            cls, home.meta.shape, dtype=home.dtype, device=home.device
        )
        torch._C._set_throw_on_mutable_data_ptr(gradient)
        gradient.home = home
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in cls._HARMLESS:
            return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})
        if name == "zero_":
            args[0].home.passes.gradients.reset(args[0].home, drop=False)
        if name in ("zero_", "data", "detach", "detach_", "requires_grad_"):
            return args[0]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        raise _out_of_reach(next(leaf.home for leaf in leaves if isinstance(leaf, HeldGradient)))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<gradient of {self.home.name}, in the engine>"
