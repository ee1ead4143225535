"""Tells the planner what a model computes."""

from __future__ import annotations

from overspill import _core
from overspill._integrations.models.arithmetic import Arithmetic

OFF_DEVICE = ("host", "nvme")

#: The default of the setting `tokens`, as in C++.
_USUAL_TOKENS = 4096
_CUBLAS_WORKSPACE = 32 << 20


def turns_on(arithmetic: Arithmetic, tokens: int, *, on_cpu: bool) -> tuple[int, float]:
    """`Arithmetic.turns`, with what the device itself takes for each micro-batch's thread."""
    waiting, seconds = arithmetic.turns(tokens)
    return waiting + (0 if on_cpu else _CUBLAS_WORKSPACE), seconds


def with_workload(
    config: _core.Config, arithmetic: Arithmetic, working_bytes: int, *, keeps: bool = True
) -> _core.Config:
    """By itself, the planner would count embeddings as products, and every expert as active."""
    result = _core.Config(config)
    tokens = config.tokens or _USUAL_TOKENS
    keeps = keeps and (config.tokens is not None or config.activations in OFF_DEVICE)
    if result.lockstep is None and not (keeps and config.tokens):
        result.set_json('{"lockstep": 1}')  # The planner could not tell how large a group fits.
    real_tokens = arithmetic.usage.tokens or tokens
    if calls := arithmetic.calls(tokens, real_tokens * keeps):
        clips = arithmetic.usage.updates_after_backward
        turns = turns_on(arithmetic, real_tokens * keeps, on_cpu=config.device == "cpu")
        _core.set_workload(result, calls, config.accumulate or 1, clips, working_bytes, turns)
    return result
