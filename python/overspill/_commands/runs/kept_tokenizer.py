"""Gives a resumed run the tokenizer that it was trained with."""

from __future__ import annotations

import argparse
import json
import logging
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.data.tokens import open_tokenizer
from overspill._commands.runs.reading import run_tokenizer
from overspill._commands.runs.resume import Position, Resumption


def kept_tokenizer(arguments: argparse.Namespace, resumption: Resumption, *, say: bool) -> Any:
    """The data's fingerprint shows only changes that its tokens meet. The export has the rest."""

    def warn(text: str) -> None:
        if say:
            logging.getLogger("overspill").warning(text)

    sound: Path | None = None
    for checkpoint in resumption.candidates:
        try:
            _core.Checkpoint(checkpoint).verify_attachments("tokenizer/")
        except _core.CheckpointError as error:
            warn(f"{error} That copy of the tokenizer is not used.")
        else:
            sound = checkpoint
            break
    given, position = run_tokenizer(arguments, sound), resumption.position
    # The checkpoints of earlier releases have no checksums for it, so theirs may be the wrong one.
    if not (sound and (sound / "tokenizer").is_dir()) or position.release in ("0.1.0", "0.2.0"):
        return given
    trusted = arguments.trust_remote_code
    saved = open_tokenizer(str(sound / "tokenizer"), optional=False, trust_remote_code=trusted)
    if given is not None and _essence(given, position) == _essence(saved, position):
        return given
    warn(f"The tokenizer of '{arguments.model}' has changed. The checkpoint's is used.")
    return saved


def _essence(tokenizer: Any, position: Position) -> list[Any]:
    """Without what saving and loading may change."""
    merges = tokenizer.is_fast and json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    template = position.chat_template or tokenizer.chat_template
    return [tokenizer.get_vocab(), tokenizer.special_tokens_map, merges, template]
