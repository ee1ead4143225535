"""Makes checkpointing recompute a unit the way that its forward ran: compiled or not.

The two ways save different tensors, and checkpointing pairs them up only by order and shape.
"""

from __future__ import annotations

import torch

from overspill._core import UsageError
from overspill._library.passes.backward import in_backward
from overspill._library.passes.routing import in_function_forward


class Recomputation:
    """Remembers the compiler of a unit's last forward that backward can recompute."""

    def __init__(self) -> None:
        self._compiler: object = None
        self._has_graphs = False
        #: Autograd's nodes with a lower sequence number were made under another compiler.
        self._since = 0

    def compiler_for_call(self, compiler: object) -> object:
        """`compiler` is the one that the call comes with, or None."""
        if in_backward():
            return self._of_forward() if compiler is None else compiler
        if torch.is_grad_enabled():
            now = torch._C._autograd._get_sequence_nr()
            if now < self._since:  # Each thread counts from zero.
                self._since = 0
            if compiler is not self._compiler and self._has_graphs:
                self._since = now
            self._compiler, self._has_graphs = compiler, True
        elif in_function_forward() and not self._has_graphs:
            self._compiler = compiler  # Reentrant checkpointing is right either way, but slower.
        return compiler

    def _of_forward(self) -> object:
        node = torch._C._current_autograd_node()
        if node is not None and node._sequence_nr() < self._since:
            raise UsageError(
                "A checkpointed block has run both compiled and uncompiled since this loss's "
                "forward pass, so it cannot be recomputed as it was. Call the model the same way "
                "each time, or run backward in between."
            )
        return self._compiler
