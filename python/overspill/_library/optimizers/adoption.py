"""Takes over a PyTorch optimizer in place: its `step`, its `state` and its state dict."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from overspill import _core
from overspill._core import ConfigError, UsageError
from overspill._library.optimizers import layouts, rules
from overspill._library.optimizers.layouts import State, map_leaves
from overspill._library.optimizers.moment_owners import OPTIMIZERS, register
from overspill._library.optimizers.shadow import Shadow, Slot
from overspill._library.optimizers.state_view import StateSource, StateView
from overspill._library.optimizers.steps import (
    Steppable,
    StepRequest,
    Steps,
    ids_by_group,
    slots_of,
    zero_grad,
)
from overspill._library.optimizers.trial import require_adoptable
from overspill._library.parameters.guard import Guard
from overspill._library.parameters.held import Held
from overspill._library.parameters.splits import follow_split


def adopt(optimizer: Optimizer, core: _core.Engine | None = None) -> None:
    """See `Engine.adopt`. Without `core`, the optimizer's parameters say which engine it is."""
    if not isinstance(optimizer, Optimizer):
        raise ConfigError(f"adopt takes a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    if len(inner) == 1 and "param_groups" not in vars(optimizer):  # A trainer's wrapper.
        adopt(inner[0], core)
        return
    follow_split(optimizer)
    steps, slots = slots_of(optimizer)
    if core is not None and slots[0].held.core is not core:
        raise ConfigError("The optimizer's parameters are another engine's. Call that one's adopt.")
    if optimizer not in OPTIMIZERS:
        steps.with_all_ranks("adopt", Adoption(optimizer).take_over)


def is_in_engine(optimizer: Optimizer) -> bool:
    """Whether it is adopted, or an `overspill.AdamW`."""
    return optimizer in OPTIMIZERS


@functools.cache
def refuse_other_optimizers() -> None:
    """From now on. They would work through `.grad`, with no master weights and no offloading."""
    register_optimizer_step_pre_hook(_require_adopted)


def _require_adopted(optimizer: Optimizer, *_: Any) -> None:
    for group in () if is_in_engine(optimizer) else optimizer.param_groups:
        for held in filter(None, map(Held.of, group["params"])):
            if held.parameter.requires_grad:
                raise UsageError(
                    f"'{held.name}' is in the engine, and this {type(optimizer).__name__} is not. "
                    "Call engine.adopt(optimizer) before its first step."
                )


def adoption_of(optimizer: Optimizer) -> Adoption | None:
    found = vars(optimizer).get("adoption")
    return found if isinstance(found, Adoption) else None


def _step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    optimizer.adoption.step()
    return loss


def _in_fp32(state: State) -> State:
    """An optimizer makes its state in the parameter's dtype, and here that is the master's."""

    def widened(leaf: Any) -> Any:
        if isinstance(leaf, Guard):
            leaf = leaf.in_memory()
        return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype == torch.bfloat16 else leaf

    result: State = map_leaves(widened, dict(state))
    return result


class Adoption(StateSource):
    """It finds the engine through the parameters each time, since a resume may replace it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer: Any = optimizer
        self._kernel = rules.kernel_for(optimizer)
        kind = type(optimizer)
        self.kind = self._kernel.kind if self._kernel else f"{kind.__qualname__}'s own step"
        self.shared = {k: v for k, v in optimizer.state.items() if not isinstance(k, Tensor)}
        self._view = StateView(self)

    def take_over(self) -> None:
        optimizer = self._optimizer
        steps, slots = slots_of(optimizer)
        given = {s.held: optimizer.state.get(s.held.parameter) for s in slots}
        earlier = {held: state for held, state in given.items() if state}
        self._require_supported(slots, earlier)
        register(optimizer)
        optimizer.adoption = self
        for held, state in earlier.items():
            # A checkpoint that was loaded first wins over what a constructor has made.
            is_loaded = steps.owners.is_unclaimed(held) and self._has_state(steps, held)
            if state.get("step", 0) or not is_loaded:
                self.write(held, state)
        step: Any = Optimizer.profile_hook_step(_step)
        step._wrapped_by_lr_sched = True  # Or a scheduler would warn that it was replaced.
        vars(optimizer).update(
            state=self._view,
            step=MethodType(step, optimizer),
            zero_grad=MethodType(zero_grad, optimizer),
            state_dict=self.state_dict,
            load_state_dict=self.load_state_dict,
            step_was_skipped=False,
        )
        optimizer._step_supports_amp_scaling = False  # So GradScaler unscales, also if `fused`.
        if self._kernel:  # Another class may have its own use for these names.
            vars(optimizer).update(grad_norm=None, backward_and_step=self.backward_and_step)
        if all(steps.owners.is_unclaimed(slot.held) for slot in slots if slot.held not in earlier):
            self.resume()

    def resume(self) -> None:
        """Takes back what its steps had changed outside the parameters' state, after a load."""
        steps, slots = slots_of(self._optimizer)
        self._shadow().apply(steps.states.progress.get(self._request(slots).name, {}))

    def step(self) -> None:
        optimizer = self._optimizer
        steps, slots = slots_of(optimizer)
        request = self._request(slots)
        optimizer._opt_called = optimizer.step_was_skipped = True  # The last stays if it raises.
        if self._kernel:
            norm = optimizer.grad_norm = steps.step(request)
        else:
            norm = steps.own_step(request, self._shadow(), slots)
        optimizer.step_was_skipped = not math.isfinite(norm)

    def backward_and_step(self, loss: Tensor) -> None:
        """As that of `overspill.AdamW`."""
        optimizer = self._optimizer
        steps, slots = slots_of(optimizer)
        request = self._request(slots)._replace(is_adopted=False)  # It needs no zero_grad.
        optimizer.grad_norm = steps.backward_and_step(loss, request)
        optimizer._opt_called, optimizer.step_was_skipped = True, False

    def state_dict(self) -> dict[str, Any]:
        optimizer = self._optimizer
        steps, _ = slots_of(optimizer)

        def read() -> dict[Any, Any]:
            steps.attendance.require_all("the optimizer's state_dict")
            return {held.parameter: self.read(held) for held in self.weights_with_state()}

        try:
            optimizer.state = steps.with_all_ranks("state_dict", read) | self.shared
            state_dict: dict[str, Any] = type(optimizer).state_dict(optimizer)
        finally:
            optimizer.state = self._view
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's own would put all state on the device, and round it to the weights' dtype."""
        optimizer = self._optimizer
        steps, slots = slots_of(optimizer)
        groups = optimizer.param_groups
        parameters = [group["params"] for group in groups]
        nothing = torch.zeros((), dtype=torch.float32, device="cpu")
        stand_ins = [[nothing.expand(p.shape) for p in group] for group in parameters]
        try:
            optimizer.state = defaultdict(dict)
            optimizer.param_groups = [
                group | {"params": tensors}
                for group, tensors in zip(groups, stand_ins, strict=True)
            ]
            type(optimizer).load_state_dict(optimizer, state_dict)
            loaded, settings = optimizer.state, optimizer.param_groups
        finally:
            optimizer.state, optimizer.param_groups = self._view, groups
        states = {s: loaded.get(stand_ins[s.group][s.index], {}) for s in slots}
        for slot, state in states.items():
            self._require_fitting(slot.held, state, settings[slot.group])

        def write() -> None:
            for group, new, tensors in zip(groups, settings, parameters, strict=True):
                group.clear()
                group.update(new | {"params": tensors})
            self.shared = {k: v for k, v in loaded.items() if not isinstance(k, Tensor)}
            progress = steps.states.progress.setdefault(self._request(slots).name, {})
            progress.update({(1, key): value for key, value in self.shared.items()})
            for slot, state in states.items():
                self.write(slot.held, state)

        steps.with_all_ranks("load_state_dict", write)

    def weights_with_state(self) -> list[Held]:
        steps, slots = slots_of(self._optimizer)
        return [s.held for s in slots if self._has_state(steps, s.held) and self._names(s) != ()]

    def outline(self, held: Held) -> State:
        steps, slot = self._find(held)
        if slot is None or not self._has_state(steps, held):
            return {}
        if (names := self._names(slot)) is None:
            layout, shape = steps.states.layouts[held], held.meta.shape
            room = torch.empty(layouts.bytes_used(layout, shape), dtype=torch.uint8, device="meta")
            return layouts.unpack(layout, room, shape)
        return self._counted(held) | {name: held.meta.float() for name in names}

    def read(self, held: Held) -> State:
        steps, slot = self._find(held)
        if slot is None or not self._has_state(steps, held):
            return {}

        def read() -> State:
            if (names := self._names(slot)) is None:
                return steps.states.read(held)
            return self._counted(held) | steps.states.read_moments(held, names)

        return steps.with_all_ranks("a read of the optimizer's state", read)

    def write(self, held: Held, state: State) -> None:
        steps, slot = self._find(held)
        if slot is None:
            raise UsageError(
                f"'{held.name}' is frozen or not this optimizer's, so it has no state."
            )
        self._require_fitting(held, state, self._optimizer.param_groups[slot.group])
        state = _in_fp32(state)

        def write() -> None:
            steps.owners.claim(OPTIMIZERS[self._optimizer], [held], self.kind, even_frozen=True)
            names = self._names(slot)
            if names is None and state:
                steps.states.write(held, state)
            elif moments := [state[name] for name in names or () if state.get(name) is not None]:
                steps.states.write_moments(held, moments, int(state.get("step", 1)))
            else:
                steps.states.clear([held])

        steps.with_all_ranks("an edit of the optimizer's state", write)

    def _find(self, held: Held) -> tuple[Steps, Slot | None]:
        assert isinstance(held, Steppable)
        for number, group in enumerate(self._optimizer.param_groups):
            for index, parameter in enumerate(group["params"] if held.trainable else ()):
                if parameter is held.parameter:
                    return held.steps, Slot(held, number, index)
        return held.steps, None

    def _names(self, slot: Slot) -> tuple[str, ...] | None:
        group = self._optimizer.param_groups[slot.group]
        return self._kernel.moments(group) if self._kernel else None

    def _counted(self, held: Held) -> State:
        if self._kernel is not rules.ADAM:
            return {}
        count = held.core.step_count(held.id)
        return {"step": torch.tensor(count, dtype=torch.float32, device="cpu")}

    def _has_state(self, steps: Steps, held: Held) -> bool:
        states = steps.states
        has_any = states.has_state(held) if self._kernel else held in states.layouts
        is_ours = steps.owners.may_use(OPTIMIZERS[self._optimizer], held)
        return has_any and is_ours and states.kind_of(held) == self.kind

    def _shadow(self) -> Shadow:
        optimizer = self._optimizer
        return Shadow(type(optimizer), [vars(optimizer), self.shared, *optimizer.param_groups])

    def _request(self, slots: list[Slot]) -> StepRequest:
        optimizer = self._optimizer
        if optimizer.state is not self._view:
            raise UsageError(
                "The optimizer's state is in the engine, and `state` has been replaced. Call "
                "state.clear() or load_state_dict in place of that."
            )
        groups = []
        if self._kernel:
            for pair in zip(ids_by_group(optimizer, slots), optimizer.param_groups, strict=True):
                groups.append(rules.checked_group(self._kernel, *pair))
        weights = [slot.held for slot in slots]
        return StepRequest(OPTIMIZERS[optimizer], weights, groups, self.kind, is_adopted=True)

    def _require_supported(self, slots: list[Slot], earlier: dict[Held, State]) -> None:
        optimizer = self._optimizer
        name = type(optimizer).__name__
        if any(group.get("differentiable") for group in optimizer.param_groups):
            raise ConfigError("The engine's steps are not differentiable. Leave that option out.")
        own_step = vars(optimizer).get("step")
        if own_step is not None and not hasattr(own_step, "_wrapped_by_lr_sched"):
            raise ConfigError(f"Something has replaced the step of this {name}. Adopt it first.")
        for slot in slots:
            held, group = slot.held, optimizer.param_groups[slot.group]
            self._require_fitting(held, earlier.get(held, {}), group)
            if self._kernel:
                # Adam is the one optimizer that can use compact moments.
                needed = len(self._kernel.moments(group))
                if needed > held.moments and (held.moments or self._kernel is not rules.ADAM):
                    raise layouts.no_room(held, 4 * needed)
            elif held.is_rows and not getattr(optimizer, "updates_rows_apart", False):
                raise ConfigError(
                    f"'{held.name}' is a part of a stack of experts, and {name} may need the "
                    "stack whole. Raise device_memory until it is not split, or use AdamW or SGD."
                )
        if not self._kernel:
            require_adoptable(self._shadow(), slots, _Widened(earlier))

    def _require_fitting(self, held: Held, state: State, group: dict[str, Any]) -> None:
        if not self._kernel:
            layouts.pack(_in_fp32(state), held, held.meta.shape)
            return
        rules.checked_group(self._kernel, [], group)
        names = {*self._kernel.moments(group)}
        given = {key for key, value in state.items() if value is not None}
        wanted = names | ({"step"} if self._kernel is rules.ADAM else set())
        if (
            given
            and names
            and (given != wanted or {state[n].shape for n in names} != {held.meta.shape})
        ):
            raise ConfigError(
                f"The state for '{held.name}' is not that of {self.kind} for its shape. Give all "
                f"of {', '.join(sorted(wanted))} at once, and nothing else."
            )


class _Widened(dict[Held, State]):
    """Converts one state at a time, to save memory."""

    def get(self, held: Held, default: Any = None) -> Any:
        return _in_fp32(super().get(held, default))
