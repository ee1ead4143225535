"""A 4-bit linear layer whose codes and scales are both parameters, so that both are offloaded.

bitsandbytes' own layer keeps its scales outside the parameters, casts its bias in place, and on a
CPU repacks its weight in evaluation. This one gives bitsandbytes ordinary copies for one product
at a time, so no kernel sees a guard and autograd keeps no weight.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.functional import QuantState
from torch import Tensor, nn

from overspill._core import CheckpointError
from overspill._library.api.weights import Guard, Pending, realise

#: Each part of the scales starts at a multiple of this, for kernels with vector loads.
_ALIGNMENT = 128


@dataclass(frozen=True)
class Format:
    """How one matrix is quantised. Its scales are the parts of a `QuantState`, end to end.

    They are held as bytes, which no cast of the model's floats can round.
    """

    shape: torch.Size
    #: Of the matrix before it was quantised.
    dtype: torch.dtype
    quant_type: str
    blocksize: int
    #: With double quantisation, how many of the blocks' scales share a scale. Otherwise None.
    nested_blocksize: int | None

    @property
    def code_bytes(self) -> int:
        return math.ceil(self.shape.numel() / 2)

    @cached_property
    def parts(self) -> dict[str, tuple[torch.dtype, int]]:
        """The dtype and length of each part of the scales, by its name in bitsandbytes' files."""
        blocks = math.ceil(self.shape.numel() / self.blocksize)
        if self.nested_blocksize is None:
            return {"absmax": (torch.float32, blocks), "quant_map": (torch.float32, 16)}
        return {
            "absmax": (torch.uint8, blocks),
            "quant_map": (torch.float32, 16),
            "nested_absmax": (torch.float32, math.ceil(blocks / self.nested_blocksize)),
            "nested_quant_map": (torch.float32, 256),
            "nested_offset": (torch.float32, 1),
        }

    @cached_property
    def _padded_sizes(self) -> list[int]:
        sizes = (dtype.itemsize * length for dtype, length in self.parts.values())
        return [math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in sizes]

    @property
    def scale_bytes(self) -> int:
        return sum(self._padded_sizes)

    def join(self, parts: Mapping[str, Any]) -> Tensor:
        scales = torch.zeros(self.scale_bytes, dtype=torch.uint8, device="cpu")
        for name, place in self._split(scales).items():
            values = torch.as_tensor(parts[name], dtype=place.dtype, device="cpu")
            place.copy_(values.view(place.shape))
        return scales

    def state(self, scales: Tensor) -> QuantState:
        parts = self._split(_in_memory(scales))
        offset = nested = None
        if self.nested_blocksize is not None:
            offset = parts["nested_offset"][0]
            nested = QuantState(
                parts["nested_absmax"],
                code=parts["nested_quant_map"],
                blocksize=self.nested_blocksize,
                dtype=torch.float32,
            )
        return QuantState(
            parts["absmax"],
            shape=self.shape,
            code=parts["quant_map"],
            blocksize=self.blocksize,
            quant_type=self.quant_type,
            dtype=self.dtype,
            offset=offset,
            state2=nested,
        )

    def _split(self, scales: Tensor) -> dict[str, Tensor]:
        places = zip(self.parts.items(), scales.split(self._padded_sizes), strict=True)
        return {name: place.view(dtype)[:length] for (name, (dtype, length)), place in places}


class Params4bit(Guard):
    """The codes of a matrix. PEFT and transformers tell a 4-bit weight by this class's name."""

    format: Format
    scales: Tensor

    @property
    def quant_state(self) -> QuantState:
        return self.format.state(self.scales)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = super().__deepcopy__(memo)
        if isinstance(result, Guard):
            result.__class__ = Params4bit
        return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Params4bit) -> Tensor:
        ctx.weight = weight
        state = weight.format.state(weight.scales)
        bias = None if bias is None else _in_memory(bias)
        result: Tensor = bnb.matmul_4bit(x, _in_memory(weight), quant_state=state, bias=bias)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            state = ctx.weight.format.state(ctx.weight.scales)
            matrix = bnb.functional.dequantize_4bit(_in_memory(ctx.weight), state)
            of_x = gradient @ matrix.to(gradient.dtype)
        if ctx.needs_input_grad[1]:
            of_bias = gradient.sum_to_size(gradient.shape[-1])
        return of_x, of_bias, None


class Linear4bit(bnb.nn.Linear4bit):  # type: ignore[misc]
    """PEFT wraps it as it does bitsandbytes' layer."""

    @classmethod
    def adopt(cls, layer: Any, form: Format, codes: Guard, scales: Guard) -> None:
        """Turns one of bitsandbytes' layers into this class, in place."""
        layer.__class__ = cls
        weight: Any = nn.Parameter(codes, requires_grad=False)
        weight.__class__ = Params4bit
        weight.format, weight.scales = form, nn.Parameter(scales, requires_grad=False)
        # PEFT reads these, and passes them to bitsandbytes when it merges an adapter.
        weight.quant_type, weight.blocksize = form.quant_type, form.blocksize
        weight.compress_statistics = form.nested_blocksize is not None
        weight.quant_storage = layer.quant_storage = torch.uint8
        layer.weight = weight
        # nf4 and fp4 have the same sizes, so only the name keeps their checkpoints apart.
        layer.register_parameter(f"scales_{form.quant_type}", weight.scales)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, bnb.nn.Params4bit):  # PEFT has merged an adapter into it.
            merged: Tensor = super().forward(x)
            return merged
        dtype = self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        result: Tensor = _Product.apply(x.to(dtype), bias, self.weight)
        return result.to(x.dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if isinstance(self.weight, bnb.nn.Params4bit):
            super()._save_to_state_dict(destination, prefix, keep_vars)
        else:  # bitsandbytes would fetch the scales, to list them a second time.
            nn.Linear._save_to_state_dict(self, destination, prefix, keep_vars)


def dequantize(layer: Linear4bit) -> Tensor:
    """It also works after PEFT's merge, which puts bitsandbytes' own weight in the layer."""
    weight = layer.weight
    matrix: Tensor = bnb.functional.dequantize_4bit(_in_memory(weight.data), weight.quant_state)
    return matrix


def unread_matrix(
    layer: Any, codes: Tensor, scales: Tensor, quant_type: str, dtype: torch.dtype
) -> Tensor:
    """The weight for a plain `layer`, from the codes and scales that a checkpoint holds for it.

    A checkpoint does not store the block sizes, so they are inferred from the size of the scales.
    """
    transposed = not isinstance(layer, nn.Linear)  # As GPT-2's layers are.
    shape = layer.weight.T.shape if transposed else layer.weight.shape
    sizes = itertools.product([64 << n for n in range(7)], [256, None])
    forms = (Format(shape, dtype, quant_type, *size) for size in sizes)
    form = next((form for form in forms if form.scale_bytes == scales.numel()), None)
    if form is None or form.code_bytes != codes.numel():
        raise CheckpointError("A 4-bit weight does not fit the base's config. Add --no-merge.")

    def make() -> Tensor:
        matrix: Tensor = bnb.functional.dequantize_4bit(realise(codes), form.state(realise(scales)))
        return matrix.T if transposed else matrix

    like = torch.empty(layer.weight.shape, dtype=dtype, device="meta")
    return Guard(Pending("a 4-bit weight", like, make=make))


def _in_memory(tensor: Tensor) -> Tensor:
    return tensor.in_memory() if isinstance(tensor, Guard) else tensor
