"""Opens the tokenizer and the data of a run."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._data.corpus import Corpus, Reading
from overspill._data.sequences import Sequences, Whole, sequences_of
from overspill._data.sources import open_source
from overspill._data.tokens import open_tokenizer
from overspill._training.job import Job
from overspill._training.resume import Resumption


def run_tokenizer(arguments: argparse.Namespace, checkpoint: Path | None) -> Any:
    trusted, optional = arguments.trust_remote_code, arguments.random_init
    try:
        return open_tokenizer(arguments.model, optional=optional, trust_remote_code=trusted)
    except _core.ConfigError:
        if not (checkpoint and (checkpoint / "tokenizer").is_dir()):
            raise
    return open_tokenizer(str(checkpoint / "tokenizer"), optional=False, trust_remote_code=trusted)


def read_data(
    job: Job, model: Any, tokenizer: Any, resumption: Resumption
) -> tuple[Sequences, Sequences | None]:
    arguments, position = job.arguments, resumption.position
    vocabulary = job.model_config.get_text_config().vocab_size

    def read(path: str | Path, splits: tuple[str, ...], packing: str, *, old: bool) -> Sequences:
        source = open_source(Path(path), splits, out=arguments.out, as_release_1=old)
        reading = Reading(tokenizer, vocabulary, position.today, as_release_1=old)
        corpus = Corpus(source, reading, arguments.out / "tokens")
        return sequences_of(corpus, arguments.seq_len, packing)

    old = position.began_in_release_1
    # The day makes other tokens only if the template prints it. Otherwise the kept ones are used.
    for day in resumption.possible_days():
        position.today = day
        data = read(arguments.data, ("train",), "joined" if old else arguments.packing, old=old)
        summary = data.corpus.summary
        identity = f"{summary.fingerprint} {arguments.seq_len} {arguments.seed}"
        identity += f" {summary.rows_fingerprint}" * isinstance(data, Whole)
        if not resumption.checkpoint or position.data == identity:
            break
    else:
        raise _core.ConfigError(
            f"'{resumption.checkpoint}' was trained with other data, tokenizer, --seq-len or "
            "--seed, so its position in the data would mean nothing. Give the same, or export it "
            "and start a new run."
        )
    position.data = identity
    if not arguments.eval_data:
        return data, None
    try:
        return data, read(arguments.eval_data, ("validation", "test"), arguments.packing, old=False)
    except _core.ConfigError as error:
        raise _core.ConfigError(f"--eval-data: {error}") from error
