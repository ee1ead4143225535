"""Streams the documents of training files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from overspill._core import ConfigError
from overspill._support.text_files import open_text

_JSON = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".txt", *_JSON)
_PIECE = 1 << 16
_LONGEST_ROW = 1 << 26
_BLANK = re.compile(r"[\s\ufeff]*")  # Joined files have a byte order mark at each seam.


@dataclass
class Text:
    """A document, or a piece of a long one."""

    where: str
    text: str
    first: bool = True
    last: bool = True


@dataclass
class Conversation:
    where: str
    messages: list[dict[str, Any]]


def files_of(path: Path) -> list[Path]:
    if not path.exists():
        raise ConfigError(f"There is no data at '{path}'. Give a .txt or .jsonl file, or a folder.")
    candidates = [path]
    if path.is_dir():
        inside = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
        candidates = [path / f for f in inside if not any(part.startswith(".") for part in f.parts)]
    if files := [file for file in candidates if file.suffix.lower() in _SUFFIXES]:
        return files
    raise ConfigError(f"'{path}' has no training data. Files must end in {', '.join(_SUFFIXES)}.")


def documents(path: Path) -> Iterator[Text | Conversation]:
    for name in files_of(path):
        with open_text(name) as file:
            if name.suffix.lower() in _JSON:
                yield from (_document(where, row) for where, row in _rows(name, file))
            else:
                yield from _pieces(name, file)


def _pieces(name: Path, file: TextIO) -> Iterator[Text]:
    line, first = 1, True
    piece = file.read(_PIECE) + file.readline(_PIECE)
    while piece:
        if "\0" in piece:
            line += piece.count("\n", 0, piece.index("\0"))
            raise ConfigError(f"'{name}', line {line}: this is not text. Save the file as UTF-8.")
        following = file.read(_PIECE) + file.readline(_PIECE)
        yield Text(f"'{name}', line {line}", piece, first, not following)
        line, first, piece = line + piece.count("\n"), False, following


class _Cursor:
    """A position in a file, with only the current row in memory."""

    def __init__(self, name: Path, file: TextIO) -> None:
        self._name, self._file = name, file
        self._text, self._at, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"'{self._name}', line {self._line}"

    def peek(self) -> str:
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._move(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, symbol: str) -> bool:
        found = self.peek() == symbol
        self._move(self._at + found)
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                position = getattr(error, "pos", self._at)
                # An error in the last line may only mean that the row has not all been read.
                if "\n" not in self._text[position:].rstrip() and self._read_more():
                    continue
                cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
                raise ConfigError(
                    f"{self.where}: the row is not JSON ({cause}). Fix or remove it."
                ) from error
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > _LONGEST_ROW:
            raise ConfigError(f"{self.where}: the row is not JSON, or has over 64 M characters.")
        more = self._file.read(max(_PIECE, len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)


def _rows(name: Path, file: TextIO) -> Iterator[tuple[str, Any]]:
    """JSON Lines and arrays alike, however they are laid out."""
    cursor = _Cursor(name, file)
    while cursor.peek():
        if not cursor.skip("["):
            yield cursor.where, cursor.value()
            continue
        while not cursor.skip("]"):
            if not cursor.peek():
                raise ConfigError(f"{cursor.where}: the array does not end. The file is cut short.")
            yield cursor.where, cursor.value()
            cursor.skip(",")


def _lowered(row: object) -> dict[str, Any]:
    return {key.strip().lower(): v for key, v in row.items()} if isinstance(row, dict) else {}


def _document(where: str, row: object) -> Text | Conversation:
    fields = _lowered(row)
    if fields.get("messages") is not None:
        turns = fields["messages"] if isinstance(fields["messages"], list) else [None]
        return Conversation(where, [_message(where, turn) for turn in turns])
    if isinstance(fields.get("text"), str):
        return Text(where, fields["text"])
    found = f" It has: {', '.join(list(fields)[:8])}." if fields else ""
    raise ConfigError(f'{where}: a row needs "text", a string, or "messages", a list.{found}')


def _message(where: str, turn: object) -> dict[str, Any]:
    message = _lowered(turn)
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(_lowered(p).get("text"), str) for p in content):
        content = "".join(_lowered(part)["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise ConfigError(f'{where}: each of "messages" needs a "role" and a "content" of text.')
    return message | {"role": message["role"].strip().lower(), "content": content}
