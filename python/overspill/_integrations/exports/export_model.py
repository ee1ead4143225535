"""Exports a live model as files that stock transformers, diffusers or PEFT loads."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._integrations.exports.base_files import write_with_base
from overspill._integrations.exports.contents import Contents, contents_of
from overspill._integrations.exports.plain_state import Computed, Joined, Source
from overspill._integrations.exports.stops import add_stops
from overspill._integrations.exports.stored_names import loadable
from overspill._integrations.loading.from_pretrained import origin_of
from overspill._library.api.weights import Held, dtype_to_read, dtype_to_write, joined, unread


def export_model(
    core: _core.Engine,
    model: Any,
    directory: Path,
    dtype: torch.dtype | None,
    tokenizer: Any,
    *,
    merge: bool = False,
    of_a_run: bool = False,
) -> None:
    """`of_a_run` is for `train`, which sets the stop tokens itself and owns the whole folder."""
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise _core.ConfigError(f"Cannot export as {dtype!r}. Pass a dtype such as torch.bfloat16.")
    contents = contents_of(model, dtype, merge=merge)
    files = renamed(contents, unread_tensors(contents, dtype), warns=core.rank == 0)

    def add_files(folder: Path) -> None:
        contents.write_configs(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
            if not of_a_run:
                add_stops(folder, tokenizer)

    origin = origin_of(model)
    write_with_base(core, directory, files, add_files, origin, dtype, owns_folder=of_a_run)


def renamed(
    contents: Contents, files: dict[str, dict[str, Tensor]], *, warns: bool
) -> dict[str, dict[str, Tensor]]:
    """Changes the model's own names to those that its library stores."""
    if contents.model is None:
        return files
    return {f: loadable(contents.model, contents.config, t, warns=warns) for f, t in files.items()}


def unread_tensors(contents: Contents, dtype: torch.dtype | None) -> dict[str, dict[str, Tensor]]:
    """By file and key. Each is read on demand, and only the last one read stays in memory."""

    @functools.lru_cache(maxsize=1)
    def whole(source: Held | Computed) -> Tensor:
        wanted = dtype_to_write(source.dtype, dtype)
        if isinstance(source, Computed):
            with torch.no_grad():
                values = source.make()
        else:
            values = source.read_field(_core.Field.WEIGHT, dtype_to_read(source.dtype, wanted))
        return values.to("cpu", wanted).contiguous().view(-1)

    def tensor(key: str, source: Source) -> Tensor:
        if isinstance(source, Joined):
            return joined(key, [tensor(key, part) for part in source.parts])
        lazy = source if isinstance(source, Computed) else Held.of(source)
        # A tensor that the engine does not hold, or only a view of a weight, is copied now.
        if isinstance(source, Tensor) and (not lazy or source.geometry != lazy.whole):  # type: ignore[attr-defined,union-attr]
            wanted = dtype if isinstance(source, torch.nn.Parameter) else None
            return source.detach().clone().to("cpu", dtype_to_write(source.dtype, wanted))

        def read(first: int, count: int) -> Tensor:
            return whole(lazy)[first : first + count]

        return unread(key, source.shape, dtype_to_write(source.dtype, dtype), read)

    return {
        file: {key: tensor(key, source) for key, source in state.items()}
        for file, state in contents.tensors.items()
    }
