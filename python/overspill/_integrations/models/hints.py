"""Tells the planner what a model computes."""

from __future__ import annotations

from overspill import _core
from overspill._integrations.models.arithmetic import Arithmetic

OFF_DEVICE = ("host", "nvme")

#: The default of the setting `tokens`, as in C++.
_USUAL_TOKENS = 4096


def with_workload(
    config: _core.Config, arithmetic: Arithmetic, working_bytes: int, *, keeps: bool = True
) -> _core.Config:
    """By itself, the planner would count embeddings as products, and every expert as active."""
    result = _core.Config(config)
    tokens = config.tokens or _USUAL_TOKENS
    keeps = keeps and (config.tokens is not None or config.activations in OFF_DEVICE)
    if calls := arithmetic.calls(tokens, (arithmetic.usage.tokens or tokens) * keeps):
        clips = arithmetic.usage.updates_after_backward
        _core.set_workload(result, calls, config.accumulate or 1, clips, working_bytes)
    return result
