"""The unit in which a model's arithmetic and memory are estimated."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Product:
    """One token's product with a matrix. An expert's is scaled by its chance of being chosen."""

    weights: float
    #: The input's width plus the output's.
    widths: float
    input_width: int
    trainable: bool
    module: nn.Module
    output_width: int
    #: The share of the tokens that meet each matrix.
    chance: float
    #: Whether the matrix is stored in 4 bits, and expanded for each use.
    packed: bool
