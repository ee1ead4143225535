"""The files that lie beside an export's tensors: writing them, and those of earlier exports."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

WEIGHTS = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
_TOKENIZER_PARTS = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)


def failure_in(folder: Path, error: Exception) -> str:
    """The file and the cause, in one line. The error of a failed write names no file."""
    file = getattr(error, "filename2", None) or getattr(error, "filename", None)
    if file is None:
        with suppress(OSError, ValueError):
            written = (path for path in folder.rglob("*") if path.is_file())
            file = max(written, key=lambda path: (_is_cut(path), path.stat().st_mtime_ns))
    cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
    line = f"'{os.path.basename(file)}': {cause}" if isinstance(file, str | Path) else cause
    return line.rstrip(".").encode(errors="backslashreplace").decode()


def _is_cut(file: Path) -> bool:
    """Whether a write to it was cut short. Timestamps are too coarse to show the last write."""
    if file.suffix != ".json":
        return file.stat().st_size == 0
    try:
        json.loads(file.read_bytes())
    except ValueError:
        return True
    return False


def retire_earlier_export(directory: Path, files: Collection[str]) -> None:
    """Renames the files of an earlier export that a loader would mix with the new `files`."""
    # Adapters with names have folders of their own, and a checkpoint's files are no export.
    if {WEIGHTS, ADAPTER_WEIGHTS, DIFFUSERS_WEIGHTS}.isdisjoint(files):
        return
    config = directory / "config.json"
    if not config.exists():
        return
    if ADAPTER_WEIGHTS not in files:
        if (directory / ADAPTER_CONFIG).exists():  # These weights may hold that adapter already.
            _set_aside(directory / ADAPTER_CONFIG, "adapter, which transformers would add")
        if DIFFUSERS_WEIGHTS in files:  # diffusers prefers an index to a single file.
            shards = directory.glob(DIFFUSERS_WEIGHTS.replace(".", "-*-of-*."))
            for file in (directory / f"{DIFFUSERS_WEIGHTS}.index.json", *shards):
                file.unlink(missing_ok=True)
        return
    base = json.loads((directory / ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
    is_base = base and os.path.isdir(base) and directory.samefile(base)
    if any(directory.glob("model*.safetensors")) and not is_base:
        _set_aside(config, "model, which transformers would take for the adapter's base")


def retire_earlier_tokenizer(directory: Path, written: Collection[Path]) -> None:
    """A tokenizer or processor is loaded from all of its files, whichever export wrote them."""
    if Path("tokenizer_config.json") in written:
        for pattern in _TOKENIZER_PARTS:
            for file in directory.glob(pattern):
                if file.relative_to(directory) not in written:
                    _set_aside(file, "tokenizer, which transformers would mix with this one")
    processor = {file.relative_to(directory) for file in directory.glob("*processor_config.json")}
    if not processor.isdisjoint(written):
        for file in processor.difference(written):
            _set_aside(directory / file, "processor, which transformers would mix with this one")


def _set_aside(config: Path, what: str) -> None:
    config.replace(f"{config}.earlier")
    logging.getLogger("overspill").warning(
        "'%s' holds an earlier %s. Its %s is now %s.earlier.",
        config.parent,
        what,
        config.name,
        config.name,
    )
