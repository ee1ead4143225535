"""Guesses the length of the batches that transformers' Trainer will make."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sized
from typing import Any

_SAMPLED_ROWS = 256


def padded_length(dataset: Any, batch_size: int, limit: int | None) -> int | None:
    """The mean padded length of a batch, at most `limit`. If no row can be read, it is `limit`."""
    lengths = _lengths(dataset)
    if not lengths:
        return limit
    longest = [max(lengths[i : i + batch_size]) for i in range(0, len(lengths), batch_size)]
    mean = max(1, round(statistics.fmean(longest)))
    return min(mean, limit or mean)


def _lengths(dataset: Any) -> list[int]:
    """Reads only stored rows. A dataset's own code might be slow, or draw random numbers."""
    if hasattr(dataset, "with_format") and isinstance(dataset, Sized):
        if "input_ids" not in getattr(dataset, "column_names", ()):
            return []
        dataset = dataset.with_format(None, columns=["input_ids"])  # type: ignore[attr-defined]
    elif type(dataset) not in (list, tuple):
        return []
    rows = (dataset[i] for i in range(0, len(dataset), len(dataset) // _SAMPLED_ROWS + 1))
    ids = (row.get("input_ids") for row in rows if isinstance(row, Mapping))
    return [len(each) for each in ids if isinstance(each, Sized)]
