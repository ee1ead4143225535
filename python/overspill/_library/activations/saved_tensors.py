"""What the engine's hooks on saved tensors have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from overspill._core import UsageError
from overspill._support.interrupts import with_cleanup

_Result = TypeVar("_Result")

Pack = Callable[[Tensor], Any]
Unpack = Callable[[Any], Tensor]


def current_hooks() -> tuple[Pack, Unpack] | None:
    hooks: tuple[Pack, Unpack] | None = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


def with_hooks(pack: Pack, unpack: Unpack, work: Callable[[], _Result]) -> _Result:
    hooks = saved_tensors_hooks(pack, unpack)

    def hooked() -> _Result:
        with suppress(RuntimeError):  # torch.func's transforms forbid hooks.
            hooks.__enter__()
        return work()

    def unhook() -> None:
        if (top := current_hooks()) and top[0] is hooks.pack_hook:  # See Note [Ctrl-C].
            hooks.__exit__()

    return with_cleanup(hooked, unhook)


def modified_in_place(dtype: torch.dtype, shape: Sequence[int]) -> UsageError:
    """Stands in for autograd's own error, since autograd does not check tensors that hooks pack."""
    return UsageError(
        f"A tensor of {dtype} {list(shape)} that backward needs has been modified by an inplace "
        "operation since forward saved it. Change a clone of it instead. If it is a weight, run "
        "backward before the step, the load or the edit."
    )
