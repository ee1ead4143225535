"""Puts a barrier between a forward pass and whatever else needs all ranks.

Ranks may run different numbers of forward passes, as in `generate`, and a rank serves the others'
fetches only while it is inside the same engine. It would deadlock with them if it went on to a
collective of PyTorch's, or to another engine. So it first waits in the engine that it used last.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from overspill._core import RankError, UsageError
from overspill._integrations.trainers.offloaded_model import OffloadedModel
from overspill._library.api.engine import in_backward
from overspill._support.frames import hide_from_compiler

_last_used: weakref.ref[OffloadedModel] | None = None
#: In the order of the calls of `watch`, which is the same on all ranks.
_watched: list[weakref.ref[OffloadedModel]] = []


class ListAfterBarrier(list[Any]):
    """Replaces `rng_types`, which a loader iterates just before it broadcasts its random state."""

    def __iter__(self) -> Iterator[Any]:
        barrier()
        return super().__iter__()


def watch(model: nn.Module) -> None:
    """Hooks the model's forward, and those of transformers' backbones, which trainers call too."""
    for module in model.modules():
        is_entry = module is model or hasattr(type(module), "get_input_embeddings")
        if is_entry and _before_forward not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_before_forward)
    for offloaded in OffloadedModel.all_of(model.parameters()):
        if weakref.ref(offloaded) not in _watched:
            _watched.append(weakref.ref(offloaded))
    _before_forward(model, ())


def barrier(before: OffloadedModel | None = None) -> None:
    """Returns once no rank has a pass left to run, or once all have moved to the engine `before`.

    `Engine.barrier` is not enough: if other ranks go on to another engine, this one must follow
    them and wait there.
    """
    global _last_used
    while _current() is not before and (following := _next_engine(before) or before):
        _last_used = weakref.ref(following)


def _current() -> OffloadedModel | None:
    return _last_used() if _last_used else None


def _next_engine(wanted: OffloadedModel | None) -> OffloadedModel | None:
    try:
        return _vote(_current(), wanted)
    except UsageError:  # The engine is closed, so it has nothing to serve.
        return None
    except RankError as error:
        cause = str(error)
    gc.collect()  # The program may have dropped the engine, and another rank freed it first.
    if _current():
        raise RankError(cause)
    return None


def _vote(current: OffloadedModel | None, wanted: OffloadedModel | None) -> OffloadedModel | None:
    """Waits for all ranks in the current engine. Returns the newest engine that any rank wants."""
    if current and current.engine.mean(wanted is not None):
        for candidate in (reference() for reference in reversed(_watched)):
            if current.engine.mean(wanted is not None and candidate is wanted):
                return candidate
    return None


def _before_forward(module: nn.Module, args: Any) -> None:
    """It does nothing on copies of the model. Their pickles name it, so it must not move."""
    offloaded = OffloadedModel.of(next(module.parameters(), None))
    if offloaded and not in_backward():  # Backward recomputes some blocks.
        barrier(before=offloaded)


hide_from_compiler(_before_forward, callees=True)
