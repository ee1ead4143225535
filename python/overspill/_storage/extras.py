"""Packs JSON values, bytes and tensors into bytes, in a way that unpacking runs no code."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from overspill._core import CheckpointError, ConfigError
from overspill._parameters.guard import Guard

_DEEPEST = 32


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def pack(value: Any, name: str) -> bytes:
    """A safetensors file, whose tensor `tree` is JSON that refers to the others by number."""
    tensors: dict[str, Tensor] = {}

    def store(kind: str, tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor
        return {kind: key}

    def tree(item: Any, where: str, depth: int) -> Any:
        if depth > _DEEPEST:
            raise ConfigError(f"{name} is nested more than {_DEEPEST} deep. Flatten it.")
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, np.number | np.bool_):
            return item.item()
        if isinstance(item, bytes | bytearray):
            return store("bytes", _as_tensor(bytes(item)))
        if isinstance(item, Tensor) and not isinstance(item, Guard):
            return store("tensor", item.detach().to("cpu", copy=True).contiguous())
        if isinstance(item, list | tuple):
            parts = [tree(part, f"{where}[{i}]", depth + 1) for i, part in enumerate(item)]
            return parts if isinstance(item, list) else {"tuple": parts}
        if isinstance(item, dict):
            return {
                "dict": [
                    [tree(x, f"{where}[{k!r}]", depth + 1) for x in (k, item[k])] for k in item
                ]
            }
        raise ConfigError(
            f"{where} is a {type(item).__name__}, and a checkpoint holds only JSON values, bytes "
            "and ordinary tensors. Convert it."
        )

    text = json.dumps(tree(value, name, 0))
    return safetensors.torch.save(tensors | {"tree": _as_tensor(text.encode())})


def unpack(data: bytes, source: object) -> Any:
    def value(node: Any) -> Any:
        if isinstance(node, list):
            return [value(part) for part in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "dict":
            return {value(key): value(item) for key, item in content}
        if kind == "tuple":
            return tuple(value(content))
        return tensors[content].numpy().tobytes() if kind == "bytes" else tensors[content].clone()

    try:
        tensors = safetensors.torch.load(data)
        return value(json.loads(tensors["tree"].numpy().tobytes()))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"The extras of '{source}' were not written from Python. Open it with the program "
            "that saved it."
        ) from error
