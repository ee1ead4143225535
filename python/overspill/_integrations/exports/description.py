"""Writes the description in a checkpoint from which `overspill export` makes an export.

Its keys are stored, so they must not change:

- `tensors`: by file and key, a name in the checkpoint, a list of names to join, or a tensor.
- `files`: the bytes of the configs.
- `stored_differently`: whether transformers must still split or join those tensors.
- `origin`: the base's `Origin`. Its unused tensors are in the file `UNUSED`.
- `base_configs`: for an adapter, the configs of its base, which a merge needs.
- `refusal`: in place of all those, why the checkpoint cannot be exported.
"""

from __future__ import annotations

import errno
import functools
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from overspill import _core
from overspill._integrations.exports.config_files import config_to_store, write_configs
from overspill._integrations.exports.contents import contents_of
from overspill._integrations.exports.export_model import renamed, unread_tensors
from overspill._integrations.exports.plain_state import Computed, Joined, Source
from overspill._integrations.loading.from_pretrained import origin_of
from overspill._integrations.loading.origin import Origin
from overspill._integrations.loading.weight_files import WeightFile
from overspill._integrations.models.adapters import network_of
from overspill._integrations.models.libraries import is_from_transformers
from overspill._library.api.files import ADAPTER_WEIGHTS, failure_in
from overspill._library.api.weights import Held, write_export
from overspill._support.world import broadcast_json

#: A file of its own, since the unused tensors may take gigabytes.
UNUSED = "unused.safetensors"
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def describe_export(model: Any) -> dict[str, Any]:
    """A model that cannot be exported can still be saved: its description is a refusal."""
    try:
        return _description(model)
    except _core.ConfigError as error:
        return {"refusal": str(error)}
    except _core.Error:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        logging.getLogger("overspill").warning("The checkpoint cannot be exported: %s.", cause)
        return {
            "refusal": f"The checkpoint has no config: {cause}. Load it, and use Engine.export."
        }


def _description(model: Any) -> dict[str, Any]:
    contents = contents_of(model)
    buffers = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}

    def place_of(source: Source) -> Any:
        """Its name in the checkpoint, or else its values, as for a learned prompt."""
        if isinstance(source, Computed):
            raise _core.ConfigError(
                "A 4-bit model that an adapter was merged into is exported only by Engine.export."
            )
        if isinstance(source, Joined):
            return list(map(place_of, source.parts))
        return held.name if (held := Held.of(source)) else buffers.get(id(source), source)

    own = unread_tensors(contents, None)
    places = {
        id(own[file][key]): place_of(source)
        for file, state in contents.tensors.items()
        for key, source in state.items()
    }
    stored = renamed(contents, own, warns=False)
    # A renamed tensor is still the same object. One that transformers split or joined is not.
    reshaped = any(id(t) not in places for state in stored.values() for t in state.values())
    keys = {
        file: {key: places[id(tensor)] for key, tensor in state.items()}
        for file, state in (own if reshaped else stored).items()
    }
    files = _files_from(contents.write_configs)
    description = {"tensors": keys, "files": files, "stored_differently": reshaped}
    origin, base = origin_of(model), network_of(model)
    known = {name: getattr(origin, name) for name in ("files", "optional", "conversions")}
    description["origin"] = known | {"has_unused": bool(origin.readable_unused())}
    if ADAPTER_WEIGHTS in keys and is_from_transformers(base):
        config = config_to_store(base, base.dtype)
        description["base_configs"] = _files_from(functools.partial(write_configs, base, config))
    return description


def _files_from(write: Callable[[Path], object]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary)
        try:
            write(path)
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            raise _core.IoError(
                f"Cannot write the checkpoint's config in '{path.parent}': "
                f"{failure_in(path, error)}. Make room there, or set TMPDIR to another directory."
            ) from error
        return {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}


def save_unused(core: _core.Engine, model: nn.Module, directory: Path) -> bool:
    """Every rank calls it. Returns whether it wrote UNUSED."""
    unused = origin_of(model).readable_unused()
    if has_unused := bool(broadcast_json(core, bool(unused))):
        write_export(core, directory, {UNUSED: unused}, lambda _: None)
    return has_unused


def saved_origin(directory: Path, description: Mapping[str, Any]) -> Origin | None:
    """The origin in a checkpoint's description. Releases up to 0.2.0 saved none."""
    if not (saved := description.get("origin")):
        return None
    origin = Origin(saved["files"], optional=saved["optional"], conversions=saved["conversions"])
    if saved["has_unused"]:
        _core.Checkpoint(directory).verify_attachments(UNUSED)
        origin.sources = [WeightFile(directory / UNUSED, stays_open=True)]
        origin.unused = dict(origin.sources[0].tensors())
    return origin
