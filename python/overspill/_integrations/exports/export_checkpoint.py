"""Exports a checkpoint with no engine, reading a piece of a tensor at a time."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._integrations.exports.base_files import require_inside, write_files, write_with_base
from overspill._integrations.exports.config_files import model_of_config
from overspill._integrations.exports.contents import Contents, contents_of
from overspill._integrations.exports.description import saved_origin
from overspill._integrations.exports.export_model import renamed, unread_tensors
from overspill._integrations.exports.merging import adapted_model, run_of
from overspill._integrations.exports.stored_names import loadable
from overspill._integrations.loading.companions import TOKENIZER, companions_in, files_in
from overspill._integrations.loading.origin import Origin, adopt
from overspill._library.api.files import ADAPTER_WEIGHTS, WEIGHTS
from overspill._library.api.weights import (
    dtype_to_read,
    dtype_to_write,
    joined,
    read_shared,
    unread,
)
from overspill._support.tensors import DTYPES, ELEMENT_TYPES, bytes_of, held_as


def export_checkpoint(
    directory: Path,
    out: Path,
    dtype: torch.dtype | None,
    progress: Callable[[int, int], None],
    *,
    merge: bool | None = None,
    trust_remote_code: bool = False,
) -> int:
    """Returns the bytes of the tensors that it wrote. `merge` defaults to the run's own flag."""
    checkpoint = _core.Checkpoint(directory)
    shared = _shared(checkpoint, directory)
    description = shared["export"] or {}
    origin = saved_origin(directory, description) or Origin()
    if merge is None:
        merge = run_of(shared).get("flags", {}).get("merge")
    contents = Contents({})
    if merge and any(file.endswith(ADAPTER_WEIGHTS) for file in description.get("tensors", ())):
        sources = _sources(checkpoint, shared, None)
        model = adapted_model(shared, sources, origin, trusted=trust_remote_code)
        contents = contents_of(model, dtype, merge=True)
        files = renamed(contents, unread_tensors(contents, dtype), warns=True)
        others: dict[str, bytes] = {}
    else:
        sources = _sources(checkpoint, shared, dtype)
        files, others = _described(directory, shared, sources, origin, dtype)
    others |= _saved_tokenizer(checkpoint, directory)
    for name in (*files, *others):
        require_inside(name)

    def add_files(folder: Path) -> None:
        contents.write_configs(folder)
        write_files(folder, others)

    return write_with_base(None, out, files, add_files, origin, dtype, progress)


def _shared(checkpoint: _core.Checkpoint, directory: Path) -> dict[str, Any]:
    try:
        shared = read_shared(checkpoint, directory)
    except _core.CheckpointError:
        # A C++ trainer stores bytes of its own there. This raises again only if they are damaged.
        checkpoint.shared_extra()
        shared = {"buffers": {}, "export": None, "extra": None}
    if refusal := (shared["export"] or {}).get("refusal"):
        raise _core.ConfigError(refusal)
    return shared


def _saved_tokenizer(checkpoint: _core.Checkpoint, directory: Path) -> dict[str, bytes]:
    """`train` saves it in a folder of the checkpoint, and the Trainer in the checkpoint itself."""
    checkpoint.verify_attachments("tokenizer/")
    if (folder := directory / "tokenizer").is_dir():
        return files_in(folder, ["**/*"])
    files = companions_in(directory) | files_in(directory, ["generation_config.json"])
    for name in {*files, *TOKENIZER}:  # A lost file is damage too.
        checkpoint.verify_attachments(name)
    return files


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
    config: bytes, tensors: dict[str, Tensor], buffers: Collection[str], origin: Origin
) -> dict[str, Tensor]:
    try:
        model = model_of_config(config)
    except Exception as error:  # The model's class may need a library that this machine lacks.
        logging.getLogger("overspill").warning("The tensors are not renamed: %s", error)
        return tensors
    if model is None:
        return tensors
    adopt(model, origin)
    return loadable(model, model.config, tensors, buffers=buffers)


def _sources(
    checkpoint: _core.Checkpoint, shared: dict[str, Any], dtype: torch.dtype | None
) -> dict[str, Tensor]:
    """The checkpoint's unread weights and its buffers, by name."""
    sources = {}
    for name, shape, stored, _, element_type in checkpoint.tensors():
        held = _torch_dtype(name, stored, element_type)
        sources[name] = _weight(checkpoint, name, shape, held, dtype)
    return sources | dict(shared["buffers"])


def _described(
    directory: Path,
    shared: dict[str, Any],
    sources: dict[str, Tensor],
    origin: Origin,
    dtype: torch.dtype | None,
) -> tuple[dict[str, dict[str, Tensor]], dict[str, bytes]]:
    """The tensors of each safetensors file, and the bytes of the other files."""
    description = shared["export"] or {"tensors": {WEIGHTS: {n: n for n in sources}}, "files": {}}

    def tensor(key: str, source: str | list[str] | Tensor) -> Tensor:
        if isinstance(source, list):
            return joined(key, [sources[name] for name in source])
        return sources[source] if isinstance(source, str) else source

    files = {
        file: {key: tensor(key, source) for key, source in keys.items()}
        for file, keys in description["tensors"].items()
    }
    if not all(files.values()):
        raise _core.ConfigError(
            f"'{directory}' lists no tensors to export, as release 0.1.0 did after a merge. Load "
            "it with Engine.load, call the model's unload(), and use Engine.export."
        )
    others = dict(description["files"])
    if "config.json" not in others or WEIGHTS not in files:
        return files, others
    # Checkpoints of release 0.1.0 do not say whether transformers stores the model differently.
    if description.get("stored_differently", True):
        files[WEIGHTS] = _as_stored(
            others["config.json"], files[WEIGHTS], shared["buffers"], origin
        )
    if dtype:
        config = json.loads(others["config.json"])
        towers = (part for part in config.values() if isinstance(part, dict) and "dtype" in part)
        for part in (config, *towers):
            part["dtype"] = str(dtype).removeprefix("torch.")
        others["config.json"] = json.dumps(config, indent=2).encode()
    return files, others
