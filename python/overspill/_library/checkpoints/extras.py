"""Packs values into bytes with their types, in a way that unpacking runs no code from the bytes.

`torch.load(weights_only=True)` would not do: it reads neither a defaultdict nor a named tuple, and
allowing NumPy's types in it allows them for the whole process.
"""

from __future__ import annotations

import enum
import io
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from overspill._core import CheckpointError, ConfigError
from overspill._library.checkpoints.subclasses import BASES, as_subclass, name_of
from overspill._library.parameters.guard import Guard
from overspill._support.tensors import ELEMENT_TYPES, bytes_of

_DEEPEST = 32

_COLLECTIONS: dict[str, Any] = {t.__name__: t for t in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {t.__name__: t for t in (dict, Counter, OrderedDict)}
_FACTORIES = (
    _COLLECTIONS | _MAPPINGS | {t.__name__: t for t in (bool, int, float, str, list, deque)}
)
_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _with_attributes(mapping: OrderedDict[Any, Any], attributes: dict[str, Any]) -> Any:
    vars(mapping).update(attributes)
    return mapping


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _viewed(data: bytes, dtype: torch.dtype, shape: list[int]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    bytes_of(tensor).copy_(_as_tensor(data))
    return tensor


#: The only functions that a file can call. A node `{key: [arguments]}` calls the one of that key.
_MAKERS: dict[str, Callable[..., Any]] = {
    "BytesIO": io.BytesIO,
    "array": _array,
    "attributes": _with_attributes,
    "bytearray": bytearray,
    "complex": complex,
    "defaultdict": lambda factory, items: defaultdict(factory and _FACTORIES[factory], items),
    "deque": deque,
    "device": torch.device,
    "dtype": _DTYPES.__getitem__,
    "number": lambda data: _array(data)[()],
    "numpy_dtype": lambda empty: empty.dtype,
    "parameter": nn.Parameter,
    "range": range,
    "subclass": as_subclass,
    "viewed": _viewed,
}


def _maker_and_arguments(item: Any) -> tuple[Any, ...] | None:
    """The key in `_MAKERS` of the function that rebuilds the item, and its arguments."""
    kind = type(item)
    if kind is np.ndarray or isinstance(item, np.generic):
        if item.dtype.hasobject:
            return None
        np.save(file := io.BytesIO(), item, allow_pickle=False)
        return "array" if kind is np.ndarray else "number", file.getvalue()
    if isinstance(item, np.dtype):
        return "numpy_dtype", np.empty(0, item)
    if kind is Tensor and _is_dense(item):
        values = item.detach().cpu().resolve_conj().contiguous()
        return "viewed", bytes_of(values).numpy().tobytes(), item.dtype, list(item.shape)
    if kind is nn.Parameter:
        return "parameter", item.detach(), item.requires_grad
    if kind is OrderedDict:  # A state dict has its modules' versions in an attribute.
        return "attributes", OrderedDict(item.items()), dict(vars(item))
    if kind is defaultdict and item.default_factory in (None, *_FACTORIES.values()):
        return "defaultdict", item.default_factory and item.default_factory.__name__, dict(item)
    if kind is deque:
        return "deque", list(item), item.maxlen
    if kind is bytearray:
        return "bytearray", bytes(item)
    if kind is io.BytesIO:
        return "BytesIO", item.getvalue()
    if kind is complex:
        return "complex", item.real, item.imag
    if kind is range:
        return "range", item.start, item.stop, item.step
    if kind in (torch.device, torch.dtype):
        return kind.__name__, str(item)
    if (name := name_of(item)) is None:
        return None
    if isinstance(item, enum.Enum):
        return "subclass", name, item.value
    return "subclass", name, next(copy(item) for base, copy in BASES.items() if base in kind.mro())


def _is_dense(tensor: Tensor) -> bool:
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not special


def _refusal(item: Any, where: str) -> ConfigError:
    remedy = "Convert it to numbers, strings, tensors and the built-in containers"
    if isinstance(item, Guard):
        remedy = "The checkpoint holds the model's weights already. For a copy, use clone()"
    elif isinstance(item, Tensor):
        remedy = "Convert it to a plain, dense tensor"
    elif isinstance(item, defaultdict):
        remedy = "Its factory is code. Convert it with dict()"
    elif hasattr(item, "state_dict"):
        remedy = "Pass its state_dict()"
    kind = "weight" if isinstance(item, Guard) else type(item).__name__
    return ConfigError(f"{where} is a {kind} that a checkpoint cannot give back. {remedy}.")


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
        kind = type(item)
        if item is None or kind in (bool, int, float, str):
            return item
        if kind is bytes:
            return store("bytes", _as_tensor(item))
        if kind is Tensor and item.dtype in ELEMENT_TYPES and _is_dense(item):
            values = item.detach().to("cpu", copy=True).contiguous()
            return store("tensor" if item.is_cpu else "on_device", values)
        if kind is list or kind in _COLLECTIONS.values():
            parts = [tree(part, f"{where}[{i}]", depth + 1) for i, part in enumerate(item)]
            return parts if kind is list else {kind.__name__: parts}
        if kind in _MAPPINGS.values() and not getattr(item, "__dict__", None):
            pairs = [[tree(x, f"{where}[{k!r}]", depth + 1) for x in (k, item[k])] for k in item]
            return {kind.__name__: pairs}
        if (made := _maker_and_arguments(item)) is None:
            raise _refusal(item, where)
        return {made[0]: [tree(part, where, depth) for part in made[1:]]}

    text = json.dumps(tree(value, name, 0))
    return safetensors.torch.save(tensors | {"tree": _as_tensor(text.encode())})


def unpack(data: bytes, source: object, device: torch.device | str = "cpu") -> Any:
    """Tensors that were not on the CPU go to `device`."""

    def value(node: Any) -> Any:
        if isinstance(node, list):
            return [value(part) for part in node]
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "bytes":
            return tensors[content].numpy().tobytes()
        if kind in ("tensor", "on_device"):
            return tensors[content].to("cpu" if kind == "tensor" else device, copy=True)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(value(content)))
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](value(content))
        return _MAKERS[kind](*value(content))

    try:
        tensors = safetensors.torch.load(data)
        return value(json.loads(tensors["tree"].numpy().tobytes()))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"The extras of '{source}' were not written from Python, or by a later release. Open "
            "it with the program that saved it."
        ) from error
