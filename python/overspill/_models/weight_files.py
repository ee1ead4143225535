"""Opens a model's weight files as tensors that are read on demand."""

from __future__ import annotations

import functools
import os
import pickle
from contextlib import AbstractContextManager
from typing import Any

import safetensors
import torch
from torch import Tensor

from overspill._core import CheckpointError, ConfigError
from overspill._models.classes import (
    one_line,
)
from overspill._parameters.guard import Guard
from overspill._parameters.pending import Pending
from overspill._support.patches import replaced


class DamagedFileError(ConfigError, CheckpointError):
    """A model's file is bad input, and is also what a caller would catch for a checkpoint's."""

    @classmethod
    def of(cls, file: str, cause: str) -> DamagedFileError:
        return cls(f"Cannot read '{file}': {cause}. Copy or download it again.")


def explaining_indexes() -> AbstractContextManager[None]:
    from transformers import modeling_utils

    find = modeling_utils.get_checkpoint_shard_files

    def find_files(source: str, index: str, **options: Any) -> Any:
        try:
            files, metadata = find(source, index, **options)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = (
                f"it is not an index of weight files ({type(error).__name__}: {one_line(error)})"
            )
            raise DamagedFileError.of(index, cause) from error
        if not files:
            raise DamagedFileError.of(index, "it lists no weights")
        return files, metadata

    return replaced(modeling_utils, "get_checkpoint_shard_files", find_files)


def _map_file(file: str, keys: list[str] | None = None) -> dict[str, Tensor]:
    """The tensors take memory only where they are touched, and until they are dropped."""
    try:
        if not file.endswith(".safetensors"):
            tensors: dict[str, Tensor] = torch.load(file, "cpu", weights_only=True, mmap=True)
            return tensors
        with safetensors.safe_open(file, "pt") as opened:
            return {key: opened.get_tensor(key) for key in keys or opened.keys()}
    except (
        EOFError,
        OSError,
        RuntimeError,
        pickle.UnpicklingError,
        safetensors.SafetensorError,
    ) as error:
        raise DamagedFileError.of(file, one_line(error)) from error


def _identity(file: str) -> tuple[int, int] | None:
    return (os.path.getsize(file), os.stat(file).st_mtime_ns) if os.path.exists(file) else None


def open_weights(file: str) -> dict[str, Guard]:
    file = os.path.abspath(file)
    identity = _identity(file)

    def read(key: str, first: int, count: int) -> Tensor:
        if _identity(file) != identity:
            raise CheckpointError(
                f"'{file}' has changed since from_pretrained. Open the model again."
            )
        return _map_file(file, [key])[key].reshape(-1)[first : first + count].clone()

    return {
        key: Guard(Pending(key, tensor, read_range=functools.partial(read, key)))
        for key, tensor in _map_file(file).items()
    }
