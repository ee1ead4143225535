"""Opens a data set on the hub. A slice is streamed, so that only its own rows are fetched."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from overspill._core import ConfigError
from overspill._support.progress import progress_bar

NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([\w.+-]+))?(?:@(.+))?", re.ASCII)

_BATCH = 64


@contextmanager
def _datasets(name: str) -> Iterator[Any]:
    """Yields the `datasets` module, and turns its errors into ours."""
    try:
        import datasets
    except ImportError as error:
        raise ConfigError(
            f"There is no data at '{name}'. To look for it on the hub, run pip install "
            "'overspill[hub]'."
        ) from error
    try:
        yield datasets
    except Exception as error:  # The network, the hub and the files raise many types.
        raise ConfigError(
            f"There is no data at '{name}', and the hub gave none: {str(error).rstrip('.')}. Give "
            "a file, a folder, or NAME[:SUBSET][@SPLIT]."
        ) from error


def is_slice(name: str) -> bool:
    return "[" in name


def download(name: str, splits: tuple[str, ...]) -> tuple[str, Any]:
    """Returns the full name and the data set. The split defaults to the first of `splits` found."""
    repository, subset, split = NAME.findall(name)[0]
    with _datasets(name) as datasets:
        found = datasets.load_dataset(repository, subset or None, split=split or None)
    if split:
        return name, found
    if (split := next((each for each in splits if each in found), None)) is None:
        raise ConfigError(
            f"'{name}' has the splits {', '.join(found)}. Choose one, as in "
            f"{name}@{next(iter(found))}."
        )
    return f"{name}@{split}", found[split]


def batches_of(dataset: Any) -> Iterator[Any]:
    """Yields Arrow tables."""
    yield from dataset.with_format("arrow").iter(_BATCH)


def stream(name: str) -> Iterator[Any]:
    """Yields the batches of a slice. `datasets` alone would first download every split."""
    repository, subset, spec = NAME.findall(name)[0]
    with _datasets(name) as datasets:
        splits = datasets.load_dataset(repository, subset or None, split=None, streaming=True)
        for part in spec.split("+"):
            split = part.strip().partition("[")[0].partition("(")[0]
            if split not in splits:
                raise ValueError(f"it has only the splits {', '.join(splits)}")
            rows = splits[split]
            count = _count(rows, split) if re.search(r"%|[\[:]-", part) else sys.maxsize
            (span,) = datasets.ReadInstruction.from_spec(part.strip()).to_absolute({split: count})
            yield from _between(rows, span.from_, span.to)


def _between(rows: Any, start: int, stop: int) -> Iterator[Any]:
    at = 0
    with progress_bar("fetching row", stop, shown=stop < sys.maxsize) as show:
        for batch in batches_of(rows):
            if len(wanted := batch[max(0, start - at) : min(len(batch), stop - at)]):
                yield wanted
            at = min(at + len(batch), stop)
            show(at, "")
            if at == stop:
                return


def _count(rows: Any, split: str) -> int:
    """Counts a split's rows. If the data set's card lacks the number, this reads them all."""
    info = (rows.info.splits or {}).get(split)
    return int((info and info.num_examples) or sum(map(len, batches_of(rows))))
