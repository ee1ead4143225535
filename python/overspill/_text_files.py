"""Opens text in the encodings that editors and shells save."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from overspill._core import ConfigError

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero halves of spaces, digits and Latin letters.
    odd, even = start[1::2].count(0), start[::2].count(0)
    if abs(odd - even) > len(start) // 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Any kind of line end reads as a newline. Faults become errors with the file and line."""
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"'{path}' is not a regular file. Give a file on a disk.")
        with path.open("rb") as raw:
            encoding = _encoding(raw.read(4096))
        with path.open(encoding=encoding) as file:
            yield file
    except OSError as error:
        raise ConfigError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise ConfigError(
            f"'{path}', line {line}: the text is not {encoding.removesuffix('-sig').upper()}. "
            "Save the file as UTF-8."
        ) from error
