"""Opens a model's weight files as tensors that are read on demand."""

from __future__ import annotations

import functools
import os
import pickle
import weakref
from contextlib import AbstractContextManager, suppress
from typing import Any

import safetensors
import torch
from torch import Tensor

from overspill._core import CheckpointError, ConfigError
from overspill._integrations.loading.configs import one_line
from overspill._library.api.weights import Guard, Pending
from overspill._support.patches import replaced


class DamagedFileError(ConfigError, CheckpointError):
    """Callers may catch it as either type: as bad input, or as damaged weights."""


def _damaged(file: str, cause: str) -> DamagedFileError:
    return DamagedFileError(f"Cannot read '{file}': {cause}. Copy or download it again.")


def explaining_indexes() -> AbstractContextManager[None]:
    """Makes transformers raise a clear error for a damaged index of sharded weight files."""
    from transformers import modeling_utils

    find = modeling_utils.get_checkpoint_shard_files

    def find_files(source: str, index: str, **options: Any) -> Any:
        try:
            files, metadata = find(source, index, **options)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {one_line(error)}"
            raise _damaged(index, f"it is not an index of weight files ({cause})") from error
        if not files:
            raise _damaged(index, "it lists no weights")
        return files, metadata

    return replaced(modeling_utils, "get_checkpoint_shard_files", find_files)


class WeightFile:
    """A safetensors or pickle file. With `stays_open`, it survives being deleted or replaced."""

    def __init__(self, file: str | os.PathLike[str], *, stays_open: bool = False) -> None:
        self.name = self._path = os.path.abspath(file)
        if stays_open:
            descriptor = os.open(file, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._path = f"/proc/self/fd/{descriptor}"
        self._opened_as = self._identity()

    def has_changed(self) -> bool:
        return self._identity() != self._opened_as

    def tensors(self) -> dict[str, Guard]:
        return {
            key: Guard(Pending(key, tensor, read_range=functools.partial(self._read, key)))
            for key, tensor in self._map().items()
        }

    def _identity(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = os.stat(self._path)
            return status.st_size, status.st_mtime_ns
        return None

    def _read(self, key: str, first: int, count: int) -> Tensor:
        if self.has_changed():
            raise CheckpointError(
                f"'{self.name}' has changed since from_pretrained. Open the model again."
            )
        return self._map([key])[key].reshape(-1)[first : first + count].clone()

    def _map(self, keys: list[str] | None = None) -> dict[str, Tensor]:
        """Memory-maps the tensors. Only pages that are read take memory, until they are dropped."""
        try:
            if not self.name.endswith(".safetensors"):
                return dict(torch.load(self._path, "cpu", weights_only=True, mmap=True))
            with safetensors.safe_open(self._path, "pt") as opened:
                return {key: opened.get_tensor(key) for key in keys or opened.keys()}
        except (
            EOFError,
            OSError,
            RuntimeError,
            pickle.UnpicklingError,
            safetensors.SafetensorError,
        ) as error:
            raise _damaged(self.name, one_line(error)) from error
