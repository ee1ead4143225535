"""Spares a model the mask of all pairs of tokens, if a trial shows that this changes nothing."""

from __future__ import annotations

from typing import Any

from overspill._commands.steps.probing import Probe
from overspill._integrations.models.row_attention import (
    attend_by_rows,
    can_attend_by_rows,
    gains_by_rows,
    has_fused_kernel,
)


def choose_attention(model: Any, probe: Probe, seq_len: int, *, packs_rows: bool) -> list[str]:
    """Returns notes for the user."""
    text, fused = model.config.get_text_config(), has_fused_kernel(model)
    gains = gains_by_rows(text, seq_len, packs_rows=packs_rows, fused=fused)
    if not (gains and can_attend_by_rows(model)):
        return []
    if probe.keeps_if_same(lambda: attend_by_rows(model), packed=packs_rows):
        return []
    return [
        "This model's attention cannot be taken row by row, so its memory grows with the square "
        "of --seq-len. If it does not fit, raise --activation-memory."
    ]
