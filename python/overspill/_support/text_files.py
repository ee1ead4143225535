"""Opens text in the encodings that editors and shells save, and in the usual compressions."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

import chardet
from xopen import xopen

from overspill._core import ConfigError

COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst")

#: Older encodings cannot be told apart reliably, so they are refused.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
#: The decompressors share no base class, and which of them xopen uses depends on the machine.
_UNPACKING_ERRORS = ("error", "IsalError", "LZMAError", "ZstdError")


def open_bytes(path: Path) -> IO[bytes]:
    """Decompressed, if its name says so."""
    return xopen(path, "rb", threads=0) if path.suffix.lower() in COMPRESSIONS else path.open("rb")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Any kind of line end reads as a newline. An error names the file and the line."""
    try:
        if path.exists() and not path.is_file():
            raise ConfigError(f"'{path}' is not a regular file. Give a file on a disk.")
        with open_bytes(path) as raw:
            found = chardet.detect(
                raw.read(4096), include_encodings=_ENCODINGS, no_match_encoding="utf-8"
            )
        encoding = (found["encoding"] or "utf-8").lower()
        with io.TextIOWrapper(open_bytes(path), encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        with io.TextIOWrapper(open_bytes(path), encoding, "replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise ConfigError(
            f"'{path}', line {line}: the text is not {encoding.removesuffix('-sig').upper()}. "
            "Save the file as UTF-8."
        ) from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise ConfigError(f"Cannot read '{path}': {error.strerror}. Check the path.") from error
        if isinstance(error, OSError | EOFError) or type(error).__name__ in _UNPACKING_ERRORS:
            raise ConfigError(
                f"Cannot decompress '{path}': {error}. Copy or download it again."
            ) from error
        raise
