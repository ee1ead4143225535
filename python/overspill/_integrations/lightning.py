"""Refuses, at the first step, two set-ups of Lightning that would spoil a run later or silently."""

from __future__ import annotations

import hashlib
import sys
from inspect import currentframe
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from overspill import _core
from overspill._core import UsageError
from overspill._support.tensors import bytes_of
from overspill._support.world import broadcast_json

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


class LightningChecks:
    def __init__(self, core: _core.Engine) -> None:
        self._core = core
        self._done = False
        self._compares = core.plan.ranks > 1 and any(name in sys.modules for name in _PACKAGES)
        self._inputs: list[str] = []

    def note_inputs(self, inputs: Any) -> None:
        """Takes the arguments of a forward pass."""
        if self._done or not self._compares:
            return
        for leaf in tree_leaves(inputs):
            if type(leaf) is Tensor and not (leaf.is_sparse or leaf.is_nested):
                values = bytes_of(leaf.detach().contiguous().cpu())
                self._inputs.append(hashlib.sha256(values.numpy().data).hexdigest())

    def before_step(self, *, is_adopted: bool) -> None:
        if not self._done and (callers := _lightning_callers()):
            for caller in () if is_adopted else callers:
                _require_no_optimizer_saves(getattr(caller, "checkpoint_callbacks", ()))
            self._require_own_batches()
        self._done = True

    def _require_own_batches(self) -> None:
        """Lightning does not know of the other ranks, so it adds no DistributedSampler."""
        if not self._compares:
            return
        same = self._inputs == broadcast_json(self._core, self._inputs)
        if self._core.mean(same and bool(self._inputs)) == 1:
            raise UsageError(
                "Lightning has given every rank the same batches, so all but one would work for "
                "nothing. Use overspill.lightning.Strategy, or give each rank its own data, as "
                "with a DistributedSampler(dataset, engine.world_size, engine.rank)."
            )


def _lightning_callers() -> list[Any]:
    """The objects of Lightning's whose methods are running on this thread."""
    callers = []
    frame = currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
            callers.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return callers


def _require_no_optimizer_saves(callbacks: Any) -> None:
    for callback in callbacks:
        kind = type(callback)
        is_stock = kind.__name__ == "ModelCheckpoint" and kind.__module__.startswith(_PACKAGES)
        if (
            is_stock
            and (callback.save_top_k or callback.save_last)
            and not callback.save_weights_only
        ):
            raise UsageError(
                "The state of overspill.AdamW is in the engine, so Lightning's ModelCheckpoint "
                "would fail at its first save. Use torch.optim.AdamW and "
                "overspill.lightning.Strategy, or set enable_checkpointing=False."
            )
