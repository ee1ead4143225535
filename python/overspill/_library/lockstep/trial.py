"""Runs two micro-batches in lockstep and then one after another, and compares the results.

Lockstep keeps the modules' attributes apart, but state can hide elsewhere, such as in a dict.
"""

from __future__ import annotations

import logging
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from overspill._library.lockstep.group import OwnAttributes
from overspill._library.lockstep.lockstep import Lockstep
from overspill._library.lockstep.own_state import ModuleAttributes, generators_of

#: Forward does the same arithmetic both ways, so its results differ by no more than this share.
_FORWARD_TOLERANCE = 1e-6
#: A gradient's norm may differ by this many roundings, since its terms are added in another order.
_ROUNDINGS = {torch.float32: 64, torch.bfloat16: 4}
#: Terms may cancel, so a small gradient counts as this share of the largest.
_LEAST_SHARE = 0.01
#: On a GPU some kernels add in any order, and lockstep may differ this much more than a repeat.
_NOISE_FACTOR = 4


@dataclass
class _Outcome:
    results: list[Tensor]
    #: By the name of a parameter.
    norms: dict[str, float]
    #: The modules' attributes that are plain numbers, such as counters.
    numbers: dict[str, float]


@dataclass
class Trial:
    """`run(0)` and `run(1)` each run a micro-batch, and return tensors. Every rank takes part."""

    lockstep: Lockstep
    run: Callable[[int], Any]
    #: None if `run` has no backward pass. Otherwise the engine must hold no gradients.
    grad_norms: Callable[[], dict[str, float]] | None
    #: Its context undoes what `run` changes outside the model.
    undoing: Callable[[], AbstractContextManager[Any]] = nullcontext
    own: OwnAttributes = ()

    def decide(self) -> None:
        """Turns lockstep off, and says why, unless both ways agree on every rank."""
        core = self.lockstep.parts.core
        reason = self._objection()
        if core.mean(reason is not None) == 0:
            return
        self.lockstep.size = 1
        if core.rank == 0:
            logging.getLogger("overspill").warning(
                "Micro-batches will run one after another, which fetches the weights for each: in "
                "a trial of lockstep, %s. The usual cause is state that micro-batches share, "
                "such as a dict that one block fills for another. Pass it as an argument, or "
                "assign it to a module's attribute. lockstep=1 skips the trial.",
                reason or "another rank's results differ",
            )

    def _objection(self) -> str | None:
        try:  # Lockstep goes first, since it refuses a step that would change the weights.
            got = self._outcome(in_lockstep=True)
        except Exception as error:  # If lockstep is not its cause, the run will raise it again.
            return f"it raises {type(error).__name__} ({error})"
        expected, parts = self._outcome(in_lockstep=False), self.lockstep.parts
        excess, reason = self._difference(got, expected)
        allowed = 1.0
        if parts.device.type == "cuda" and parts.core.mean(1 < excess < math.inf) > 0:
            noise, _ = self._difference(self._outcome(in_lockstep=False), expected)
            allowed = max(allowed, _NOISE_FACTOR * noise) if math.isfinite(noise) else allowed
        return reason if excess > allowed else None

    def _outcome(self, *, in_lockstep: bool) -> _Outcome:
        lockstep = self.lockstep

        def seeded(index: int) -> Any:
            for generator in generators_of(lockstep.parts.device):
                generator.manual_seed(index)
            return self.run(index)

        with self.undoing(), _unchanged(lockstep.model), _same_draws(lockstep.parts.device):
            try:
                if in_lockstep:
                    results = lockstep.accumulate(seeded, range(2), self.own)
                else:
                    results = [seeded(0), seeded(1)]
                norms = self.grad_norms() if self.grad_norms else {}
            finally:
                for held in lockstep.parts.weights if self.grad_norms else ():
                    if held.trainable:
                        lockstep.parts.gradients.reset(held, drop=True)
            leaves = torch.utils._pytree.tree_leaves(results)
            tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
            return _Outcome(tensors, norms, _numbers_in(lockstep.model))

    def _difference(self, got: _Outcome, expected: _Outcome) -> tuple[float, str]:
        """The largest difference as a multiple of its tolerance, and what it is in."""
        if [t.shape for t in got.results] != [t.shape for t in expected.results]:
            return math.inf, "the results have other shapes"
        found = [(0.0, "")]
        for ours, theirs in zip(got.results, expected.results, strict=True):
            if theirs.numel():
                ours, theirs = ours.float().nan_to_num(), theirs.float().nan_to_num()
                error, size = float((ours - theirs).abs().max()), float(theirs.abs().max())
                found.append((_excess(error, _FORWARD_TOLERANCE * size), "the loss differs"))
        dtypes = {held.dtype for held in self.lockstep.parts.weights} & _ROUNDINGS.keys()
        share = max((_ROUNDINGS[each] * torch.finfo(each).eps for each in dtypes), default=0)
        least = _LEAST_SHARE * max(filter(math.isfinite, expected.norms.values()), default=0)
        for name, norm in expected.norms.items():
            if math.isfinite(norm):
                excess = _excess(abs(got.norms.get(name, 0) - norm), share * max(norm, least))
                found.append((excess, f"the gradient of '{name}' differs"))
        for name, number in expected.numbers.items():
            if repr(got.numbers.get(name)) != repr(number):
                found.append((math.inf, f"the attribute '{name}' ends with another value"))
        return max(found, key=lambda each: each[0])


def _excess(error: float, tolerance: float) -> float:
    if error == 0:
        return 0
    return error / tolerance if tolerance and math.isfinite(error) else math.inf


def _numbers_in(model: nn.Module) -> dict[str, float]:
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) in (int, float)
    }


@contextmanager
def _unchanged(model: nn.Module) -> Iterator[None]:
    """Gives the modules their attributes back, and the buffers their values."""
    attributes = ModuleAttributes(model)
    buffers = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    copies = [(buffer, buffer.to("cpu", copy=True)) for buffer in model.buffers()]
    try:
        yield
    finally:
        attributes.take()
        for now, before in buffers:
            now.update(before)
        for buffer, values in copies:
            # A batch norm's edits leave no trace in the version, so compare the values.
            if buffer.layout is torch.strided and not values.equal(buffer.cpu()):
                buffer.data.resize_(values.shape).copy_(values)


@contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    states = [(generator, generator.get_state()) for generator in generators_of(device)]
    of_python, of_numpy = random.getstate(), numpy.random.get_state() if numpy else None
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(of_python)
        if numpy:
            numpy.random.set_state(of_numpy)
