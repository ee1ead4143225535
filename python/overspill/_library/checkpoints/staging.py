"""Replaces a save of several files in a folder that may also hold the user's.

Note [Staged saves]
The new save is written whole in `.saving/NAME` inside the folder. Renaming `.saving` to `.saved`
commits it, and its files are then moved into place. Whoever opens the folder first finishes that
move. So a kill leaves the earlier save or the new one. It needs no PyTorch.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from overspill import _core

_SAVING, _SAVED, _STALE = ".saving", ".saved", ".stale.json"
_MANIFEST = "manifest.json"
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_STATE_FILES = f"state-{'[0-9a-f]' * 16}-{'[0-9]' * 5}.safetensors"


def draft_in(folder: Path) -> Path:
    """Where a staged save is written. It has the folder's name, since hooks may look at that."""
    return folder / _SAVING / (folder.resolve().name or _SAVING)


@contextmanager
def replacing(folder: Path) -> Iterator[None]:
    """What the block writes in `draft_in(folder)` replaces the folder's files, or none does."""
    with _locked(folder, wait=False):
        with _errors_of(folder):
            _begin(folder)
        try:
            yield
            with _errors_of(folder):
                _commit(folder)
                _move_into_place(folder)
        finally:
            shutil.rmtree(folder / _SAVING, ignore_errors=True)


def finish(folder: Path) -> None:
    """Completes a save that was killed after its commit. Any number of processes may call it."""
    if (folder / _SAVED).exists():
        with _errors_of(folder), _locked(folder, wait=True):
            _move_into_place(folder)


def files_in(folder: Path) -> list[str]:
    """Their paths, relative to the folder."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def sync(*paths: Path) -> None:
    for path in filter(Path.exists, paths):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _begin(folder: Path) -> None:
    _move_into_place(folder)
    if (folder / _MANIFEST).exists() and not any(folder.glob(_STATE_FILES)):
        raise _core.CheckpointError(
            f"'{folder / _MANIFEST}' belongs to no checkpoint, and a save would replace it. Move "
            "it away, or save somewhere else."
        )
    shutil.rmtree(folder / _SAVING, ignore_errors=True)
    draft_in(folder).mkdir(parents=True)


def _commit(folder: Path) -> None:
    """First lists the earlier save's files that the new one lacks, to delete after the move."""
    draft = draft_in(folder)
    earlier = _listed(folder, "attachments")
    if _weights_in(draft):  # A loader must not find an earlier export's files beside these.
        earlier |= _weights_in(folder)
    stale = [name for name in earlier if not (draft / name).exists()]
    (folder / _SAVING / _STALE).write_text(json.dumps(stale))
    sync(*(folder / _SAVING).rglob("*"), folder / _SAVING)
    (folder / _SAVING).rename(folder / _SAVED)
    sync(folder)


def _move_into_place(folder: Path) -> None:
    """It can be repeated after a kill. Manifests move last, so none lists a missing file."""
    if not (folder / _SAVED).exists():
        return
    for draft in filter(Path.is_dir, (folder / _SAVED).iterdir()):
        paths = sorted(draft.rglob("*"))
        places = {path: folder / path.relative_to(draft) for path in paths}
        folders = [path for path in paths if path.is_dir() and not path.is_symlink()]
        for path in folders:
            places.pop(path).mkdir(exist_ok=True)
        parents = {folder, *(folder / path.relative_to(draft) for path in folders)}
        for is_manifest in (False, True):
            for path, place in places.items():
                if (path.name == _MANIFEST) == is_manifest:
                    path.replace(place)
            sync(*parents)
        for parent in parents:
            if kept := _listed(parent, "files"):
                for file in set(parent.glob(_STATE_FILES)) - {parent / name for name in kept}:
                    file.unlink()
    if (stale := folder / _SAVED / _STALE).exists():
        for name in filter(_is_inside, json.loads(stale.read_bytes())):
            _remove(folder / name)
    shutil.rmtree(folder / _SAVED)


def _listed(folder: Path, key: str) -> set[str]:
    """The names under a key of the manifest. A damaged one lists none, so nothing is deleted."""
    with suppress(_core.CheckpointError):
        _core.Checkpoint(folder)
        return {file["name"] for file in json.loads((folder / _MANIFEST).read_bytes()).get(key, ())}
    return set()


def _weights_in(folder: Path) -> set[str]:
    return {file.name for pattern in _WEIGHT_FILES for file in folder.glob(pattern)}


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _remove(file: Path) -> None:
    if file.name == _MANIFEST:
        _core.Checkpoint.remove(file.parent)
    else:
        file.unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """`Engine.save` takes the same lock."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise _core.IoError(
                f"Another job is saving to '{folder}'. Give each its own directory."
            ) from None
        except OSError:  # Some network filesystems have no locks.
            pass
        yield
    finally:
        with suppress(OSError):  # A forked child may have the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextmanager
def _errors_of(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _core.IoError(
            f"Cannot complete the save in '{folder}': {error}. Check the drive, its free space and "
            "your rights."
        ) from error
