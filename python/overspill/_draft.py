"""Replaces the files of an export only once the new ones are whole."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from overspill import _core
from overspill._world import broadcast_json

_UNFINISHED = ".unfinished-"
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Draft:
    """Rank 0's new files, which take their places when the block ends without an error.

    Its first error is kept until then, since the other ranks go on reading with it.
    """

    def __init__(self, core: _core.Engine | None, directory: Path) -> None:
        self._core = core
        self._directory = directory
        self._path: Path | None = None
        self._error: str | None = None
        if core is None or core.rank == 0:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                for stale in directory.glob(f"{_UNFINISHED}*"):
                    shutil.rmtree(stale, ignore_errors=True)
                self._path = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=directory))
            except OSError as error:
                self._error = str(error)
        self._share_error()

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.write(self._replace_files)
        if self._path is not None:
            shutil.rmtree(self._path, ignore_errors=True)
        if kind is None:
            self._share_error()

    def write(self, action: Callable[[Path], object]) -> None:
        try:
            if self._path is not None and self._error is None:
                action(self._path)
        except _core.CheckpointError:
            raise
        except Exception as error:  # Libraries wrap a full disk in types of their own.
            self._error = str(error) or repr(error)

    def _replace_files(self, path: Path) -> None:
        new = sorted(file for file in path.rglob("*") if file.is_file())
        for file in new:
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        # A loader must never find some old weights beside some new ones.
        if any(_WEIGHT_FILES.fullmatch(file.name) for file in new):
            for old in sorted(self._directory.iterdir(), reverse=True):
                if _WEIGHT_FILES.fullmatch(old.name):
                    old.unlink()
        for file in new:
            target = self._directory / file.relative_to(path)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)

    def _share_error(self) -> None:
        if error := broadcast_json(self._core, self._error) if self._core else self._error:
            raise _core.IoError(
                f"Cannot export to '{self._directory}': {error}. Export to another directory."
            )
