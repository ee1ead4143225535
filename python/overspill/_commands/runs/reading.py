"""Opens the data of a run, and makes the model stop where the data does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.data.batching import Reading
from overspill._commands.data.columns import Columns
from overspill._commands.data.corpus import Corpus
from overspill._commands.data.sequences import Sequences, Whole, sequences_of
from overspill._commands.data.sources import open_source
from overspill._commands.jobs.job import Job
from overspill._commands.jobs.options import TrainOptions
from overspill._commands.runs import old_runs
from overspill._commands.runs.resume import Position, Resumption
from overspill._integrations.chats.template import read_template


def read_data(
    job: Job[TrainOptions], model: Any, tokenizer: Any, resumption: Resumption
) -> tuple[Sequences, Sequences | None]:
    options, position = job.options, resumption.position
    vocabulary = job.model_config.get_text_config().vocab_size
    columns = Columns(options.columns or ())
    _use_template(options.chat_template, tokenizer, position)

    def read(path: str | Path, splits: tuple[str, ...], packing: str, old: str | None) -> Sequences:
        source = open_source(Path(path), splits, out=options.out, release=old)
        reading = Reading(tokenizer, vocabulary, position.today, columns, old)
        corpus = Corpus(source, reading, options.out / "tokens")
        return sequences_of(corpus, options.seq_len, packing)

    old = position.release if position.release in old_runs.RELEASES and not columns.chosen else None
    packing = old_runs.packing(position.release, options.packing)
    # Another day changes the tokens only if the template prints it. Otherwise the cache is used.
    for day in resumption.possible_days():
        position.today = day
        data = read(options.data, ("train",), packing, old)
        summary = data.corpus.summary
        identity = f"{summary.fingerprint} {options.seq_len} {options.seed}"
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
    if not options.eval_data:
        return data, None
    try:  # Release 0.1.0 had no evaluation data.
        rules = old and "0.2.0"
        return data, read(options.eval_data, ("validation", "test"), options.packing, rules)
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
    """Adds the data's stop tokens to the generation config, which checkpoints and exports keep."""
    if (config := getattr(model, "generation_config", None)) is None:
        return
    known = config.eos_token_id
    known = [known] if isinstance(known, int) else list(known or ())
    if added := [token for token in learned if token not in known]:
        config.eos_token_id = known + added
