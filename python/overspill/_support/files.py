"""Locks on files, and errors of writing that name the file."""

from __future__ import annotations

import errno
import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from overspill._core import IoError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Python's error for a full disk does not say which file was being written."""
    try:
        yield
    except OSError as error:
        raise IoError(
            f"Cannot write '{path}': {error.strerror or error}. Free some space there, or give "
            "another --out."
        ) from error


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[bool]:
    """Yields whether it got the lock, which ends with the process and is not inherited."""
    with writing(path):
        file = path.open("a")
    with file:
        held = True
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            held = error.errno not in (errno.EACCES, errno.EAGAIN)
            if held:
                logging.getLogger("overspill").warning(
                    "Cannot lock '%s': %s. See to it that no other job uses that folder.",
                    path,
                    error.strerror,
                )
        yield held
