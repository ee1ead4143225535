"""Feeds tensors to the C++ exporter, which writes every export.

Weights arrive as guards that read on demand. So transformers can rename, split and join them
before any is read, and the exporter then takes a piece at a time. Every export thus gets its
published names in little memory.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from overspill import _core
from overspill._library.exports.folders import WEIGHTS as WEIGHTS
from overspill._library.exports.folders import (
    failure_in,
    retire_earlier_export,
    retire_earlier_tokenizer,
)
from overspill._library.parameters.guard import Backing, Guard
from overspill._library.parameters.pending import Pending, RangeReader, read_view, realise
from overspill._support.tensors import DTYPES, ELEMENT_TYPES, tensor_at

FILE_BYTES = 5_000_000_000


def unread(name: str, shape: Sequence[int], dtype: torch.dtype, read: RangeReader) -> Tensor:
    """A tensor of this dtype that gets its values from `read` when they are needed."""
    like = torch.empty(shape, dtype=dtype, device="meta")
    return Guard(Pending(name, like, read_range=lambda *span: read(*span).to(dtype, copy=True)))


def joined(name: str, parts: Sequence[Tensor]) -> Tensor:
    """As `torch.cat`, but a range is read only from the parts that it touches."""
    starts = [0, *itertools.accumulate(part.numel() for part in parts)]

    def read(first: int, count: int) -> Tensor:
        pieces = [torch.empty(0, dtype=parts[0].dtype, device="cpu")]
        for part, start, end in zip(parts, starts, starts[1:], strict=False):
            if (begin := max(first, start)) < (stop := min(first + count, end)):
                pieces.append(realise(part.view(-1)[begin - start : stop - start].clone()))
        return torch.cat(pieces)

    return unread(name, (sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype, read)


def dtype_to_write(held: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    """Integers and 8-bit floats are codes that the model interprets, so they are not converted."""
    return wanted if wanted and held.is_floating_point and held.itemsize > 1 else held


def dtype_to_read(held: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    """The engine converts only to bf16 and fp32, so fp16 is rounded from the fp32 master."""
    if held not in DTYPES:
        return held
    return torch.bfloat16 if wanted == torch.bfloat16 else torch.float32


def write_export(
    core: _core.Engine | None,
    directory: Path,
    files: Mapping[str, Mapping[str, Tensor]],
    add_files: Callable[[Path], object],
    progress: Callable[[int, int], None] | None = None,
    file_bytes: int | None = None,
) -> int:
    """Writes safetensors files and what `add_files` saves, and returns the tensors' bytes.

    With an engine, every rank calls it and rank 0 writes.
    """
    total = sum(tensor.nbytes for tensors in files.values() for tensor in tensors.values())
    done = 0
    added: set[Path] = set()

    @functools.lru_cache(maxsize=1)
    def whole(backing: Backing) -> Tensor:
        return backing.read().view(-1)

    def values(tensor: Tensor, first: int, count: int) -> Tensor:
        if not isinstance(tensor, Guard):
            return tensor.detach().reshape(-1)[first : first + count]
        backing = tensor.backing
        read = backing.read_range if isinstance(backing, Pending) else None
        # A tensor that was transposed, or joined from several, can only be made whole.
        read = read or (lambda first, count: whole(backing)[first : first + count])
        return read_view(read, tensor.geometry, first, count)

    def fill(tensor: Tensor, address: int, size: int, first: int) -> None:
        nonlocal done
        out = tensor_at(address, size, tensor.dtype)
        out.copy_(values(tensor, first, len(out)))
        if progress is not None:
            progress(done := done + size, total)

    def try_to_add_files(folder: Path) -> str | None:
        try:
            add_files(folder)
            added.update(file.relative_to(folder) for file in folder.rglob("*"))
        except _core.CheckpointError:
            raise
        except Exception as error:  # Libraries wrap a full disk in types of their own.
            return failure_in(folder, error)
        return None

    rows = {
        file: [
            (key, _stored_type(key, t), t.itemsize, list(t.shape), functools.partial(fill, t))
            for key, t in tensors.items()
        ]
        for file, tensors in files.items()
    }
    _core.write_export(directory, rows, file_bytes or FILE_BYTES, try_to_add_files, core)
    try:
        if core is None or core.rank == 0:
            retire_earlier_export(directory, files)
            retire_earlier_tokenizer(directory, added)
    finally:
        if core is not None:  # The other ranks may load the export as soon as they return.
            core.barrier()
    return total


def _stored_type(key: str, tensor: Tensor) -> str:
    if tensor.dtype not in ELEMENT_TYPES:
        raise _core.IoError(f"Cannot export '{key}': safetensors has no {tensor.dtype}.")
    return ELEMENT_TYPES[tensor.dtype]
