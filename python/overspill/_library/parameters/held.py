"""A parameter whose values and gradient the engine holds."""

from __future__ import annotations

import abc
import hashlib
from typing import Any, Self

import torch
from torch import Tensor

from overspill import _core
from overspill._library.parameters.guard import Backing, Guard
from overspill._support.tensors import bytes_of

_OWN_GRAD: Any = torch._C.TensorBase.grad


class Held(Backing):
    """Identifies a parameter among the engine's tensors. `Offloaded` adds its behaviour."""

    def __init__(
        self,
        name: str,
        parameter: Tensor,
        tensor_id: tuple[int, int],
        core: _core.Engine,
        device: torch.device,
    ) -> None:
        super().__init__(name, parameter.shape, parameter.dtype, device)
        self.core = core
        self.parameter = parameter
        self.trainable = parameter.requires_grad
        self.unit, self.index = self.id = tensor_id
        #: The parameter that was this one's transpose before offload. See transposes.py.
        self.transpose: Held | None = None
        #: The values before the last step, until the transpose's update has been added.
        self.before_step: Tensor | None = None
        #: Whether it is a part of a stack of experts. See splits.py.
        self.is_rows = False
        self.is_block_matrix = False
        #: For how many fp32 values of optimizer state each element has room.
        self.moments = 0
        self.gradient_dtype = self.dtype
        #: A whole copy that a save has asked for. All ranks drop theirs when a weight changes.
        self.host_copy: Tensor | None = None

    @classmethod
    def of(cls, tensor: object) -> Self | None:
        """What backs the tensor, if it is an offloaded parameter or a view of one."""
        backing = tensor.backing if isinstance(tensor, Guard) else None
        return backing if isinstance(backing, cls) else None

    @abc.abstractmethod
    def read_field(self, field: _core.Field, dtype: torch.dtype) -> Tensor:
        """A whole copy on the CPU. Every rank calls it."""

    def agrees_with_rank_0(self, values: Tensor) -> bool:
        """Whether all ranks have these values. Every rank calls it."""
        if self.core.plan.ranks == 1:
            return True
        mine = hashlib.sha256(bytes_of(values.cpu()).numpy().data).digest()
        rank_0 = bytearray(mine)
        self.core.broadcast(torch.frombuffer(rank_0, dtype=torch.uint8))
        return self.core.mean(rank_0 != mine) == 0

    def require_alike_on_ranks(self, values: Tensor, name: str) -> None:
        """For an edit of this weight's gradient or optimizer state."""
        if not self.agrees_with_rank_0(values):
            raise _core.UsageError(
                f"An edit gives '{name}' other values on some ranks than on rank 0, so it was not "
                "made. Make the same edit on every rank, with the same seed if it is random."
            )

    def store(self, values: Tensor) -> None:
        """Gives the engine rank 0's values. Every rank calls it, with no lease on the unit."""
        self.host_copy = None
        self.core.write(self.id, bytes_of(values.cpu()))
        if self.transpose is not None:
            self.transpose.host_copy = None
            self.core.write(self.transpose.id, bytes_of(values.cpu().T.contiguous()))
            self.before_step = self.transpose.before_step = None

    def take_accumulated(self) -> Tensor | None:
        """Removes and returns what autograd has put in the parameter's own `grad`."""
        gradient: Tensor | None = _OWN_GRAD.__get__(self.parameter)
        if gradient is not None:
            _OWN_GRAD.__set__(self.parameter, None)
        return gradient
