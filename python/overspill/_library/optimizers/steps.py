"""Clips and steps between passes, once the gradients are complete."""

from __future__ import annotations

import abc
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from overspill._core import DType, UsageError
from overspill._library.integration import StepChecks
from overspill._library.optimizers.moment_owners import MomentOwners
from overspill._library.optimizers.own_steps import OwnStep
from overspill._library.optimizers.rules import ADAM, own_group
from overspill._library.optimizers.shadow import Shadow, Slot
from overspill._library.optimizers.stored_states import StoredStates
from overspill._library.parameters.held import Held
from overspill._library.parameters.host_copies import HostCopies
from overspill._library.parameters.leases import current_stream
from overspill._library.parameters.refusals import ParameterPlaces
from overspill._library.parameters.transposes import Transposes
from overspill._library.passes.parts import Parts
from overspill._library.passes.turns import users_thread
from overspill._support.attendance import Attendance
from overspill._support.interrupts import with_cleanup
from overspill._support.tensors import bytes_of

if TYPE_CHECKING:
    from overspill._core import _Group

_Result = TypeVar("_Result")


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
    #: See `StoredStates.kinds`.
    kind: str = ADAM.kind
    is_adopted: bool = False

    @property
    def name(self) -> str:
        """Tells the optimizer from the engine's others, also in a resumed program."""
        return f"{self.kind} from {min(held.name for held in self.weights)}"


def slots_of(optimizer: Optimizer) -> tuple[Steps, list[Slot]]:
    """The optimizer's engine, and its trainable weights."""
    engines, slots = set(), []
    for number, group in enumerate(optimizer.param_groups):
        for index, parameter in enumerate(group["params"]):
            held = Steppable.of(parameter)
            if held is None and parameter.requires_grad:
                raise UsageError(
                    f"The optimizer has a parameter of shape {list(parameter.shape)} that no "
                    "engine holds. Add it to the model before offload, or give it to an "
                    "optimizer of its own."
                )
            if held is not None and held.trainable:
                engines.add(held.steps)
                slots.append(Slot(held, number, index))
    if len(engines) != 1:
        raise UsageError(
            f"The optimizer has trainable parameters of {len(engines)} offloaded models. Give "
            "each trained model one, or offload them together: in an nn.ModuleList, or in one "
            "call of the Accelerator's prepare."
        )
    return engines.pop(), slots


def ids_by_group(optimizer: Optimizer, slots: list[Slot]) -> list[list[tuple[int, int]]]:
    ids: list[list[tuple[int, int]]] = [[] for _ in optimizer.param_groups]
    for slot in slots:
        ids[slot.group].append(slot.held.id)
    return ids


def zero_grad(optimizer: Optimizer, set_to_none: bool = True) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (held := Steppable.of(parameter)) and held.trainable:
                held.zero_grad(drop=set_to_none)


class Steps:
    """`clip`, `step` and `backward_and_step` return the global norm of the gradients."""

    def __init__(
        self,
        parts: Parts,
        places: ParameterPlaces,
        checks: StepChecks,
        copies: HostCopies,
        attendance: Attendance,
    ) -> None:
        self.copies, self.attendance = copies, attendance
        self.with_all_ranks = parts.passes.with_all_ranks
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
        self.states = StoredStates(parts.core, copies)
        self.owners = MomentOwners(parts.core, self.states)
        self._transposes = Transposes(parts.weights)

    def clip(self, max_norm: float) -> float:
        self._wait_for_the_group("clipping")
        return self._as_trainer(
            "clipping", lambda: self._core.clip_grad_norm(max_norm, current_stream(self._device))
        )

    def step(self, request: StepRequest) -> float:
        self._wait_for_the_group("a step")
        return self._stepping(request, lambda: self._conclude(request.groups))

    def own_step(self, request: StepRequest, shadow: Shadow, slots: list[Slot]) -> float:
        """A step that the optimizer computes itself. Unlike `step`, it can end halfway."""
        self._wait_for_the_group("a step")
        gradients, stream = self._gradients, current_stream(self._device)
        own = OwnStep(self._core, self.states, shadow, self._device)

        def step() -> float:
            trained = [held.id for held in self._weights if held.trainable]
            if math.isfinite(self._core.grad_norm(trained, stream)):
                due = (slot for slot in slots if gradients.is_defined(slot.held))
                changes = own.run([slot for slot in due if not gradients.is_consumed(slot.held)])
                shadow.apply(changes)
                self.states.progress.setdefault(request.name, {}).update(changes)
            return self._conclude([own_group([held.id for held in request.weights])])

        try:
            return self._stepping(request, step)
        except BaseException as error:
            if own.done:  # Another try would update those twice.
                gradients.consumed.update(dict.fromkeys(request.weights, True))
                error.add_note(f"The step has updated {len(own.done)} tensors. Call zero_grad().")
            raise

    def _conclude(self, groups: list[_Group]) -> float:
        norm = self._core.step(groups, current_stream(self._device))
        if not math.isfinite(norm) and self.rank == 0:
            logging.getLogger("overspill").warning("Skipped a step: its gradients were not finite.")
        return norm

    def norm(self, weights: list[Steppable]) -> float:
        ids, stream = [held.id for held in weights], current_stream(self._device)
        return self._on_gradients("clipping", lambda: self._core.grad_norm(ids, stream))

    def scale_gradient(self, held: Held, factor: float) -> None:
        self._wait_for_the_group("an edit of a gradient")
        self.require_between_passes()
        self._gradients.scale(held, factor)

    def read_gradient(self, held: Held) -> Tensor:
        """In fp32 on the CPU."""
        values = torch.zeros(held.meta.shape, dtype=torch.float32, device="cpu")

        def read() -> None:
            if self._gradients.exists(held):
                stream = current_stream(self._device)
                self._core.read_gradient(held.id, DType.FP32, bytes_of(values), stream)

        self._on_gradients(f"a read of '{held.name}.grad'", read)
        return values

    def write_gradient(self, held: Held, values: Tensor) -> None:
        def write() -> None:
            floats = values.detach().to("cpu", torch.float32).reshape(-1).contiguous()
            self._core.write_gradient(held.id, floats, current_stream(self._device))
            self._gradients.consumed.pop(held, None)

        self._on_gradients(f"an edit of '{held.name}.grad'", write)

    def _on_gradients(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        def settled() -> _Result:
            self._settle()
            return work()

        self._wait_for_the_group(purpose)
        return self.with_all_ranks(purpose, settled)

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
        self._gradients.consumed.clear()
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
            self._require_zeroed(request.weights)
            self._checks.before_step(is_adopted=request.is_adopted)
            self.owners.claim(request.optimizer, request.weights, request.kind)
            self._transposes.before_step()
            norm = work()
            taken = filter(self._gradients.is_defined, request.weights)
            self._gradients.consumed.update(dict.fromkeys(taken, request.is_adopted))
            self._transposes.after_step()
            return norm

        return self._as_trainer("a step", lambda: with_cleanup(step, outdate))

    def _require_zeroed(self, weights: list[Held]) -> None:
        if left := next(filter(self._gradients.consumed.get, weights), None):
            raise UsageError(
                f"The gradient of '{left.name}' was not zeroed after the last step. PyTorch would "
                "use it again, but the engine's step has consumed it. Call zero_grad() between "
                "the steps."
            )

    def _outdate_graphs(self, changed: list[Tensor]) -> None:
        for held in self._weights:
            held.host_copy = None
        self._last_uses.reset()
        # Autograd then refuses a backward pass that would mix old and new weights.
        torch.autograd.graph.increment_version(changed)
