"""What a parameter's `.grad` shows between backward and step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from overspill._core import UsageError
from overspill._library.optimizers.steps import Steppable, Steps
from overspill._library.parameters.guard import Args, Guard, Kwargs, require_alike
from overspill._library.parameters.whole_reads import ReadWhole
from overspill._library.passes.gradients import Gradients
from overspill._support.frames import calling_module

_aten = torch.ops.aten
_SCALINGS = {
    _aten.mul_.Tensor: 1,
    _aten.mul_.Scalar: 1,
    _aten.div_.Tensor: -1,
    _aten.div_.Scalar: -1,
}
#: Operations on lists, and their forms for one tensor, which may then move no bytes.
_ONE_BY_ONE = {f"aten::_foreach_{name}": name for name in ("mul_", "div_", "zero_")}


class Gradient(ReadWhole):
    """Zeroing and scaling move no bytes. Any other operation reads the gradient, on every rank."""

    def __init__(self, held: Steppable, gradients: Gradients) -> None:
        super().__init__(f"{held.name}.grad", held.meta.shape, held.dtype, held.device)
        self.held, self._gradients = held, gradients
        self._drops = gradients.drops[held]

    def read(self) -> Tensor:
        """In fp32, so that an edit rounds the values only once."""
        self.require_current()
        return self.held.steps.read_gradient(self.held).to(self.device)

    def write(self, values: Tensor) -> None:
        self.held.steps.write_gradient(self.held, values)

    def exclusively(self, edit: Callable[[], Any]) -> Any:
        return self.held.steps.with_all_ranks(f"an edit of '{self.name}'", edit)

    def check_edit(self, values: Tensor) -> None:
        self.held.require_alike_on_ranks(values, self.name)

    def stands_for(self, other: object) -> bool:
        return isinstance(other, Gradient) and (other.held, other._drops) == (
            self.held,
            self._drops,
        )

    def replace(self, value: Tensor) -> None:
        """Does `parameter.grad = value`."""
        require_alike(Guard(self), value)
        values = value.in_memory() if isinstance(value, Guard) else value.detach().to_dense()

        def write() -> None:
            self.check_edit(values.contiguous())
            self.write(values)
            self._gradients.drops[self.held] += 1

        self.exclusively(write)

    def postpone(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """It splits operations on lists, or all gradients would be in memory at once."""
        name = func._schema.name
        if name in _ONE_BY_ONE and not any(isinstance(each, list) for each in args[1:]):
            for tensor in args[0]:
                getattr(tensor, _ONE_BY_ONE[name])(*args[1:])
            return None
        if "foreach" in name and not func._schema.returns and _splits(args):
            for i in range(len(args[0])):
                func(
                    *(each[i : i + 1] if isinstance(each, list) else each for each in args),
                    **kwargs,
                )
            return None
        if name == "aten::_foreach_norm":
            return [torch.linalg.vector_norm(each, *args[1:2]) for each in args[0]]
        if not args or not self._is_whole(args[0]):
            return NotImplemented
        if func is _aten.zero_.default:
            self._require_same_tensor()
            self.held.zero_grad(drop=False)
            return args[0]
        if func in _SCALINGS and (number := _number_in(args[1])):
            self.require_current()
            self.held.steps.scale_gradient(self.held, number ** _SCALINGS[func])
            return args[0]
        if _is_l2_norm(func, args) and calling_module() == "torch.nn.utils.clip_grad":
            self.require_current()
            return Guard(_Norms([self.held], torch.Size(), self.device))
        return NotImplemented

    def require_current(self) -> None:
        self._require_same_tensor()
        if self._gradients.is_consumed(self.held):
            raise UsageError(
                f"The gradient of '{self.held.name}' was in the engine, and the step has consumed "
                "it. Read or clone it between backward and step, and call zero_grad() after each "
                "step. Methods that read .grad after a step, such as AdaLoRA, are not supported."
            )

    def _require_same_tensor(self) -> None:
        if self._gradients.drops[self.held] != self._drops:
            raise UsageError(
                f"This gradient of '{self.held.name}' was in the engine, and zero_grad has "
                "dropped it. To keep a gradient, clone it."
            )

    def _is_whole(self, tensor: object) -> bool:
        return (
            isinstance(tensor, Guard) and tensor.backing is self and tensor.geometry == self.whole
        )


class _Norms(ReadWhole):
    """Norms that PyTorch's clipping has asked for, and of which it needs only the total.

    The engine knows that total without reading a gradient. Other callers get real norms, since they
    might look at them after the gradients have changed.
    """

    def __init__(self, parts: list[Steppable | Tensor], shape: torch.Size, device: torch.device):
        super().__init__("a gradient's norm", shape, torch.float32, device)
        self.parts = parts

    def read(self) -> Tensor:
        return torch.stack([self._total([part]) for part in self.parts]).view(self.meta.shape)

    def write(self, values: Tensor) -> None:
        self.parts = list(values.view(-1))

    def postpone(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if func is _aten.stack.default and all(each.dim() == 0 for each in args[0]):
            parts = []
            for each in args[0]:
                backing = each.backing if isinstance(each, Guard) else None
                is_lazy = isinstance(backing, _Norms) and backing.meta.dim() == 0
                parts.append(backing.parts[0] if is_lazy else each)  # type: ignore[union-attr]
            return Guard(_Norms(parts, torch.Size([len(parts)]), self.device))
        if _is_l2_norm(func, args) and args[0].geometry == self.whole:
            return self._total(self.parts).to(kwargs.get("dtype") or torch.float32)
        return NotImplemented

    def _total(self, parts: list[Steppable | Tensor]) -> Tensor:
        norms = [float(part) for part in parts if isinstance(part, Tensor)]
        by_engine: dict[Steps, list[Steppable]] = {}
        for part in parts:
            if isinstance(part, Steppable):
                by_engine.setdefault(part.steps, []).append(part)
        norms += [steps.norm(weights) for steps, weights in by_engine.items()]
        total: Tensor = torch.tensor(norms, dtype=torch.float64, device="cpu").norm()
        return total.float().to(self.device)


def _splits(args: Args) -> bool:
    """A tensor of scalars, with one for each member of the lists, would need splitting too."""
    return len(args[0]) > 1 and all(a.numel() == 1 for a in args if isinstance(a, Tensor))


def _is_l2_norm(func: OpOverload, args: Args) -> bool:
    return func is _aten.linalg_vector_norm.default and args[1:] in ((), (2,))


def _number_in(value: object) -> float | None:
    if type(value) is Tensor and value.dim() == 0 and not value.is_complex():
        return float(value)
    return float(value) if isinstance(value, int | float) else None
