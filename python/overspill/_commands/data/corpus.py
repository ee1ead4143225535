"""The tokens of all rows, end to end in a folder that is kept for the next start."""

from __future__ import annotations

import collections
import hashlib
import importlib.metadata
import json
import os
import shutil
import weakref
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from overspill._commands.data.batching import BatchEncoder, Reading, encode_all
from overspill._commands.data.sources import Source
from overspill._commands.data.tokens import NOT_LEARNED, Tokens
from overspill._core import ConfigError
from overspill._support.files import locked, writing
from overspill._support.progress import byte_progress

#: Raise this with any change to a row's tokens or mask, so that kept tokens are made again.
_VERSION = 4
#: The columns of `Encoded.rows`.
_ROW = np.dtype([("length", "<i8"), ("kind", "<i8"), ("first_learned", "<i8")])
_WIDTH = 4


def _key(source: Source, reading: Reading) -> str:
    """Names the folder by a hash of everything that the tokens depend on."""
    tokenizer, libraries = reading.tokenizer, ("overspill", "transformers", "tokenizers")
    facts = [_VERSION, source.identity, reading.vocabulary, reading.columns.chosen, reading.release]
    facts.append(list(map(importlib.metadata.version, libraries)))
    if tokenizer is not None:
        fast = tokenizer.is_fast and tokenizer.backend_tokenizer
        if fast:  # Calling the tokenizer resets these, which must not change the key.
            fast.no_truncation(), fast.no_padding()
        facts += [type(tokenizer), fast.to_str() if fast else sorted(tokenizer.get_vocab().items())]
        facts += [tokenizer.chat_template, tokenizer.special_tokens_map]
        facts += [tokenizer.split_special_tokens, tokenizer("a b")["input_ids"]]
    # A stream has no files that would show a change, so its tokens are kept only for the day.
    is_dated = source.is_streamed or "strftime_now" in str(tokenizer and tokenizer.chat_template)
    return hashlib.sha256(ascii(facts + [reading.today] * is_dated).encode()).hexdigest()[:32]


@dataclass
class Summary:
    #: A hash of the tokens with their mask. Checkpoints of every release store it.
    fingerprint: str
    #: A hash of the table of rows.
    rows_fingerprint: str
    tokens: int
    rows: int
    learned: int
    #: Rows by layout, and by remark.
    layouts: dict[str, int]
    remarks: dict[str, int]
    #: The learned tokens that end a text or a turn.
    stops: list[int]


class Corpus:
    """The first rank to get the lock tokenises, and the other ranks wait for it."""

    def __init__(self, source: Source, reading: Reading, root: Path) -> None:
        self.source, self.folder = source, root / _key(source, reading)
        with writing(root):
            root.mkdir(parents=True, exist_ok=True)
        # Ranks verify kept tokens in parallel. Under the lock, another may have made them since.
        kept = _kept(self.folder)
        with locked(root / "lock", wait=True):
            kept = kept or _kept(self.folder)
            self.was_kept = kept is not None
            self.summary = kept or _build(source, reading, self.folder)
            if self.summary.tokens < 2:
                raise ConfigError(f"'{source.name}' has no text to train on.")
            self.rows = np.memmap(self.folder / "rows", _ROW, "r")
            self._file = (self.folder / "tokens").open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def read(self, start: int, count: int) -> Tokens:
        """Returns fewer tokens at the end. A memory map would count as this process's memory."""
        return np.frombuffer(os.pread(self._file.fileno(), count * _WIDTH, start * _WIDTH), "<u4")


def remove_others(root: Path, used: list[Corpus]) -> None:
    """Deletes the kept tokens of data that has changed since."""
    for folder in set(root.glob("[0-9a-f]" * 32)) - {corpus.folder for corpus in used}:
        shutil.rmtree(folder, ignore_errors=True)


def _checksum(folder: Path) -> str:
    digests = []
    for name in ("tokens", "rows", "summary.json"):
        with (folder / name).open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)


def _kept(folder: Path) -> Summary | None:
    """Returns None if the folder is missing, unfinished or damaged."""
    with suppress(OSError, ValueError):
        if (folder / "checksum").read_text() == _checksum(folder):
            return Summary(**json.loads((folder / "summary.json").read_text()))
    return None


def _build(source: Source, reading: Reading, folder: Path) -> Summary:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with writing(folder):
            folder.mkdir()
        summary = _tokenise(source, reading, folder)
        with writing(folder / "summary.json"):
            (folder / "summary.json").write_text(json.dumps(asdict(summary)))
            (folder / "checksum").write_text(_checksum(folder))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return summary


def _tokenise(source: Source, reading: Reading, folder: Path) -> Summary:
    encoder = BatchEncoder(reading)
    digest, rows_digest, size = hashlib.sha256(), hashlib.sha256(), source.size
    layouts: collections.Counter[str] = collections.Counter()
    remarks: collections.Counter[str] = collections.Counter()
    stops: set[int] = set()
    tokens = rows = learned = 0
    with (
        writing(folder / "tokens"),
        (folder / "tokens").open("wb") as token_file,
        (folder / "rows").open("wb") as row_file,
        byte_progress("tokenising", shown=size > 0) as show,
        closing(encode_all(source.rows(folder, reading.columns), encoder)) as batches,
    ):
        for batch in batches:
            table = np.array(batch.rows, _ROW)
            token_file.write(batch.tokens.data)
            row_file.write(table.tobytes())
            digest.update((batch.tokens if batch.checked is None else batch.checked).data)
            rows_digest.update(table.tobytes())
            tokens, rows = tokens + len(batch.tokens), rows + len(table)
            learned += int(np.count_nonzero(batch.tokens < NOT_LEARNED))
            stops |= {stop for stop in encoder.stops if stop in batch.tokens}
            layouts += batch.layouts
            remarks += batch.remarks
            show(min(batch.offset, size), size)
    fingerprints = digest.hexdigest(), rows_digest.hexdigest()
    return Summary(
        *fingerprints, tokens, rows, learned, dict(layouts), dict(remarks), sorted(stops)
    )
