"""Streams the rows of a JSON file: one on each line, one after another, or in arrays."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from overspill._commands.data.columns import ADDITIONS, lowered
from overspill._core import ConfigError

_PIECE = 1 << 16
#: Files that were concatenated have a byte order mark where each one begins.
_BETWEEN_ROWS = re.compile("[ \t\n,\ufeff]*")
#: A parse error this near the end of the buffer may only mean that a word or an escape is cut.
_LONGEST_WORD = 16
_DECODER = json.JSONDecoder()


def too_long(where: str) -> ConfigError:
    return ConfigError(f"{where}: the row has over 64 M characters. Split it, or save it as .txt.")


class _Cursor:
    """A position in a file of JSON values. Its buffer holds about one value."""

    def __init__(self, path: Path, file: TextIO, longest: int) -> None:
        self._path, self._file, self._longest = path, file, longest
        self._text, self._at, self._line = "", 0, 1
        #: The characters before this position.
        self.done = 0

    @property
    def where(self) -> str:
        return f"'{self._path}', line {self._line}"

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at, self.done = self._at + count, self.done + count

    def _read_more(self) -> bool:
        """Doubles the buffer, so that parsing a long value again and again takes linear time."""
        rest = self._text[self._at :]
        if len(rest) > self._longest:
            raise too_long(self.where)
        if piece := self._file.read(max(_PIECE, min(len(rest), self._longest - len(rest)))):
            self._text, self._at = rest + piece, 0
        return bool(piece)

    def peek(self) -> str:
        """Skips to the next value or bracket, and returns its first character, or "" at the end."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self.advance(gap.end() - self._at if gap else 0)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                in_string = error.msg.startswith("Unterminated")
                left = len(self._text) - error.pos
                if (in_string or left < _LONGEST_WORD) and self._read_more():
                    continue
                is_cut = in_string or left <= 0
                raise self.fault(error.msg.removesuffix(" at"), is_cut=is_cut) from error
            except (ValueError, RecursionError) as error:
                raise self.fault("It is nested too deeply, or a number is too long") from error
            self.advance(end - self._at)
            return value

    def fault(self, cause: str, *, is_cut: bool = False) -> ConfigError:
        remedy = "The file is cut short." if is_cut else "Fix or remove it."
        return ConfigError(f"{self.where}: the row is not JSON ({cause}). {remedy}")

    def items(self) -> Iterator[None]:
        """Yields before each item of the array that has just opened. The caller reads the item."""
        while (first := self.peek()) != "]":
            if not first:
                raise self.fault("The array has no end", is_cut=True)
            yield
        self.advance(1)


def stream_rows(
    path: Path, file: TextIO, names: frozenset[str], longest: int
) -> Iterator[tuple[str, Any, int]]:
    """Yields each row's place, value and size. An array of messages is one row."""
    cursor = _Cursor(path, file, longest)
    while first := cursor.peek():
        cursor.advance(is_array := first == "[")
        items = cursor.items() if is_array else iter([None])
        for number, _ in enumerate(items):
            where, start = cursor.where, cursor.done
            value = cursor.value()
            if is_array and not number and _is_message(lowered(value), names):
                value = [value]
                for _ in items:
                    value.append(cursor.value())
                    if cursor.done - start > longest:
                        break
            if cursor.done - start > longest:
                raise too_long(where)
            yield where, value, cursor.done - start


def _is_message(fields: dict[str, Any], names: frozenset[str]) -> bool:
    return ("role" in fields or "from" in fields) and (names - ADDITIONS).isdisjoint(fields)
