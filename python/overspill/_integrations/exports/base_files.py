"""Completes an export, of a live model or of a checkpoint, with what only its base has."""

from __future__ import annotations

import fnmatch
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._integrations.loading import companions
from overspill._integrations.loading.companions import PROCESSOR, TOKENIZER, files_in
from overspill._integrations.loading.origin import Origin
from overspill._library.api.files import WEIGHTS
from overspill._library.api.weights import dtype_to_write, write_export

_Files = Mapping[str, bytes]


def write_with_base(
    core: _core.Engine | None,
    directory: Path,
    files: dict[str, dict[str, Tensor]],
    add_files: Callable[[Path], object],
    origin: Origin,
    dtype: torch.dtype | None,
    progress: Callable[[int, int], None] | None = None,
    *,
    owns_folder: bool = False,
) -> int:
    """As `write_export`, and adds the base's unused tensors and companions.

    A tokenizer or processor that is in `directory` already is kept, unless `owns_folder` is set.
    """
    if WEIGHTS in files:  # An adapter needs no unused tensors: it is loaded onto the base.
        weights = dict(files[WEIGHTS])
        for key, tensor in origin.readable_unused().items():
            weights.setdefault(key, tensor.to(dtype_to_write(tensor.dtype, dtype)))
        files = files | {WEIGHTS: weights}

    def add_all_files(folder: Path) -> None:
        add_files(folder)
        _add_companions(folder, origin.files, folder if owns_folder else directory)

    return write_export(core, directory, files, add_all_files, progress)


def _add_companions(folder: Path, base: _Files, destination: Path) -> None:
    """Adds the base's files that the draft in `folder` lacks. It later moves to `destination`."""
    places = [folder] if _is_another_model(folder, destination, base) else [folder, destination]
    has_tokenizer, has_processor = (
        any(any(place.glob(pattern)) for place in places for pattern in patterns)
        for patterns in (TOKENIZER, PROCESSOR)
    )
    unwanted: tuple[str, ...] = PROCESSOR * has_processor
    if has_tokenizer:
        own = files_in(folder, TOKENIZER)
        unwanted += TOKENIZER
        # The base's older forms of the vocabulary and template stay only if they still agree.
        if not own or _vocabulary(base) not in (None, _vocabulary(own)):
            unwanted += companions.VOCABULARY
        if not own or _template(base) != _template(own):
            unwanted += (companions.PROCESSORS_TEMPLATE,)
    elif "added_tokens_decoder" in _json(base, "tokenizer_config.json"):
        # The base's tokenizer ignores these, but they would override one that is saved later.
        unwanted += ("special_tokens_map.json", "added_tokens.json")
    wanted = (name for name in base if not any(_matches(name, pattern) for pattern in unwanted))
    write_files(folder, {name: base[name] for name in wanted if not (folder / name).exists()})


def write_files(folder: Path, files: _Files) -> None:
    for name, content in files.items():
        require_inside(name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def require_inside(name: str) -> None:
    """A checkpoint may come from anyone, and must not make an export write elsewhere."""
    parts = Path(name).parts
    if not parts or name.startswith("/") or ".." in parts or "\0" in name:
        raise _core.CheckpointError(f"The checkpoint names the file '{name}', outside the export.")


def _matches(name: str, pattern: str) -> bool:
    """As in a glob, `*` does not reach into folders, such as that of a second tokenizer."""
    return name.count("/") == pattern.count("/") and fnmatch.fnmatch(name, pattern)


def _is_another_model(folder: Path, destination: Path, base: _Files) -> bool:
    """Whether `destination` holds an earlier export whose tokenizer does not fit this model."""
    old_files = files_in(destination, ["config.json", "tokenizer.json"])
    old = _json(old_files, "config.json")
    new = _json(files_in(folder, ["config.json"]), "config.json")
    if not (new and old):
        return False
    # Tokens that the user has added change the vocab_size, but not the tokenizer's vocabulary.
    is_extended = _vocabulary(base) and _vocabulary(base) == _vocabulary(old_files)
    resized = new.get("vocab_size") != old.get("vocab_size")
    return new.get("model_type") != old.get("model_type") or (resized and not is_extended)


def _json(files: _Files, name: str) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(files[name]))
    return {}


def _vocabulary(files: _Files) -> Any:
    return _json(files, "tokenizer.json").get("model", {}).get("vocab")


def _template(files: _Files) -> Any:
    inline = _json(files, "tokenizer_config.json").get("chat_template")
    return files.get("chat_template.jinja", b"").decode(errors="replace") or inline
