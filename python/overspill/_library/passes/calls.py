"""The running calls of modules, and what each must undo as it ends."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from overspill._library.parameters.held import Held
from overspill._library.parameters.lent import LentWeights
from overspill._library.passes.backward import Backward
from overspill._library.passes.lock import Ticket

#: For each parameter of one unit, the layers that have it and its names there.
UnitPlaces = dict[Held, list[tuple[nn.Module, str]]]
#: The same by unit, for all the parameters within a module.
Places = dict[int, UnitPlaces]


class Scope:
    """A stretch of code that uses the engine."""

    #: Only a thread's outermost scope has a ticket for the lock.
    ticket: Ticket | None = None


class Call(Scope):
    """One call of a module. It records each change before making it. See Note [Ctrl-C]."""

    def __init__(self, places: Places) -> None:
        self.places = places
        #: The parameters that the call has replaced, by layer and name.
        self.swapped: dict[tuple[nn.Module, str], Any] = {}
        #: The thread whose autocast cache the call has turned off.
        self.uncached: int | None = None
        #: Whether this is the outermost call, and so a whole forward pass.
        self.is_pass = False


class CallStack(list[Call]):
    """The running calls, outermost first. Only the holder of the lock may change it."""

    def __init__(self, lent: LentWeights) -> None:
        self._lent = lent

    def of_unit(self, unit: int) -> Call | None:
        """The innermost call whose module has parameters of the unit."""
        for call in reversed(self):
            if unit in call.places:
                return call
        return None

    def push(self, call: Call) -> None:
        self.append(call)
        # Autocast would keep its cast of every weight that is a leaf, as all are under no_grad.
        if torch.is_autocast_cache_enabled():
            call.uncached = get_ident()
            torch.set_autocast_cache_enabled(False)

    def swap(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        """Replaces a parameter until the innermost call ends."""
        self[-1].swapped.setdefault((module, name), module._parameters[name])
        module._parameters[name] = tensor  # type: ignore[assignment]

    def unwind(self, depth: int, backward: Backward | None) -> None:
        """Ends all calls but the outermost `depth`. `backward` is the open pass, if any."""
        while len(self) > depth:
            call = self[-1]
            for (module, name), original in call.swapped.items():
                module._parameters[name] = original
                # Removing a parametrization puts what is not a Parameter among the buffers.
                module._buffers.pop(name, None)
            if call.uncached is not None and call.uncached == get_ident():
                torch.set_autocast_cache_enabled(True)
            if backward is None:
                self._lent.take_back(call)
            else:
                self._lent.hand_over(call, backward)
            self.pop()
