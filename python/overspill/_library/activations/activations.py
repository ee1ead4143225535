"""Takes over the tensors that a forward pass saves for backward, so that they can be put away."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from overspill import _core
from overspill._library.activations.saved_tensors import (
    current_hooks,
    modified_in_place,
    with_hooks,
)
from overspill._library.activations.stashes import Memory, Stashes
from overspill._library.parameters.guard import Geometry
from overspill._library.passes.backward import in_backward
from overspill._library.passes.passes import Passes

_Result = TypeVar("_Result")

#: A smaller storage takes less memory than its bookkeeping would.
_LEAST_BYTES = 512


class _Saved(NamedTuple):
    #: It shares the saved tensor's version counter. With `memory`, it is empty.
    alias: Tensor
    version: int
    geometry: Geometry | None = None
    memory: Memory | None = None


class Activations:
    def __init__(self, core: _core.Engine, passes: Passes) -> None:
        self._device = torch.device(core.plan.device)
        self._stashes = Stashes(core, passes)

    def during(self, forward: Callable[[], _Result]) -> _Result:
        """Moves nothing under the user's own hooks, or while backward recomputes a block."""
        if current_hooks() is not None or in_backward():
            return forward()
        return with_hooks(self._pack, self._unpack, forward)

    def _can_move(self, tensor: Tensor) -> bool:
        """Whether a storage and a geometry describe it fully. Guards are a subclass."""
        if type(tensor) is not Tensor or tensor.device != self._device:
            return False
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return False
        if tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr():
            return False
        storage = tensor.untyped_storage()
        # Memory that PyTorch does not own, such as the engine's or NumPy's, cannot be resized.
        return storage.resizable() and storage.nbytes() >= _LEAST_BYTES

    def _pack(self, tensor: Tensor) -> _Saved:
        alias = tensor.detach()  # An output would refer to the node that saves it, in a cycle.
        if not self._can_move(tensor):
            return _Saved(alias, tensor._version)
        alias.data = alias.new_empty(0)
        memory = self._stashes.add(tensor.untyped_storage())
        return _Saved(alias, tensor._version, Geometry.of(tensor), memory)

    def _unpack(self, saved: _Saved) -> Tensor:
        alias, version, geometry, memory = saved
        if alias._version != version:
            raise modified_in_place(alias.dtype, geometry.shape if geometry else alias.shape)
        if memory is None or geometry is None:
            return alias
        storage = self._stashes.storage_of(memory)
        return alias.new_empty(0).set_(storage, geometry.offset, geometry.shape, geometry.strides)
