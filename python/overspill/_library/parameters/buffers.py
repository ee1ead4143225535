"""Keeps the buffers of all ranks equal to rank 0's, as DistributedDataParallel does."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from overspill import _core
from overspill._core import ConfigError
from overspill._support.tensors import bytes_of
from overspill._support.world import broadcast_json


def share_buffers(core: _core.Engine, model: nn.Module, device: torch.device) -> None:
    """Moves all buffers to the device, with rank 0's values."""
    buffers = dict(model.named_buffers())
    empty = broadcast_json(core, [name for name, buffer in buffers.items() if buffer.is_meta])
    if empty:
        raise ConfigError(
            f"The buffer '{empty[0]}' is on the meta device. Give it a value on rank 0."
        )
    moved = {}
    for buffer in buffers.values():
        if core.plan.ranks == 1:
            moved[buffer] = buffer.to(device)
            continue
        values = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu")
        if core.rank == 0:
            values.copy_(buffer)
        core.broadcast(bytes_of(values))
        moved[buffer] = buffer.copy_(values) if buffer.device == device else values.to(device)
    for module in model.modules():
        for name, old in module._buffers.items():
            if old is not None:
                module._buffers[name] = moved[old]


class FollowedBuffers:
    """Sends rank 0's buffers to the other ranks after backward, which all ranks run.

    A buffer that is not in the state dict is usually a constant, or a cache that each rank sizes
    for its own input, such as a rotary table. Sending it would wait for the GPU in every pass, so
    it is sent only if rank 0 has edited it in place.
    """

    def __init__(self, core: _core.Engine, model: nn.Module) -> None:
        self._core = core
        self._ranks = core.plan.ranks
        self._device = torch.device(core.plan.device)
        self._modules = [weakref.ref(module) for module in model.modules()]
        #: Each buffer, and its version when it was last looked at.
        self._versions = WeakTensorKeyDictionary()
        if self._ranks > 1:
            self._to_send()

    def follow_rank_0(self) -> None:
        if self._ranks == 1:
            return
        sent = self._to_send() if self._core.rank == 0 else {}
        forms = [
            (*key, list(b.shape), str(b.dtype).removeprefix("torch.")) for key, b in sent.items()
        ]
        if not (forms := broadcast_json(self._core, forms)):
            return
        if sent:
            parts = [
                bytes_of(buffer.detach().contiguous()).to(self._device) for buffer in sent.values()
            ]
            self._core.broadcast(torch.cat(parts).cpu())
            return
        received = [
            torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
            for *_, shape, dtype in forms
        ]
        sizes = [values.nbytes for values in received]
        whole = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        self._core.broadcast(whole)
        parts = list(whole.to(self._device).split(sizes))
        for (place, name, *_), values, part in zip(forms, received, parts, strict=True):
            bytes_of(values).copy_(part)
            if (module := self._modules[place]()) is not None:
                _set_buffer(module, name, values)

    def _to_send(self) -> dict[tuple[int, str], Tensor]:
        return {
            (place, name): buffer
            for place, reference in enumerate(self._modules)
            if (module := reference()) is not None
            for name, buffer in module._buffers.items()
            if buffer is not None
            and buffer.layout is torch.strided
            and (name not in module._non_persistent_buffers_set or self._was_edited(buffer))
        }

    def _was_edited(self, buffer: Tensor) -> bool:
        version = 0 if buffer.is_inference() else buffer._version
        earlier, self._versions[buffer] = self._versions.get(buffer, version), version
        return bool(version != earlier)


def _set_buffer(module: nn.Module, name: str, values: Tensor) -> None:
    buffer = module._buffers.get(name)
    if buffer is None or (buffer.shape, buffer.dtype) != (values.shape, values.dtype):
        module._buffers[name] = values
        return
    with torch.inference_mode(buffer.is_inference()):
        buffer.data.copy_(values)  # Through `data`, since another graph may have saved it.
