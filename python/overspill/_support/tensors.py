"""How tensors cross to the C++ engine."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from overspill._core import DType

DTYPES = {torch.float32: DType.FP32, torch.bfloat16: DType.BF16}


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def tensor_at(address: int, size: int, dtype: torch.dtype) -> Tensor:
    """A tensor over `size` bytes of host memory that the engine owns."""
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
