"""Keeps a rank in an engine until the others have finished their forward passes there.

Ranks may run different numbers of passes, as `generate` does, but a rank serves the others' fetches
only while it waits in that engine. One that went on to a collective of PyTorch's, or to another
engine, would deadlock with them. So before either, the ranks meet in the engine that ran last.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch import nn

from overspill._autograd.backward import graph_task
from overspill._core import UsageError
from overspill._support.frames import hide_from_compiler
from overspill._trainers.jobs import Job

#: Not a weak reference, since ranks collect garbage at different times and must meet alike.
_latest: Job | None = None


def follow(model: nn.Module) -> None:
    """Notes the model's passes. Trainers also call transformers' backbones directly."""
    for module in model.modules():
        is_entry = module is model or hasattr(type(module), "get_input_embeddings")
        if is_entry and _before_forward not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_before_forward)
    _before_forward(model, ())


def meet() -> None:
    if _latest:
        with suppress(UsageError):  # It is closed, so it has nothing to serve.
            _latest.engine.mean(0)


def turn_to(job: Job) -> None:
    global _latest
    if _latest is not job:
        meet()
        _latest = job


def _before_forward(module: nn.Module, args: Any) -> None:
    """It does nothing on copies of the model. Their pickles name it, so it must not move."""
    job = next(map(Job.of, module.parameters()), None)
    if job and graph_task() == -1:  # Not while backward recomputes.
        turn_to(job)


hide_from_compiler(_before_forward, callees=True)
