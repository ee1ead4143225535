"""How tensors cross to the C++ engine."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from overspill._core import DType

#: What the engine can train. It holds frozen tensors of the other types as bytes.
DTYPES = {torch.float32: DType.FP32, torch.bfloat16: DType.BF16}

#: As safetensors spells them.
ELEMENT_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


def held_as(dtype: torch.dtype) -> DType:
    return DTYPES.get(dtype, DType.BYTES)


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def tensor_at(address: int, size: int, dtype: torch.dtype) -> Tensor:
    """A tensor over `size` bytes of host memory that the engine owns."""
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
