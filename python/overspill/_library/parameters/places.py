"""Notices a parameter that was replaced or unfrozen after offload."""

from __future__ import annotations

from torch import nn

from overspill._core import UsageError
from overspill._library.parameters.held import Held


class ParameterPlaces:
    """It holds no module. One that keeps a result of its forward could otherwise never be freed."""

    def __init__(self) -> None:
        self._places: list[tuple[dict[str, nn.Parameter | None], str, Held]] = []

    def note(self, model: nn.Module) -> None:
        """Call it once the model's parameters are guards."""
        self._places = [
            (module._parameters, name, held)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if (held := Held.of(parameter))
        ]

    def require_unchanged(self) -> None:
        for parameters, name, held in self._places:
            if parameters.get(name) is not held.parameter:
                raise UsageError(
                    f"'{held.name}' was replaced after offload, so the engine would train a "
                    "weight that the model no longer uses. Change it in place, with copy_. Add "
                    "or remove pruning, weight norm and parametrizations before offload, and "
                    "put no adapter on nn.MultiheadAttention."
                )
            if held.parameter.requires_grad and not held.trainable:
                raise UsageError(
                    f"'{held.name}' was frozen at offload, so it has no optimizer state. Offload "
                    "it trainable, and freeze it afterwards for as long as you need."
                )
