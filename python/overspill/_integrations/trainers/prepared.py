"""What `prepare` puts around an optimizer, and around a model's forward method."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import convert_to_fp32
from torch import nn
from torch.optim import Optimizer

from overspill._integrations.trainers.offloaded_model import parameters_of
from overspill._library.api.engine import adopt
from overspill._library.api.weights import Held, follow_split


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """accelerate's wrapper. Its model may be offloaded later, by another call of `prepare`."""

    optimizer: Optimizer

    @property
    def step_was_skipped(self) -> bool:
        return getattr(self.optimizer, "step_was_skipped", False)

    def follow_offload(self) -> None:
        follow_split(self.optimizer)
        if any(held and held.trainable for held in map(Held.of, parameters_of(self.optimizer))):
            adopt(self.optimizer)


class _UnderAutocast:
    """Runs `forward` under autocast. With accelerate's closure, a deep copy runs the original."""

    __wrapped__: Callable[..., Any]

    def __init__(self, forward: Callable[..., Any], accelerator: Any) -> None:
        functools.update_wrapper(self, forward, updated=())
        #: None once it is turned off. It stays in place, since something may have wrapped it.
        self.accelerator = accelerator

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator is None:
            return self.__wrapped__(*args, **kwargs)
        with self.accelerator.autocast():
            result = self.__wrapped__(*args, **kwargs)
        return convert_to_fp32(result)


def set_autocast(model: nn.Module, accelerator: Any) -> None:
    """Runs the model under this accelerator's autocast, or with None under none."""
    forward = inspect.unwrap(model.forward, stop=lambda each: isinstance(each, _UnderAutocast))
    if isinstance(forward, _UnderAutocast):
        forward.accelerator = accelerator
    elif accelerator is not None:
        model.forward = _UnderAutocast(model.forward, accelerator)
