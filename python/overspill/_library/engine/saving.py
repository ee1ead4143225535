"""Gives PyTorch's and transformers' ways of saving the values and addresses that they ask for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from overspill._core import Field, UsageError
from overspill._library.optimizers.steps import Steppable
from overspill._library.parameters.guard import Args, Guard, Kwargs
from overspill._library.parameters.whole_reads import ReadWhole
from overspill._support.frames import calling_module
from overspill._support.tensors import held_as

#: These only read through the addresses that they get. Other code might write, and lose that.
_SAVERS = (
    "safetensors.",
    "huggingface_hub.serialization.",
    "transformers.modeling_utils",
    "transformers.pytorch_utils",
    "accelerate.utils.",
)
#: These take a few tensors from a model's whole state dict.
_SAVERS_OF_ADAPTERS = "peft.", "transformers.integrations.peft"


def host_copy(held: Steppable) -> Tensor:
    """The weight's present values. On several ranks, only the first call needs the others."""

    def copy() -> Tensor:
        if held.host_copy is None:
            held.steps.attendance.require_all("state_dict() after the last step or edit")
        return _gathered(held)

    return held.steps.with_all_ranks(f"a save of '{held.name}'", copy)


def _gathered(held: Steppable) -> Tensor:
    def fill(out: Tensor) -> None:
        held.core.read(held.id, Field.WEIGHT, held_as(held.dtype), out)

    if held.host_copy is None:
        values = held.steps.copies.make(held.meta.nbytes, fill)
        held.host_copy = values.view(held.dtype).view(held.meta.shape)
    return held.host_copy


def shown_to_saver(guard: Guard, held: Steppable) -> Tensor | None:
    """The guard's values in host memory, if the caller is one of `_SAVERS`."""
    if not calling_module().startswith(_SAVERS):
        return None
    if held.is_rows or held.dtype == torch.uint8:
        raise UsageError(
            f"'{held.name}' is split or quantised in the engine, so no stock library could load it "
            "from this file. Call Engine.export."
        )
    values = host_copy(held)
    if guard is not held.parameter:
        vars(guard)["addressed"] = values  # Another thread may write the file during a step.
    return guard.geometry.within(values)


def moved_for_saver(func: OpOverload, args: Args, kwargs: Kwargs, held: Steppable) -> Any:
    """Answers safetensors' `to("cpu")`, which would put a whole file's tensors in RAM."""
    is_move = (
        func is torch.ops.aten._to_copy.default
        and kwargs.get("device") == torch.device("cpu")
        and kwargs.get("dtype") in (None, args[0].dtype)
        and calling_module().startswith("safetensors.")
    )
    return shown_to_saver(args[0], held) if is_move else NotImplemented


class SharedWeight(ReadWhole):
    """A weight in a state dict on several ranks.

    It follows the weight, as in PyTorch. Until that changes, a rank can read it alone.
    """

    def __init__(self, held: Steppable) -> None:
        super().__init__(held.name, held.meta.shape, held.dtype, held.device)
        self._held = held

    def note_view(self, guard: Guard) -> None:
        self._held.note_view(guard)

    def stands_for(self, other: object) -> bool:
        return other is self or other is self._held

    def read(self) -> Tensor:
        return host_copy(self._held).to(self.device, copy=True)

    def write(self, values: Tensor) -> None:
        self._held.write(values)

    def exclusively(self, edit: Callable[[], Any]) -> Any:
        return self._held.exclusively(edit)

    def check_edit(self, values: Tensor) -> None:
        self._held.check_edit(values)

    def for_saver(self, guard: Guard) -> Tensor | None:
        return shown_to_saver(guard, self._held)

    def postpone(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return moved_for_saver(func, args, kwargs, self._held)

    def copy_to_save(self, guard: Guard) -> Tensor:
        return self._held.copy_to_save(guard)


def share_entries(state: dict[str, Any], prefix: str) -> None:
    """On several ranks: gathers the weights that a module has just put in a state dict."""
    entries = {
        name: held
        for name, value in state.items()
        if name.startswith(prefix) and (held := Steppable.of(value)) and value is not held.parameter
    }
    if not entries:
        return
    spares_base = calling_module(skipping="torch.").startswith(_SAVERS_OF_ADAPTERS)
    steps, call = next(iter(entries.values())).steps, "state_dict() or save_pretrained()"

    def gather() -> None:
        steps.attendance.require_all(call)
        for name, held in entries.items():
            if held.trainable or not (spares_base and held.is_block_matrix):
                _gathered(held)
            state[name] = Guard(SharedWeight(held), state[name].geometry)

    steps.with_all_ranks(call, gather)
