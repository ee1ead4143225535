"""AdamW, with its state and its work in the engine."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from overspill._core import ConfigError, UsageError
from overspill._library.optimizers.moment_owners import OPTIMIZERS, register
from overspill._library.optimizers.rules import adam_group
from overspill._library.optimizers.steps import (
    StepRequest,
    Steps,
    ids_by_group,
    slots_of,
    zero_grad,
)
from overspill._library.parameters.splits import follow_split


def _state_elsewhere(*_: object) -> NoReturn:
    raise UsageError(
        "The optimizer's state is in the engine. Save it with Engine.save, or read a parameter's "
        "with Engine.full_state. For a state_dict, give Engine.adopt a torch.optim.AdamW in place "
        "of this optimizer."
    )


def _state_is_kept(*_: object) -> NoReturn:
    raise UsageError(
        "The optimizer's state is in the engine, where it cannot be set or cleared. Restore it "
        "with Engine.load. To start afresh, make a new optimizer."
    )


class _NoState(dict[Tensor, Any]):
    """Empty for libraries that move every state to a device. Reading or resetting one raises."""

    __missing__ = _state_elsewhere
    __setitem__ = __delitem__ = clear = pop = _state_is_kept


class AdamW(torch.optim.Optimizer):
    """PyTorch's AdamW for offloaded parameters, with the same defaults, groups and arithmetic."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        #: Whether the last step had a gradient that was not finite, and so changed nothing.
        self.step_was_skipped = False
        #: The global norm of the last step's gradients, after any clipping.
        self.grad_norm: float | None = None
        follow_split(self)
        register(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Consumes the gradients. The work runs under the next forward pass.

        A step whose gradients are not finite is skipped on all ranks, and sets `step_was_skipped`.
        The tenth in a row raises NonFiniteError.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        steps, request = self._request()
        self.step_was_skipped = True  # It stays so if the engine raises.
        self.grad_norm = steps.step(request)
        self.step_was_skipped = not math.isfinite(self.grad_norm)
        return loss

    def backward_and_step(self, loss: Tensor) -> None:
        """The step's last backward pass and its update, at once. There is no clipping.

        Each shard is updated as soon as its gradient is ready, so the step can end halfway:
        - A shard whose gradient is not finite keeps its state. The others are updated, and every
          rank raises NonFiniteError.
        - After an exception in backward, the updated units keep their step, and the other gradients
          are dropped.
        Call `zero_grad()`, and then save or train on. Each shard counts only the steps that it
        took. Use `backward` and `step` if a bad step must be skipped as a whole.
        """
        steps, request = self._request()
        self.grad_norm = steps.backward_and_step(loss, request)
        self.step_was_skipped = False
        self._opt_called = True  # Schedulers look for a step before their own.

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grad(self, set_to_none)

    @property  # type: ignore[override]
    def state(self) -> dict[Tensor, Any]:
        return _NoState()

    @state.setter
    def state(self, value: object) -> None:
        if hasattr(self, "grad_norm"):  # The base class sets it as it is built.
            _state_is_kept()

    def state_dict(self) -> dict[str, Any]:
        _state_elsewhere()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _state_is_kept()

    def __getstate__(self) -> dict[str, Any]:
        _state_elsewhere()

    def _request(self) -> tuple[Steps, StepRequest]:
        steps, slots = slots_of(self)
        groups = []
        for ids, group in zip(ids_by_group(self, slots), self.param_groups, strict=True):
            for option in ("amsgrad", "maximize"):
                if group.get(option):
                    raise ConfigError(f"AdamW's {option} is not supported. Leave it out.")
            groups.append(adam_group(ids, group))
        return steps, StepRequest(OPTIMIZERS[self], [slot.held for slot in slots], groups)
