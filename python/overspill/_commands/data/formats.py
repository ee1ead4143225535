"""Streams the rows of a file in each format, with each row's place. `READERS` lists them."""

from __future__ import annotations

import csv
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from overspill._commands.data.json_stream import stream_rows, too_long
from overspill._commands.data.layouts import Text
from overspill._core import ConfigError
from overspill._support.files import writing
from overspill._support.text_files import COMPRESSIONS, open_bytes, open_text

#: In characters.
LONGEST_ROW = 1 << 26

_PIECE = 1 << 16
_TITLE_LINES = 10


class Wanted(NamedTuple):
    """What to read of a table."""

    #: The columns that are read, in lower case.
    names: frozenset[str]
    #: Whether values of Arrow's JSON type are parsed, or stay text.
    parses_json: bool = True


class Row(NamedTuple):
    where: str
    value: Any
    #: Roughly, in characters.
    size: int
    #: Bytes of the file that have been read, for a progress bar.
    offset: int


def format_of(path: Path) -> str | None:
    """Returns the file's key in `READERS`, such as .jsonl for a.jsonl.gz."""
    bare = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return suffix if (suffix := bare.suffix.lower()) in READERS else None


def _offset(file: TextIO) -> int:
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)


def _text(path: Path, wanted: Wanted, scratch: Path) -> Iterator[Row]:
    with open_text(path) as file:
        line, first = 1, True
        piece = file.read(_PIECE) + file.readline(_PIECE)
        while piece:
            if "\0" in piece:
                line += piece.count("\n", 0, piece.index("\0"))
                raise ConfigError(
                    f"'{path}', line {line}: this is not text. Save the file as UTF-8."
                )
            following = file.read(_PIECE) + file.readline(_PIECE)
            text = Text(piece, first=first, last=not following)
            yield Row(f"'{path}', line {line}", text, len(piece), _offset(file))
            line, first, piece = line + piece.count("\n"), False, following


def _json(path: Path, wanted: Wanted, scratch: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for where, value, size in stream_rows(path, file, wanted.names, LONGEST_ROW):
            yield Row(where, value, size, _offset(file))


def _csv(path: Path, wanted: Wanted, scratch: Path) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_ROW)
    with open_text(path) as file:
        names, delimiter, skipped = _header(path, file, wanted.names)
        lines = iter(lambda: file.readline(LONGEST_ROW + 1), "")
        # A space after a delimiter is part of the text, unless the header has such spaces too.
        spaced = any(name.startswith(" ") for name in names[1:])
        names = [name.lstrip(" ") for name in names] if spaced else names
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        while True:
            where = f"'{path}', line {skipped + reader.line_num + 1}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise ConfigError(
                    f"{where}: the row is not CSV, or has over 64 M characters ({error}). Put "
                    "each cell in quotes, and double the quotes in it."
                ) from error
            if cells is None:
                return
            if (size := sum(map(len, cells))) > LONGEST_ROW:
                raise too_long(where)
            if not "".join(cells).strip():
                continue
            if any(cells[len(names) :]) or any(names[len(cells) :]):
                raise ConfigError(
                    f"{where}: the row has {len(cells)} cells, and the header has {len(names)}. "
                    f"Put quotes around cells that hold {delimiter!r} or a line break."
                )
            if cells != names:  # Concatenated files repeat their header.
                yield Row(where, dict(zip(names, cells, strict=False)), size, _offset(file))


def _header(path: Path, file: TextIO, wanted: frozenset[str]) -> tuple[list[str], str, int]:
    """Finds the first line with a known column. Returns its names, delimiter and line number."""
    usual = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    titles: list[str] = []
    for number in range(1, _TITLE_LINES + 1):
        line = file.readline(_PIECE)
        for delimiter in usual:
            *above, names = (
                next(csv.reader([t], delimiter=delimiter), []) for t in (*titles, line)
            )
            known = [key for name in names if (key := name.strip().lower()) in wanted]
            if len(set(known)) < len(known):
                raise ConfigError(f"'{path}', line {number}: a column comes twice. Remove one.")
            # Titles have fewer cells than a header. Below a line as wide, this one is data.
            if known and all(sum(map(bool, cells)) < len(names) for cells in above):
                return names, delimiter, number
        titles += [line] * (not line.startswith("sep="))
    raise ConfigError(
        f"'{path}' has no header with a known column, such as text, or prompt,completion. Add "
        "one, or name its columns with --columns. If it is no training data, move it out of the "
        "folder."
    )


def _parquet(path: Path, wanted: Wanted, scratch: Path) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            # Parquet needs to seek, so a compressed file is unpacked first. But pandas also names
            # a file .gzip if only its pages are compressed.
            if path.suffix.lower() in COMPRESSIONS and file.read(4) != b"PAR1":
                file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
                with open_bytes(path) as packed:
                    while piece := packed.read(1 << 20):
                        with writing(scratch):
                            file.write(piece)
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = table.schema_arrow.names
            known = [name for name in columns if name.strip().lower() in wanted.names] or None
            batches = table.iter_batches(64, columns=known, use_threads=False)
            count, size = table.metadata.num_rows, path.stat().st_size
            for row in arrow_rows(path, batches, wanted, count, size):
                yield row._replace(value=dict.fromkeys(columns) | row.value)  # For error texts.
    except (OSError, EOFError, pyarrow.ArrowException) as error:
        raise ConfigError(
            f"Cannot read '{path}' as Parquet: {error} Copy or download it again."
        ) from error


def arrow_rows(
    name: object, batches: Iterable[Any], wanted: Wanted, count: int, size: int
) -> Iterator[Row]:
    """The batches have `count` rows and `size` bytes in all. Both serve only the progress bar."""
    number = 0
    for batch in batches:
        types = {
            f.name: f.type for f in batch.schema if wanted.parses_json and "json" in str(f.type)
        }
        for index, value in enumerate(batch.to_pylist()):
            number += 1
            where = f"'{name}', row {number}"
            is_large = batch.nbytes > LONGEST_ROW and batch.slice(index, 1).nbytes > LONGEST_ROW
            if is_large and len(str(value)) > LONGEST_ROW:
                raise too_long(where)
            cells = {key: _as_written(cell, types.get(key)) for key, cell in value.items()}
            yield Row(where, cells, batch.nbytes // len(batch), size * number // count)


def _as_written(value: Any, kind: Any) -> Any:
    """Undoes what storing a value in Arrow did to it.

    Arrow gives every object the keys of all others, so a tool call would get null arguments. And
    `datasets` stores values of mixed shapes as JSON. `kind` is the type, if it includes such JSON.
    """
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if item is not None)
        return {key: _as_written(item, kind and kind.field(key).type) for key, item in items}
    if isinstance(value, list) and value and (kind or isinstance(value[0], dict | list)):
        return [_as_written(item, getattr(kind, "value_type", None)) for item in value]
    return value


#: Each takes the file, what to read of it, and a folder for temporary files.
READERS: dict[str, Callable[[Path, Wanted, Path], Iterator[Row]]] = {
    ".txt": _text,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": _csv,
    ".tsv": _csv,
}
