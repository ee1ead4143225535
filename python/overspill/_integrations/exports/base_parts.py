"""Carries the base's other files and unused tensors into exports, and through checkpoints."""

from __future__ import annotations

import fnmatch
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._integrations.loading.from_pretrained import origin_of
from overspill._integrations.loading.origin import (
    PROCESSOR,
    PROCESSORS_TEMPLATE,
    TOKENIZER,
    VOCABULARY,
    Origin,
)
from overspill._integrations.loading.weight_files import WeightFile
from overspill._integrations.models.adapters import network_of
from overspill._library.exports.exporter import WEIGHTS, dtype_to_write, write_export
from overspill._support.world import broadcast_json

#: In a checkpoint. It is a file of its own since it may take gigabytes.
UNUSED = "unused.safetensors"

_Files = Mapping[str, bytes]


def with_unused(
    files: dict[str, dict[str, Tensor]], origin: Origin, dtype: torch.dtype | None
) -> dict[str, dict[str, Tensor]]:
    """An adapter gets none of them, since it is loaded onto the base."""
    if WEIGHTS not in files:
        return files
    own = files[WEIGHTS]
    unused = {k: t.to(dtype_to_write(t.dtype, dtype)) for k, t in _readable(origin).items()}
    return files | {WEIGHTS: own | {key: t for key, t in unused.items() if key not in own}}


def _readable(origin: Origin) -> dict[str, Tensor]:
    if changed := [file.name for file in origin.sources if file.has_changed()]:
        logging.getLogger("overspill").warning(
            "'%s' was overwritten, so exports lack the base's unused tensors, such as '%s'.",
            changed[0],
            min(origin.unused, default=""),
        )
        origin.unused, origin.sources = {}, []
    return origin.unused


def describe_origin(origin: Origin) -> dict[str, Any]:
    """For the export's recipe in a checkpoint."""
    known = {name: getattr(origin, name) for name in ("files", "optional", "conversions")}
    return known | {"has_unused": bool(_readable(origin))}


def save_unused(core: _core.Engine, model: nn.Module, directory: Path) -> bool:
    """Every rank calls it. Returns whether it wrote UNUSED."""
    unused = _readable(origin_of(network_of(model)))
    if has_unused := bool(broadcast_json(core, bool(unused))):
        write_export(core, directory, {UNUSED: unused}, lambda _: None)
    return has_unused


def saved_origin(directory: Path, recipe: Mapping[str, Any]) -> Origin | None:
    """Checkpoints of releases up to 0.2.0 have none."""
    if not (saved := recipe.get("origin")):
        return None
    origin = Origin(saved["files"], optional=saved["optional"], conversions=saved["conversions"])
    if saved["has_unused"]:
        _core.Checkpoint(directory).verify_attachments(UNUSED)
        origin.sources = [WeightFile(directory / UNUSED, stays_open=True)]
        origin.unused = dict(origin.sources[0].tensors())
    return origin


def add_base_files(folder: Path, base: _Files, destination: Path) -> None:
    """Adds what the export in `folder` lacks. It will replace the files in `destination`."""
    # The user may have saved a changed tokenizer or processor there already.
    places = [folder] if _is_another_model(folder, destination) else [folder, destination]
    has_tokenizer, has_processor = (
        any(any(place.glob(pattern)) for place in places for pattern in patterns)
        for patterns in (TOKENIZER, PROCESSOR)
    )
    unwanted: tuple[str, ...] = PROCESSOR * has_processor
    if has_tokenizer:
        own = {n: (folder / n).read_bytes() for n in TOKENIZER if (folder / n).is_file()}
        unwanted += TOKENIZER
        if not own or _vocabulary(base) not in (None, _vocabulary(own)):
            unwanted += VOCABULARY
        if not own or _template(base) != _template(own):
            unwanted += (PROCESSORS_TEMPLATE,)
    elif "added_tokens_decoder" in _json(base, "tokenizer_config.json"):
        # These are ignored now, and would override a tokenizer that is saved here later.
        unwanted += ("special_tokens_map.json", "added_tokens.json")
    wanted = (name for name in base if not any(fnmatch.fnmatch(name, p) for p in unwanted))
    write_files(folder, {name: base[name] for name in wanted if not (folder / name).exists()})


def write_files(folder: Path, files: _Files) -> None:
    """The names may come from a checkpoint."""
    for name, content in files.items():
        require_inside(name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def require_inside(name: str) -> None:
    parts = Path(name).parts
    if not parts or name.startswith("/") or ".." in parts or "\0" in name:
        raise _core.CheckpointError(f"The checkpoint names the file '{name}', outside the export.")


def _is_another_model(folder: Path, destination: Path) -> bool:
    files = [place / "config.json" for place in (folder, destination)]
    if not all(file.is_file() for file in files):
        return False
    new, old = (_json({"": file.read_bytes()}, "") for file in files)
    return any(new.get(key) != old.get(key) for key in ("model_type", "vocab_size"))


def _json(files: _Files, name: str) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(files[name]))
    return {}


def _vocabulary(files: _Files) -> Any:
    return _json(files, "tokenizer.json").get("model", {}).get("vocab")


def _template(files: _Files) -> Any:
    inline = _json(files, "tokenizer_config.json").get("chat_template")
    return files.get("chat_template.jinja", b"").decode(errors="replace") or inline
