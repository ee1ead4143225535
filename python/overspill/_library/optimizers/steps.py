"""Clips and steps between passes, once the gradients are complete."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from overspill._core import UsageError
from overspill._library.integration import StepChecks
from overspill._library.optimizers.moment_owners import MomentOwners
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import current_stream
from overspill._library.parameters.refusals import ParameterPlaces
from overspill._library.parameters.transposes import Transposes
from overspill._library.passes.parts import Parts
from overspill._library.passes.turns import users_thread
from overspill._support.interrupts import with_cleanup

if TYPE_CHECKING:
    from overspill._core import _Group


class Steppable(Held):
    """What an optimizer needs of an offloaded parameter."""

    #: An optimizer has only parameters, and finds their engine's steps here.
    steps: Steps

    @abc.abstractmethod
    def zero_grad(self, *, drop: bool) -> None: ...


class StepRequest(NamedTuple):
    #: Its number. See `MomentOwners`.
    optimizer: int
    weights: list[Held]
    groups: list[_Group]


class Steps:
    """`clip`, `step` and `backward_and_step` return the global norm of the gradients."""

    def __init__(self, parts: Parts, places: ParameterPlaces, checks: StepChecks) -> None:
        self.rank = parts.core.rank
        self._core = parts.core
        self._device = parts.device
        self._weights = parts.weights
        self._gradients = parts.gradients
        self._lock = parts.lock
        self._last_uses = parts.last_uses
        self._passes = parts.passes
        self._turns = parts.turns
        self._places = places
        self._checks = checks
        self.owners = MomentOwners(parts.core)
        self._transposes = Transposes(parts.weights)

    def clip(self, max_norm: float) -> float:
        self._wait_for_the_group("clipping")
        return self._as_trainer(
            "clipping", lambda: self._core.clip_grad_norm(max_norm, current_stream(self._device))
        )

    def step(self, request: StepRequest) -> float:
        self._wait_for_the_group("a step")
        stream = current_stream(self._device)
        return self._stepping(request, lambda: self._core.step(request.groups, stream))

    def backward_and_step(self, loss: Tensor, request: StepRequest) -> float:
        if self._turns.mine():
            self.require_between_passes()
        of_others = self._turns.wait_for_other_backwards("backward_and_step")

        def step() -> float:
            try:
                self._core.begin_step(request.groups)
                self._last_uses.count_calls(loss, of_others)
                self._passes.run_backward(loss)
                self._wait_for_the_group("backward_and_step")
                return self._core.finish_step(current_stream(self._device))
            except BaseException:
                self._core.abandon_step()  # It does nothing unless the step is running.
                raise

        return self._stepping(request, step)

    def settle_gradients(self) -> None:
        """Refuses gradients that cannot be used, and applies pending `zero_grad` calls."""
        self._wait_for_the_group("a save or a look at the gradients")
        self._settle()

    def _wait_for_the_group(self, purpose: str) -> None:
        if self._turns.mine():
            self.require_between_passes()
            self._turns.wait_until_alone(purpose)
            self._turns.wait_for_collective()

    def _settle(self) -> None:
        self.require_between_passes()
        if self._gradients.incomplete:
            raise UsageError(
                "The last backward pass ended in an exception, so its gradients are incomplete. "
                "Call zero_grad() to drop the step."
            )
        self._places.require_unchanged()
        self._transposes.after_step()  # In case the last step was cut short.
        self._gradients.apply_resets()

    def prepare_load(self) -> None:
        self._wait_for_the_group("a load")
        self.require_between_passes()
        self._gradients.apply_resets()
        self._transposes.forget()
        # Before the load, since Ctrl-C may land just after the weights have changed.
        self._outdate_graphs([held.parameter for held in self._weights])

    def _as_trainer(self, purpose: str, work: Callable[[], float]) -> float:
        def settled() -> float:
            self._settle()
            self._lock.note_trainer(users_thread())
            return work()

        return self._passes.exclusively(purpose, settled)

    def require_between_passes(self) -> None:
        if self._passes.active:
            raise UsageError(
                "Clip, step, save and load after backward, not from a module or a hook."
            )

    def _stepping(self, request: StepRequest, work: Callable[[], float]) -> float:
        def outdate() -> None:
            self._outdate_graphs([h.parameter for h in self._weights if h.parameter.requires_grad])

        def step() -> float:
            self._checks.before_step()
            self.owners.claim(request.optimizer, request.weights)
            self._transposes.before_step()
            norm = work()
            self._transposes.after_step()
            return norm

        return self._as_trainer("a step", lambda: with_cleanup(step, outdate))

    def _outdate_graphs(self, changed: list[Tensor]) -> None:
        self._last_uses.reset()
        # Autograd then refuses a backward pass that would mix old and new weights.
        torch.autograd.graph.increment_version(changed)
