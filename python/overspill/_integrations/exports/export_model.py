"""Exports a live model as files that stock transformers, diffusers or PEFT loads."""

from __future__ import annotations

import errno
import functools
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._integrations.exports.base_parts import add_base_files, describe_origin, with_unused
from overspill._integrations.exports.contents import Contents, contents_of
from overspill._integrations.exports.plain_state import Computed, Joined, Source
from overspill._integrations.exports.stops import add_stops
from overspill._integrations.exports.stored_form import (
    config_to_store,
    is_from_transformers,
    write_configs,
)
from overspill._integrations.exports.trial_load import loadable
from overspill._integrations.loading.from_pretrained import origin_of
from overspill._integrations.models.adapters import network_of
from overspill._library.exports.exporter import (
    dtype_to_read,
    dtype_to_write,
    joined,
    unread,
    write_export,
)
from overspill._library.exports.folders import ADAPTER_WEIGHTS, failure_in
from overspill._library.parameters.held import Held

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    """A run of `train` has set the stops that it learned, and no user has saved in its folder."""
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise _core.ConfigError(f"Cannot export as {dtype!r}. Pass a dtype such as torch.bfloat16.")
    contents, origin = contents_of(model, dtype, merge=merge), origin_of(network_of(model))
    files = with_unused(tensors_of(contents, dtype, warns=core.rank == 0), origin, dtype)

    def add_files(folder: Path) -> None:
        contents.write_configs(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
            if not of_a_run:
                add_stops(folder, tokenizer)
        add_base_files(folder, origin.files, folder if of_a_run else directory)

    write_export(core, directory, files, add_files)


def tensors_of(
    contents: Contents, dtype: torch.dtype | None, *, warns: bool = True
) -> dict[str, dict[str, Tensor]]:
    return _as_loaded(contents, _unread(contents, dtype), warns=warns)


def describe_export(model: Any) -> dict[str, Any]:
    """What a checkpoint carries for `overspill export`: configs, and the tensor for each key."""
    try:
        return _recipe(model)
    except _core.ConfigError as error:
        return {"refusal": str(error)}
    except _core.Error:
        raise
    except Exception as error:  # The state matters more than the means to export it.
        cause = " ".join(str(error).split()).rstrip(".")
        logging.getLogger("overspill").warning("The checkpoint cannot be exported: %s.", cause)
        return {
            "refusal": f"The checkpoint has no config: {cause}. Load it, and use Engine.export."
        }


def _recipe(model: Any) -> dict[str, Any]:
    contents = contents_of(model)
    buffers = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}

    def origin(source: Source) -> Any:
        """A name in the checkpoint, or else the values themselves, as of a learned prompt."""
        if isinstance(source, Computed):
            raise _core.ConfigError(
                "A 4-bit model that an adapter was merged into is exported only by Engine.export."
            )
        if isinstance(source, Joined):
            return list(map(origin, source.parts))
        return held.name if (held := Held.of(source)) else buffers.get(id(source), source)

    unstored = _unread(contents, None)
    origins = {
        id(unstored[file][key]): origin(source)
        for file, state in contents.tensors.items()
        for key, source in state.items()
    }
    stored = _as_loaded(contents, unstored, warns=False)
    # New names are recorded. Tensors that transformers splits or joins need it again.
    reshaped = any(id(t) not in origins for state in stored.values() for t in state.values())
    keys = {
        file: {key: origins[id(tensor)] for key, tensor in state.items()}
        for file, state in (unstored if reshaped else stored).items()
    }
    files = configs_of(contents.write_configs)
    recipe = {"tensors": keys, "files": files, "stored_differently": reshaped}
    recipe["origin"] = describe_origin(origin_of(base := network_of(model)))
    if ADAPTER_WEIGHTS in keys and is_from_transformers(base):
        config = config_to_store(base, base.dtype)
        recipe["base_configs"] = configs_of(functools.partial(write_configs, base, config))
    return recipe


def configs_of(write: Callable[[Path], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary)
        try:
            write(path)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise _core.IoError(
                f"Cannot write the checkpoint's config in '{path.parent}': "
                f"{failure_in(path, error)}. Make room there, or set TMPDIR to another directory."
            ) from error
        return {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}


def _as_loaded(
    contents: Contents, files: dict[str, dict[str, Tensor]], *, warns: bool
) -> dict[str, dict[str, Tensor]]:
    if contents.model is None:
        return files
    return {f: loadable(contents.model, contents.config, t, warns=warns) for f, t in files.items()}


def _unread(contents: Contents, dtype: torch.dtype | None) -> dict[str, dict[str, Tensor]]:
    """Only the weight that was read last stays in memory."""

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
