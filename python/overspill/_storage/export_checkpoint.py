"""Exports a checkpoint with no engine, reading a piece of a tensor at a time."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from overspill import _core
from overspill._models.loader_check import loadable
from overspill._models.stored_form import model_of_config
from overspill._storage.checkpoints import read_shared
from overspill._storage.exporter import (
    WEIGHTS,
    dtype_to_read,
    dtype_to_write,
    joined,
    unread,
    write_export,
)
from overspill._support.tensors import DTYPES, ELEMENT_TYPES, bytes_of, held_as


def export_checkpoint(
    directory: Path, out: Path, dtype: torch.dtype | None, progress: Callable[[int, int], None]
) -> int:
    """Returns the bytes of the tensors that it wrote."""
    files, others = _contents(directory, dtype)
    for name in (*files, *others):
        _require_inside(name)

    def add_files(folder: Path) -> None:
        for name, content in others.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        if (directory / "tokenizer").is_dir():
            shutil.copytree(directory / "tokenizer", folder, dirs_exist_ok=True)

    return write_export(None, out, files, add_files, progress)


def _require_inside(name: str) -> None:
    parts = PurePosixPath(name).parts
    if not parts or name.startswith("/") or ".." in parts or "\0" in name:
        raise _core.CheckpointError(f"The checkpoint names the file '{name}', outside the export.")


def _weight(
    checkpoint: _core.Checkpoint,
    name: str,
    shape: list[int],
    held: torch.dtype,
    wanted: torch.dtype | None,
) -> Tensor:
    dtype = dtype_to_write(held, wanted)
    width = 1 if held in DTYPES else held.itemsize  # A tensor of bytes is read by the byte.

    def read(first: int, count: int) -> Tensor:
        values = torch.empty(count, dtype=dtype_to_read(held, dtype), device="cpu")
        checkpoint.read(name, held_as(values.dtype), bytes_of(values), first * width)
        return values

    return unread(name, shape, dtype, read)


def _torch_dtype(name: str, stored: _core.DType, element_type: str) -> torch.dtype:
    for dtype, spelling in ELEMENT_TYPES.items():
        if held_as(dtype) == stored and (dtype in DTYPES or spelling == element_type):
            return dtype
    raise _core.CheckpointError(
        f"'{name}' holds {element_type} as bytes, which only the C++ exporter can write."
    )


def _as_stored(
    config: bytes, tensors: dict[str, Tensor], buffers: Collection[str]
) -> dict[str, Tensor]:
    try:
        model = model_of_config(config)
    except Exception as error:  # The model's class may need a library that this machine lacks.
        logging.getLogger("overspill").warning("The tensors are not renamed: %s", error)
        return tensors
    return tensors if model is None else loadable(model, model.config, tensors, buffers=buffers)


def _contents(
    directory: Path, dtype: torch.dtype | None
) -> tuple[dict[str, dict[str, Tensor]], dict[str, bytes]]:
    """The tensors of each safetensors file, and the bytes of the other files."""
    checkpoint = _core.Checkpoint(directory)
    try:
        shared = read_shared(checkpoint, directory)
    except _core.CheckpointError:
        checkpoint.shared_extra()  # Raises again for damage, but not for a C++ trainer's bytes.
        shared = {"buffers": {}, "export": None}
    if refusal := (shared["export"] or {}).get("refusal"):
        raise _core.ConfigError(refusal)
    sources = dict(shared["buffers"])
    for name, shape, stored, _, element_type in checkpoint.tensors():
        held = _torch_dtype(name, stored, element_type)
        sources[name] = _weight(checkpoint, name, shape, held, dtype)
    recipe = shared["export"] or {"tensors": {WEIGHTS: {n: n for n in sources}}, "files": {}}

    def tensor(key: str, origin: str | list[str] | Tensor) -> Tensor:
        if isinstance(origin, list):
            return joined(key, [sources[name] for name in origin])
        return sources[origin] if isinstance(origin, str) else origin

    files = {
        file: {key: tensor(key, origin) for key, origin in keys.items()}
        for file, keys in recipe["tensors"].items()
    }
    if not all(files.values()):
        raise _core.ConfigError(
            f"'{directory}' lists no tensors to export, as release 0.1.0 did after a merge. Load "
            "it with Engine.load, call the model's unload(), and use Engine.export."
        )
    others = dict(recipe["files"])
    if "config.json" not in others or WEIGHTS not in files:
        return files, others
    # Checkpoints of release 0.1.0 do not say whether transformers stores the model differently.
    if recipe.get("stored_differently", True):
        files[WEIGHTS] = _as_stored(others["config.json"], files[WEIGHTS], shared["buffers"])
    if dtype:
        config = json.loads(others["config.json"]) | {"dtype": str(dtype).removeprefix("torch.")}
        others["config.json"] = json.dumps(config, indent=2).encode()
    return files, others
