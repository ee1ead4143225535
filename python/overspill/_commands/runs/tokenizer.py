"""Opens a run's tokenizer. A resumed run gets the one that it was trained with."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.data.tokens import open_tokenizer
from overspill._commands.jobs.options import TrainOptions
from overspill._commands.runs import old_runs
from overspill._commands.runs.resume import Position, Resumption


def run_tokenizer(options: TrainOptions, resumed: Resumption, warn: Callable[[str], None]) -> Any:
    """Compares with the saved tokenizer, since the fingerprint covers only tokens in the data."""
    trusted, position = options.trust_remote_code, resumed.position
    copy = _saved_copy(resumed.candidates, warn)

    def open_copy() -> Any:
        return open_tokenizer(str(copy), optional=False, trust_remote_code=trusted)

    optional = options.random_init
    try:
        given = open_tokenizer(options.model, optional=optional, trust_remote_code=trusted)
    except _core.ConfigError:
        if not copy:
            raise
        return open_copy()
    if not copy or not old_runs.checks_its_tokenizer(position.release):
        return given
    saved = open_copy()
    if given is not None and _essentials(given, position) == _essentials(saved, position):
        return given
    warn(f"The tokenizer of '{options.model}' has changed. The checkpoint's is used.")
    return saved


def _saved_copy(checkpoints: list[Path], warn: Callable[[str], None]) -> Path | None:
    """The folder of the newest undamaged copy of the tokenizer."""
    for checkpoint in checkpoints:
        try:
            _core.Checkpoint(checkpoint).verify_attachments("tokenizer/")
        except _core.CheckpointError as error:
            warn(f"{error} That copy of the tokenizer is not used.")
        else:
            return folder if (folder := checkpoint / "tokenizer").is_dir() else None
    return None


def _essentials(tokenizer: Any, position: Position) -> list[Any]:
    """The parts that decide the tokens. Saving and loading may change the others."""
    merges = tokenizer.is_fast and json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    template = position.chat_template or tokenizer.chat_template
    return [tokenizer.get_vocab(), tokenizer.special_tokens_map, merges, template]
