"""Multiplies rows by a weight, with a Triton kernel."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(rows, weight, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < width, tl.program_id(0) * width + columns
    product = tl.load(rows + places, mask=inside) * tl.load(weight + columns, mask=inside)
    tl.store(out + places, product, mask=inside)


def scale(rows, weight):
    rows, width = rows.contiguous(), len(weight)
    out = torch.empty_like(rows)
    scale_kernel[(len(rows),)](rows, weight, out, width, triton.next_power_of_2(width))
    return out


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows, weight)
        return scale(rows, weight)

    @staticmethod
    def backward(ctx, gradient):
        rows, weight = ctx.saved_tensors
        return scale(gradient, weight), (gradient * rows).sum(0)
