"""Streams the rows of JSON arrays, and rows that span lines."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

import ijson

from overspill._core import ConfigError
from overspill._data.rows import too_long

_PIECE = 1 << 16
#: Python writes these words, which strict parsers refuse. They pass ijson as unlikely numbers.
_STAND_INS = {"NaN": "0.73105857863e-73", "Infinity": "0.73105857863e-74"}
_NUMBERS = {float(number): float(word) for word, number in _STAND_INS.items()}
#: ijson turns half of a character into "?", or joins it to the next one. So that passes as text.
_HALF = "0.73105857863e-75"
_HALVES = re.compile(re.escape(_HALF) + "(.{4})")
_ESCAPES = re.compile(r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|\\u(d[89a-f][0-9a-f]{2})")
_UNFINISHED = re.compile(r"(?i)(\\ud[89ab]..)?(\\(u.{0,3})?)?\Z|(?-i:Na?N?|I[nfit]{0,6})\Z")


def _pieces(file: TextIO, piece: str, line: int) -> Iterator[tuple[str, int]]:
    """Each lies within one line, and has its number. A bracket that ends a line comes alone."""
    while piece:
        ended, following = piece.endswith("\n"), file.readline(_PIECE)
        if following and not ended:
            cut = _start_of_unfinished(piece)
            piece, following = piece[:cut], piece[cut:] + following
        body, bracket, rest = piece.rpartition("]")
        parts = (body, bracket, rest) if bracket and not rest.strip() else (piece,)
        yield from ((part, line) for part in parts if part)
        piece, line = following, line + ended
        if ended and piece.startswith("\ufeff"):  # Joined files have one at each seam.
            piece = f" {piece[1:]}"
    yield "", line


def _start_of_unfinished(piece: str) -> int:
    """Of a word or an escape that may go on in the next piece. Without one, the length."""
    found = _UNFINISHED.search(piece.replace("\\\\", "  "), max(0, len(piece) - 12))
    return found.start() if found else len(piece)


def _restored(value: Any) -> Any:
    if isinstance(value, str):
        for word, stand_in in _STAND_INS.items():
            value = value.replace(stand_in, word)
        if _HALF in value:
            value = _HALVES.sub(lambda half: chr(int(half[1], 16)), value)
    elif isinstance(value, Decimal):  # With floats, ijson would refuse integers of 64 bits.
        number = float(value)
        return math.copysign(_NUMBERS.get(abs(number), number), number)
    return value


def stream_rows(
    path: Path, file: TextIO, first: str, number: int, longest: int
) -> Iterator[tuple[str, Any, int]]:
    """Each row's place, value and size. The text `first` of line `number` is read already."""
    events = ijson.sendable_list()
    parser = _new_parser(events)
    builder, depth, start, in_array = ijson.ObjectBuilder(), 0, number, False
    # Characters of the open row's strings, and all that were read since the last row ended.
    held = size = 0
    for piece, line in _pieces(file, first, number):
        fault = _feed(parser, piece)
        if fault and piece == "]" and in_array and not depth:  # A comma follows the last row.
            parser, fault, in_array = _new_parser(events), None, False
            parser.send(b"[]")
        size, rows = size + len(piece), []
        for event, value in events:
            if not depth and event == ("end_array" if in_array else "start_array"):
                in_array = not in_array
                continue
            if not depth:
                builder, start, held = ijson.ObjectBuilder(), line, 0
            builder.event(event, value := _restored(value))
            depth += event.startswith("start") - event.startswith("end")
            held += len(value) if isinstance(value, str) else 0
            if held > longest:
                raise too_long(f"'{path}', line {start}")
            if not depth:
                rows.append((f"'{path}', line {start}", builder.value))
        events.clear()
        where = f"'{path}', line {start if depth else line}"
        if size > longest + _PIECE:
            raise too_long(where)
        yield from ((place, value, size // len(rows)) for place, value in rows)
        if fault:
            remedy = "Fix or remove it." if piece else "The file is cut short."
            raise ConfigError(f"{where}: the row is not JSON ({fault}). {remedy}")
        size = 0 if rows else size


def _new_parser(events: Any) -> Any:
    return ijson.basic_parse_coro(events, multiple_values=True)


def _feed(parser: Any, piece: str) -> str | None:
    """An empty piece ends the file. Returns what is wrong, so that the rows before it count."""
    for word, number in _STAND_INS.items():
        piece = piece.replace(word, number)
    if "\\ud" in piece or "\\uD" in piece:
        piece = _ESCAPES.sub(lambda found: _HALF + found[1] if found[1] else found[0], piece)
    try:
        parser.send(piece.encode()) if piece else parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        return str(error).splitlines()[0].strip(" .")
    return None
