"""`overspill export`. No tensor is ever whole in memory."""

from __future__ import annotations

import argparse
import json
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._checkpoints import read_shared
from overspill._cli.verify import find_checkpoint
from overspill._draft import Draft
from overspill._export import WEIGHTS, file_name, index_text
from overspill._held import DTYPES, bytes_of
from overspill._progress import byte_progress

_FILE_BYTES = 5_000_000_000
_CHUNK_ELEMENTS = 1 << 23
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_STORED_AS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


@dataclass
class _Entry:
    shape: list[int]
    dtype: torch.dtype
    chunks: Callable[[], Iterator[Tensor]]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _weight(
    checkpoint: _core.Checkpoint, name: str, shape: list[int], dtype: torch.dtype
) -> _Entry:
    exact = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32

    def chunks() -> Iterator[Tensor]:
        for first in range(0, math.prod(shape), _CHUNK_ELEMENTS):
            values = torch.empty(min(_CHUNK_ELEMENTS, math.prod(shape) - first), dtype=exact)
            checkpoint.read(name, DTYPES[exact], bytes_of(values), first)
            yield values.to(dtype)

    return _Entry(shape, dtype, chunks)


def _buffer(values: Tensor) -> _Entry:
    return _Entry(list(values.shape), values.dtype, lambda: iter([values]))


def _inside(directory: Path, name: str) -> Path:
    parts = PurePosixPath(name).parts
    if not parts or name.startswith("/") or ".." in parts or "\0" in name:
        raise _core.CheckpointError(f"The checkpoint names the file '{name}', outside the export.")
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    return directory / name


def _write_file(path: Path, entries: dict[str, _Entry], advance: Callable[[int], None]) -> None:
    # Wider types first, so that every tensor is aligned.
    order = sorted(entries, key=lambda key: -entries[key].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key in order:
        entry = entries[key]
        span = [offset, offset := offset + entry.size]
        header[key] = {"dtype": _STORED_AS[entry.dtype], "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in order:
            for chunk in entries[key].chunks():
                advance(file.write(bytes_of(chunk).numpy().data))


def _sharded(entries: dict[str, _Entry]) -> dict[str, dict[str, _Entry]]:
    files: list[dict[str, _Entry]] = [{}]
    size = 0
    for key, entry in entries.items():
        if size and size + entry.size > _FILE_BYTES:
            files.append({})
            size = 0
        files[-1][key] = entry
        size += entry.size
    return {file_name(number, len(files)): file for number, file in enumerate(files, 1)}


def _contents(
    directory: Path, dtype: torch.dtype | None
) -> tuple[dict[str, dict[str, _Entry]], dict[str, bytes]]:
    """The files of tensors, and the others."""
    checkpoint = _core.Checkpoint(directory)
    try:
        shared = read_shared(checkpoint, directory)
    except _core.CheckpointError:
        checkpoint.shared_extra()  # Damage raises again. A C++ trainer's own bytes do not.
        shared = {"buffers": {}, "export": None}
    torch_dtypes = {ours: theirs for theirs, ours in DTYPES.items()}
    sources = {name: _buffer(values) for name, values in shared["buffers"].items()}
    for name, shape, stored, _ in checkpoint.tensors():
        sources[name] = _weight(checkpoint, name, shape, dtype or torch_dtypes[stored])
    recipe = shared["export"] or {"tensors": {WEIGHTS: {n: n for n in sources}}, "files": {}}
    files = {
        file: {key: sources[name] for key, name in keys.items()}
        for file, keys in recipe["tensors"].items()
    }
    others = dict(recipe["files"])
    if dtype and "config.json" in others:
        config = json.loads(others["config.json"]) | {"dtype": str(dtype).removeprefix("torch.")}
        others["config.json"] = json.dumps(config, indent=2).encode()
    if WEIGHTS in files:
        shards = _sharded(files.pop(WEIGHTS))
        files |= shards
        if len(shards) > 1:
            sizes = {file: {key: e.size for key, e in shards[file].items()} for file in shards}
            others[f"{WEIGHTS}.index.json"] = index_text(sizes).encode()
    return files, others


def run(arguments: argparse.Namespace, words: list[str]) -> int:
    directory = find_checkpoint(arguments.checkpoint)
    files, others = _contents(directory, _DTYPES.get(arguments.dtype))
    total = sum(entry.size for entries in files.values() for entry in entries.values())
    done = 0

    def write(path: Path) -> None:
        def advance(count: int) -> None:
            nonlocal done
            progress(done := done + count, total)

        for name, content in others.items():
            _inside(path, name).write_bytes(content)
        for name, entries in files.items():
            _write_file(_inside(path, name), entries, advance)
        if (directory / "tokenizer").is_dir():
            shutil.copytree(directory / "tokenizer", path, dirs_exist_ok=True)

    with Draft(None, arguments.out) as draft, byte_progress("exporting") as progress:
        draft.write(write)
    print(
        f"Exported {_core.format_size(total)} of weights from '{directory}' to '{arguments.out}'."
    )
    return 0
