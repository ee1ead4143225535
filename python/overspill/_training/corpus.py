"""The tokens of all documents, end to end in a nameless file, and the batches cut from them."""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from overspill._core import ConfigError
from overspill._training.documents import documents
from overspill._training.tokens import NOT_LEARNED, encode

#: The label of a token that has no loss.
IGNORED = -100
_WIDTH = 4


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Corpus:
    def __init__(
        self, data: Path, tokenizer: Any, *, vocabulary: int, seq_len: int, seed: int, scratch: Path
    ) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._seq_len, self._seed = seq_len, seed
        digest = hashlib.sha256()
        for document in documents(data):
            ids = encode(document, tokenizer)
            if ids.size and (largest := int((ids % NOT_LEARNED).max())) >= vocabulary:
                raise ConfigError(
                    f"{document.where}: the tokenizer gives token {largest}, and the model has "
                    f"only {vocabulary}. Use the model's own tokenizer."
                )
            self._file.write(ids.tobytes())
            digest.update(ids.tobytes())
        self._file.flush()
        self.tokens = self._file.tell() // _WIDTH
        self.fingerprint = digest.hexdigest()
        if self.tokens < 2:
            raise ConfigError(f"'{data}' has no text to train on.")
        self.sequences = -(-(self.tokens - 1) // seq_len)

    def batch(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """Inputs and next tokens, from the endless stream of sequences that each epoch shuffles."""
        rows = np.full((count, self._seq_len + 1), NOT_LEARNED, np.int64)
        for row, number in zip(rows, range(first, first + count), strict=True):
            epoch, place = divmod(number, self.sequences)
            start = int(_order(self._seed, epoch, self.sequences)[place]) * self._seq_len
            stored = os.pread(self._file.fileno(), len(row) * _WIDTH, start * _WIDTH)
            row[: len(stored) // _WIDTH] = np.frombuffer(stored, np.uint32)
        tokens = torch.from_numpy(rows)
        return tokens[:, :-1] % NOT_LEARNED, tokens[:, 1:].masked_fill(
            tokens[:, 1:] >= NOT_LEARNED, IGNORED
        )
