"""Makes sequences of a corpus, by joining its rows or packing them whole, and batches of those."""

from __future__ import annotations

import abc
import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from overspill._commands.data.batching import Kind
from overspill._commands.data.corpus import Corpus
from overspill._commands.data.layouts import IGNORED
from overspill._commands.data.tokens import NOT_LEARNED, Tokens
from overspill._core import ConfigError

Numbers = NDArray[np.int64]

#: Rows that are packed together. More would fill sequences no better, and sort them by length.
_PACKED_AT_ONCE = 4096
_COUNTED_AT_ONCE = 1 << 20
#: Batches are padded to a power of two, or to one and a half times one, and at least to this.
_SHORTEST_PADDED = 64


@dataclass
class Batch:
    inputs: Tensor
    #: For each input the next token, or `IGNORED`.
    targets: Tensor
    #: Positions restart at 0 with each row. None if no sequence has several rows.
    positions: Tensor | None = None
    #: False for padding. None if there is none.
    real: Tensor | None = None

    @property
    def tokens(self) -> int:
        return self.inputs.numel() if self.real is None else int(self.real.sum())

    @property
    def learned(self) -> int:
        return int((self.targets != IGNORED).sum())


def batch_of(sequences: Sequence[Sequence[Tokens]], least_length: int = 2) -> Batch:
    """Each sequence is a list of rows. Padding extends the last row, and causality hides it."""
    lengths = [sum(map(len, rows)) for rows in sequences]
    shape = len(sequences), max(least_length, *lengths)
    tokens = np.full(shape, NOT_LEARNED, np.int64)
    positions = np.tile(np.arange(shape[1]), (shape[0], 1))
    for number, rows in enumerate(sequences):
        at = 0
        for row in rows:
            tokens[number, at : at + len(row)] = row
            tokens[number, at] |= NOT_LEARNED  # A row's first token is no target.
            at += len(row)
        if len(rows) > 1:
            sizes = [*map(len, rows[:-1]), shape[1] - at + len(rows[-1])]
            positions[number] = np.concatenate(list(map(np.arange, sizes)))
    packed = any(len(rows) > 1 for rows in sequences)
    following = np.pad(tokens[:, 1:], ((0, 0), (0, 1)), constant_values=NOT_LEARNED)
    return _batch(tokens, following, positions if packed else None, lengths)


def _batch(tokens: Numbers, next_: Numbers, positions: Numbers | None, lengths: list[int]) -> Batch:
    real = torch.arange(tokens.shape[1]) < torch.tensor(lengths).unsqueeze(1)
    return Batch(
        torch.from_numpy(tokens % NOT_LEARNED),
        torch.from_numpy(np.where(next_ < NOT_LEARNED, next_, IGNORED)),
        None if positions is None else torch.from_numpy(positions),
        None if real.all() else real,
    )


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> Numbers:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Sequences(abc.ABC):
    corpus: Corpus
    count: int
    #: These two count one epoch.
    tokens: int
    learned: int
    #: Rows that lost their end, and rows with nothing to learn.
    cut = left_out = 0

    @abc.abstractmethod
    def batch(self, numbers: Sequence[int]) -> Batch:
        """With no numbers, the batch is all padding, so that a rank can keep in step."""

    def shuffled(self, seed: int, first: int, count: int) -> list[int]:
        """Numbers `count` sequences of an endless stream, in which each epoch has its own order."""
        places = (divmod(number, self.count) for number in range(first, first + count))
        return [int(_order(seed, epoch, self.count)[place]) for epoch, place in places]

    def _require_something_to_learn(self, remedy: str) -> None:
        if not self.learned:
            raise ConfigError(f"'{self.corpus.source.name}' has nothing to learn. {remedy}")


class Joined(Sequences):
    """Joins all rows and cuts anywhere. A sequence's last target is the next one's first input."""

    def __init__(self, corpus: Corpus, seq_len: int) -> None:
        self.corpus, self._seq_len, self.tokens = corpus, seq_len, corpus.summary.tokens
        self.count = -(-(self.tokens - 1) // seq_len)
        self.learned = corpus.summary.learned - int(corpus.read(0, 1)[0] < NOT_LEARNED)
        self._require_something_to_learn("Check its weights and labels.")

    def batch(self, numbers: Sequence[int]) -> Batch:
        if not numbers:
            return batch_of([[]])
        tokens, lengths = np.full((len(numbers), self._seq_len + 1), NOT_LEARNED, np.int64), []
        for row, number in zip(tokens, numbers, strict=True):
            stored = self.corpus.read(number * self._seq_len, len(row))
            row[: len(stored)] = stored
            lengths.append(len(stored) - 1)
        return _batch(tokens[:, :-1], tokens[:, 1:], None, lengths)


class Whole(Sequences):
    """Keeps rows from attending to each other. A long row is cut, and a text file is split."""

    def __init__(self, corpus: Corpus, seq_len: int, *, splits_text_rows: bool) -> None:
        self.corpus, self._seq_len = corpus, seq_len
        is_first = corpus.rows["kind"] != Kind.MORE  # The pieces of a text file make one row.
        stored, sizes = corpus.rows[is_first], corpus.rows["length"]
        starts = (np.cumsum(sizes) - sizes)[is_first]
        lengths = np.diff(starts, append=corpus.summary.tokens)
        splits = stored["kind"] >= (Kind.TEXT_ROW if splits_text_rows else Kind.TEXT_FILE)
        useful = stored["first_learned"] < np.minimum(lengths, seq_len)
        self.cut = int((useful & ~splits & (lengths > seq_len)).sum())
        self.left_out = int((~useful).sum())
        # A piece starts with the last token of the one before, so that every token is a target.
        stride = max(1, seq_len - 1)
        pieces = useful * np.where(splits, -((1 - lengths) // stride), 1)
        row = np.repeat(np.arange(len(pieces)), pieces)
        skipped = (np.arange(len(row)) - (np.cumsum(pieces) - pieces)[row]) * stride
        self._starts: Numbers = starts[row] + skipped
        self._lengths: Numbers = np.minimum(lengths[row] - skipped, seq_len)
        self.tokens, self.learned = int(self._lengths.sum()), self._count_learned()
        self._require_something_to_learn(
            f"No row has a learned token among its first {seq_len}. Raise --seq-len, or check the "
            "weights and labels."
        )
        #: Sequence n has the rows `_members[_bounds[n] : _bounds[n + 1]]`. One, until `pack`.
        self._members: Numbers = np.arange(len(row))
        self._bounds: Numbers = np.arange(len(row) + 1)
        self.count, self._flat = len(row), False
        self._padded_lengths: list[int] = []

    def pack(self, seed: int, *, flat: bool) -> None:
        """Puts rows together by best fit. With `flat`, a batch is one long sequence."""
        shuffled = np.random.default_rng(seed).permutation(len(self._lengths))
        sequence_of, self.count = np.empty_like(shuffled), 0
        for rows in np.array_split(shuffled, -(-len(shuffled) // _PACKED_AT_ONCE)):
            rows = rows[np.argsort(-self._lengths[rows], kind="stable")]
            free: list[tuple[int, int]] = []  # Each sequence's free space and number, sorted.
            for row, length in zip(rows.tolist(), self._lengths[rows].tolist(), strict=True):
                if (place := bisect.bisect_left(free, (length, 0))) == len(free):
                    free.append((self._seq_len, self.count))
                    self.count += 1
                space, sequence_of[row] = free.pop(place)
                bisect.insort(free, (space - length, int(sequence_of[row])))
        self._members = np.argsort(sequence_of, kind="stable")
        self._bounds = np.append(0, np.cumsum(np.bincount(sequence_of)))
        self._flat = flat

    def pad(self, also: float) -> None:
        """Pads batches to a few lengths, and `also` to that, since GPUs plan for each shape."""
        doubled = (_SHORTEST_PADDED << n for n in range(self._seq_len.bit_length()))
        lengths = {also, *(length for power in doubled for length in (power, power * 3 // 2))}
        self._padded_lengths = sorted({int(min(length, self._seq_len)) for length in lengths})

    def batch(self, numbers: Sequence[int]) -> Batch:
        members = (self._members[self._bounds[n] : self._bounds[n + 1]] for n in numbers)
        sequences = [list(map(self.row, rows)) for rows in members]
        if self._flat or not sequences:
            return batch_of([[row for rows in sequences for row in rows]])
        longest = max(sum(map(len, rows)) for rows in sequences)
        return batch_of(
            sequences, max(2, next((n for n in self._padded_lengths if n >= longest), 0))
        )

    def row(self, number: int) -> Tokens:
        return self.corpus.read(int(self._starts[number]), int(self._lengths[number]))

    def _count_learned(self) -> int:
        """Goes through the file once. The rows are in order, and their targets do not overlap."""
        firsts, ends, total = self._starts + 1, self._starts + self._lengths, 0
        for start in range(0, self.corpus.summary.tokens, _COUNTED_AT_ONCE):
            learned = self.corpus.read(start, _COUNTED_AT_ONCE) < NOT_LEARNED
            before = np.append(0, np.cumsum(learned, dtype=np.int32))
            rows = slice(
                np.searchsorted(ends, start), np.searchsorted(firsts, start + len(learned))
            )
            low, high = (np.clip(edge[rows] - start, 0, len(learned)) for edge in (firsts, ends))
            total += int((before[high] - before[low]).sum())
        return total


def sequences_of(corpus: Corpus, seq_len: int, packing: str) -> Sequences:
    only_text = set(corpus.summary.layouts) == {"text"}
    if packing == "joined" or (packing == "auto" and only_text):
        return Joined(corpus, seq_len)
    return Whole(corpus, seq_len, splits_text_rows=packing == "auto")
