"""Keeps a rank in an engine until the others have finished their forward passes there.

Ranks may run different numbers of passes, as `generate` does, but a rank serves the others' fetches
only while it waits in that engine. One that went on to a collective of PyTorch's, or to another
engine, would deadlock with them. So before either, the ranks meet in the engine that ran last.
If some of them go on to another engine, the rest follow, and wait for them there.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from overspill._core import RankError, UsageError
from overspill._integrations.trainers.offloaded_model import Job
from overspill._library.passes.backward import graph_task
from overspill._support.frames import hide_from_compiler

_latest: weakref.ref[Job] | None = None
#: In the order of `follow`, which all ranks share.
_followed: list[weakref.ref[Job]] = []


class MeetingList(list[Any]):
    """Replaces `rng_types`, which a loader iterates just before it broadcasts its random state."""

    def __iter__(self) -> Iterator[Any]:
        meet()
        return super().__iter__()


def follow(model: nn.Module) -> None:
    """Notes the model's passes. Trainers also call transformers' backbones directly."""
    for module in model.modules():
        is_entry = module is model or hasattr(type(module), "get_input_embeddings")
        if is_entry and _before_forward not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_before_forward)
    for job in dict.fromkeys(filter(None, map(Job.of, model.parameters()))):
        if weakref.ref(job) not in _followed:
            _followed.append(weakref.ref(job))
    _before_forward(model, ())


def meet() -> None:
    """Returns once no rank has a pass to run."""
    global _latest
    while following := _next_engine(None):
        _latest = weakref.ref(following)


def turn_to(job: Job) -> None:
    global _latest
    while _latest_job() is not job:
        _latest = weakref.ref(_next_engine(job) or job)


def _latest_job() -> Job | None:
    return _latest() if _latest else None


def _next_engine(wanted: Job | None) -> Job | None:
    """The ranks agree on one of those that any of them wants."""
    try:
        return _ask_the_ranks(_latest_job(), wanted)
    except UsageError:  # The engine is closed, so it has nothing to serve.
        return None
    except RankError as error:
        cause = str(error)
    gc.collect()  # Ranks free an engine that was dropped at different times.
    if _latest_job():
        raise RankError(cause)
    return None


def _ask_the_ranks(latest: Job | None, wanted: Job | None) -> Job | None:
    if latest and latest.engine.mean(wanted is not None):
        for job in (reference() for reference in reversed(_followed)):
            if latest.engine.mean(wanted is not None and job is wanted):
                return job
    return None


def _before_forward(module: nn.Module, args: Any) -> None:
    """It does nothing on copies of the model. Their pickles name it, so it must not move."""
    job = next(map(Job.of, module.parameters()), None)
    if job and graph_task() == -1:  # Not while backward recomputes.
        turn_to(job)


hide_from_compiler(_before_forward, callees=True)
