"""Opens text in the encodings that editors and shells save."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from overspill._core import ConfigError

#: Older encodings cannot be told apart reliably, so they are refused.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Any kind of line end reads as a newline. An error names the file and the line."""
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"'{path}' is not a regular file. Give a file on a disk.")
        with path.open("rb") as raw:
            found = chardet.detect(
                raw.read(4096), include_encodings=_ENCODINGS, no_match_encoding="utf-8"
            )
        encoding = (found["encoding"] or "utf-8").lower()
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
