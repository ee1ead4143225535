"""What `--data` names: a file, a folder of them, or a data set on the hub."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from overspill._commands.data import hub, old_runs
from overspill._commands.data.columns import Columns, lowered
from overspill._commands.data.formats import READERS, Row, Wanted, arrow_rows, format_of
from overspill._core import ConfigError

_NAMED_AT_MOST = 20
#: What a run writes in its folder.
_OUTPUTS = (
    *("model", "metrics.jsonl", "checkpoints", "tokens"),
    *("tensorboard", "wandb", "suspect", "damaged"),
)


@dataclass
class Source:
    name: str
    #: For a data set on the hub, these are the files of its local copy.
    files: list[Path]
    passed_over: list[str] = field(default_factory=list)
    dataset: Any = None
    #: Whether it is a slice on the hub, which has no files here.
    is_streamed: bool = False
    #: Set for a run that an earlier release began: the columns which that release read.
    wanted: Wanted | None = None

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def identity(self) -> object:
        """Changes whenever a file does, even if the file's size and date are restored."""
        states = [(os.path.abspath(file), file.stat()) for file in self.files]
        return self.name, [(f, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in states]

    def rows(self, scratch: Path, columns: Columns) -> Iterator[Row]:
        unseen = set(columns.chosen.values()) - {""}
        for row in self._rows(self.wanted or Wanted(columns.names), scratch):
            if unseen:
                unseen -= lowered(row.value).keys()
            yield row
        if unseen:
            raise ConfigError(f"No row of '{self.name}' has '{min(unseen)}'. Check --columns.")

    def _rows(self, wanted: Wanted, scratch: Path) -> Iterator[Row]:
        if self.is_streamed:
            yield from arrow_rows(self.name, hub.stream(self.name), wanted, 1, 0)
            return
        if self.dataset is not None:
            batches = hub.batches_of(self.dataset)
            yield from arrow_rows(self.name, batches, wanted, len(self.dataset), self.size)
            return
        done = 0
        for file in self.files:
            for where, value, size, offset in READERS[str(format_of(file))](file, wanted, scratch):
                yield Row(where, value, size, done + offset)
            done += file.stat().st_size

    def notes(self) -> list[str]:
        if not self.passed_over:
            return []
        more = len(self.passed_over) - _NAMED_AT_MOST
        names = ", ".join(map(repr, self.passed_over[:_NAMED_AT_MOST]))
        return [f"Passed over in '{self.name}': {names}{f' and {more} more' * (more > 0)}."]


def require_data(path: Path) -> None:
    """Refuses a path that neither exists nor can be a name on the hub."""
    local = format_of(path) or (len(path.parts) > 1 and path.parent.is_dir())
    if not os.path.exists(path) and (local or not hub.NAME.fullmatch(str(path))):
        raise ConfigError(
            f"There is no data at '{path}'. Give a file, a folder, or a data set's name on the hub."
        )


def open_source(
    path: Path, splits: tuple[str, ...], *, out: Path | None = None, release: str | None = None
) -> Source:
    """Finds the files. Of a data set on the hub, it takes the first of `splits` that exists.

    `out` is the run's own folder, which may lie among the data, or be the data's folder.
    `release` is set for a run that an earlier release began.
    """
    require_data(path)
    wanted = old_runs.WANTED if release else None
    if not path.exists():
        if hub.is_slice(str(path)) and not release:
            return Source(str(path), [], is_streamed=True)
        name, found = hub.download(str(path), splits)
        files = [Path(file["filename"]) for file in found.cache_files]
        return Source(name, files, dataset=found, wanted=wanted)

    def is_data(file: Path) -> bool:
        if release == "0.1.0":
            return file.suffix.lower() in old_runs.SUFFIXES
        return bool(format_of(file))

    source = Source(str(path), [], wanted=wanted)
    if not path.is_dir():
        source.files = [path] * is_data(path)
    else:
        own = {out.resolve() / name for name in ("", *_OUTPUTS)} if out else set()
        for entry in _entries(path, own):
            is_apart = entry.name.startswith(".") or entry.resolve() in own
            if entry.is_file() and not is_apart and is_data(entry):
                source.files.append(entry)
            else:
                source.passed_over.append(str(entry.relative_to(path)))
    if not source.files:
        raise ConfigError(
            f"'{path}' has no training data. Files must end in {', '.join(READERS)}, and then "
            "perhaps in .gz, .bz2, .xz or .zst."
        )
    return source


def _entries(folder: Path, own: set[Path]) -> Iterator[Path]:
    """Yields all files in order. A hidden or linked folder, or one in `own`, is one entry."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"Cannot read '{folder}': {error.strerror}. Check the path.") from error
    for entry in entries:
        is_apart = entry.is_symlink() or entry.name.startswith(".")
        if entry.is_dir() and not is_apart and entry.resolve() not in own:
            yield from _entries(entry, own)
        elif entry.is_symlink() and not entry.exists() and format_of(entry):
            raise ConfigError(f"'{entry}' links to a missing file. Restore or remove it.")
        else:
            yield entry
