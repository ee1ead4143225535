"""Tokenises rows in batches on all cores, and gives the results in the rows' order."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import itertools
import multiprocessing
import os
import signal
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from overspill._commands.data import old_runs
from overspill._commands.data.columns import Columns
from overspill._commands.data.formats import Row
from overspill._commands.data.layouts import Text, document_of
from overspill._commands.data.tokens import NOT_LEARNED, Encoder, Tokens
from overspill._core import ConfigError
from overspill._integrations.chats.chat import RowError
from overspill._support.children import die_with_parent

_BATCH_CHARACTERS = 1 << 17
#: One process reads the files, and cannot feed more than this many.
_MOST_WORKERS = 64


class Kind(enum.IntEnum):
    #: A chat, a completion or ready tokens.
    EXAMPLE = 0
    TEXT_ROW = 1
    TEXT_FILE = 2
    #: A later piece of a text file.
    MORE = 3


@dataclass
class Reading:
    """Everything besides the source that decides its tokens."""

    tokenizer: Any
    vocabulary: int
    #: The date that chat templates print.
    today: str
    columns: Columns = field(default_factory=Columns)
    #: Set for a run that an earlier release began, whose way of reading rows then applies.
    release: str | None = None


@dataclass
class Encoded:
    """The tokens of one batch of rows."""

    tokens: Tokens
    #: The tokens to use for the data's checksum, if they differ from `tokens`.
    checked: Tokens | None = None
    #: For each row: its length, its `Kind`, and the index of its first target that is learned.
    rows: list[tuple[int, int, int]] = field(default_factory=list)
    layouts: collections.Counter[str] = field(default_factory=collections.Counter)
    remarks: collections.Counter[str] = field(default_factory=collections.Counter)
    #: Bytes of the source that are done.
    offset: int = 0


class BatchEncoder:
    def __init__(self, reading: Reading) -> None:
        tokenizer, self._vocabulary = reading.tokenizer, reading.vocabulary
        self._encoder = Encoder(tokenizer, reading.today)
        self._document_of = functools.partial(
            document_of,
            columns=reading.columns,
            has_template=bool(tokenizer and tokenizer.chat_template),
        )
        old = old_runs.ENCODERS.get(reading.release)
        self._old = old(tokenizer, reading.today) if old else None
        self.stops = self._encoder.stops

    def __call__(self, rows: list[Row]) -> Encoded:
        try:
            return self._encode(rows)
        except RowError as error:
            if len(rows) == 1:
                raise ConfigError(f"{rows[0].where}: {error}") from error
            for row in rows:  # Find the first wrong row, to name its place.
                self([row])
            raise

    def _encode(self, rows: list[Row]) -> Encoded:
        result = Encoded(np.empty(0, np.uint32), offset=rows[-1].offset)
        values = [row.value for row in rows]
        if self._old:
            parts, old_parts, layouts, said = zip(*map(self._old.encode, values), strict=True)
            result.checked = np.concatenate(old_parts)
        else:
            documents, layouts, on_rows = zip(*map(self._document_of, values), strict=True)
            parts, on_tokens = zip(*self._encoder.encode(list(documents)), strict=True)
            said = tuple(map(set.union, on_rows, on_tokens))
        result.tokens = np.concatenate(parts)
        self._require_known(result.tokens)
        for value, tokens, layout, remarks in zip(values, parts, layouts, said, strict=True):
            kind = Kind.TEXT_ROW if layout == "text" else Kind.EXAMPLE
            if isinstance(value, Text):
                kind = Kind.TEXT_FILE if value.first else Kind.MORE
            learned = np.append(tokens[1:] < NOT_LEARNED, True)
            result.rows.append((len(tokens), int(kind), 1 + int(learned.argmax())))
            result.layouts[layout] += kind != Kind.MORE
            result.remarks.update(remarks)
        return result

    def _require_known(self, tokens: Tokens) -> None:
        if (largest := int((tokens & (NOT_LEARNED - 1)).max(initial=0))) >= self._vocabulary:
            raise RowError(
                f"the row has token {largest}, and the model has only {self._vocabulary}. Use the "
                "model's own tokenizer."
            )


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, size = [], 0
    try:
        for row in rows:
            batch.append(row)
            if (size := size + row.size + 64) >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    except ConfigError:
        if batch:  # An earlier row may be wrong too, and that is the error to show.
            yield batch
        raise
    if batch:
        yield batch


#: A worker's encoder. It is inherited by fork, since pickling a tokenizer is slow or impossible.
_encoders: list[BatchEncoder] = []


def _start_worker(encoder: BatchEncoder) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()  # Otherwise the garbage collector would copy the parent's pages.
    _encoders.append(encoder)


def _encode(rows: list[Row]) -> Encoded:
    return _encoders[0](rows)


def encode_all(rows: Iterator[Row], encoder: BatchEncoder) -> Generator[Encoded, None, None]:
    """Uses processes, since chat templates run in Python and would hold the GIL in threads."""
    batches = _batches(rows)
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    # This process encodes the first batch, so small data starts no workers.
    yield from map(encoder, itertools.islice(batches, 1 if workers > 1 else None))
    context = multiprocessing.get_context("fork")
    waiting: collections.deque[Future[Encoded]] = collections.deque()
    with ProcessPoolExecutor(workers, context, _start_worker, (encoder,)) as pool:
        for batch in batches:
            waiting.append(pool.submit(_encode, batch))
            # A very long row is in flight alone, so that memory does not grow with the cores.
            in_flight = 0 if batch[-1].size > _BATCH_CHARACTERS * _MOST_WORKERS else 2 * workers
            while len(waiting) > in_flight:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
