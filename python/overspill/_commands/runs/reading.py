"""Opens the tokenizer and the data of a run, and makes the model stop where the data does."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.data import old_runs
from overspill._commands.data.batching import Reading
from overspill._commands.data.columns import Columns
from overspill._commands.data.corpus import Corpus
from overspill._commands.data.sequences import Sequences, Whole, sequences_of
from overspill._commands.data.sources import open_source
from overspill._commands.data.tokens import open_tokenizer
from overspill._commands.jobs.job import Job
from overspill._commands.runs.resume import Position, Resumption
from overspill._integrations.chats.template import read_template


def run_tokenizer(arguments: argparse.Namespace, checkpoint: Path | None) -> Any:
    trusted, optional = arguments.trust_remote_code, arguments.random_init
    try:
        return open_tokenizer(arguments.model, optional=optional, trust_remote_code=trusted)
    except _core.ConfigError:
        if not (checkpoint and (checkpoint / "tokenizer").is_dir()):
            raise
    _core.Checkpoint(checkpoint).verify_attachments("tokenizer/")
    return open_tokenizer(str(checkpoint / "tokenizer"), optional=False, trust_remote_code=trusted)


def read_data(
    job: Job, model: Any, tokenizer: Any, resumption: Resumption
) -> tuple[Sequences, Sequences | None]:
    arguments, position = job.arguments, resumption.position
    vocabulary = job.model_config.get_text_config().vocab_size
    columns = Columns(arguments.columns or ())
    _use_template(arguments.chat_template, tokenizer, position)

    def read(path: str | Path, splits: tuple[str, ...], packing: str, old: str | None) -> Sequences:
        source = open_source(Path(path), splits, out=arguments.out, release=old)
        reading = Reading(tokenizer, vocabulary, position.today, columns, old)
        corpus = Corpus(source, reading, arguments.out / "tokens")
        return sequences_of(corpus, arguments.seq_len, packing)

    old = position.release if position.release in old_runs.ENCODERS and not columns.chosen else None
    packing = "joined" if position.release == "0.1.0" else arguments.packing
    # The day makes other tokens only if the template prints it. Otherwise the kept ones are used.
    for day in resumption.possible_days():
        position.today = day
        data = read(arguments.data, ("train",), packing, old)
        summary = data.corpus.summary
        identity = f"{summary.fingerprint} {arguments.seq_len} {arguments.seed}"
        identity += f" {summary.rows_fingerprint}" * isinstance(data, Whole)
        if not resumption.checkpoint or position.data == identity:
            break
    else:
        raise _core.ConfigError(
            f"'{resumption.checkpoint}' was trained with other data, tokenizer, --columns, "
            "--chat-template, --seq-len or --seed, so its position in the data would mean nothing. "
            "Give the same, or export it and start a new run."
        )
    position.data = identity
    _stop_at(summary.stops, model)
    if not arguments.eval_data:
        return data, None
    try:  # Release 0.1.0 had no evaluation data.
        rules = old and "0.2.0"
        return data, read(arguments.eval_data, ("validation", "test"), arguments.packing, rules)
    except _core.ConfigError as error:
        raise _core.ConfigError(f"--eval-data: {error}") from error


def _use_template(path: Path | None, tokenizer: Any, position: Position) -> None:
    """A resumed run has the text of its template, so the file may be gone."""
    if path and tokenizer is None:
        raise _core.ConfigError("--chat-template needs a tokenizer. Save one beside the model.")
    if path and (path.exists() or not position.chat_template):
        position.chat_template = read_template(path, tokenizer)
    if position.chat_template and tokenizer is not None:
        tokenizer.chat_template = position.chat_template


def _stop_at(learned: list[int], model: Any) -> None:
    """A base model knows only the end of a text. Checkpoints and exports store this config."""
    if (config := getattr(model, "generation_config", None)) is None:
        return
    known = config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if added := [token for token in learned if token not in known]:
        config.eos_token_id = known + added
