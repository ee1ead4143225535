"""Decides whether whole rows share sequences: only where each keeps the loss that it has alone."""

from __future__ import annotations

import math
from typing import Any

from overspill import _core
from overspill._commands.data.sequences import Whole
from overspill._commands.jobs.job import Job
from overspill._commands.runs.resume import Position
from overspill._commands.steps.probing import Probe


def pack(
    job: Job,
    model: Any,
    probe: Probe,
    whole: list[Whole],
    position: Position,
    *,
    trains_on_them: bool,
) -> list[str]:
    """Returns notes for the user. A resumed run keeps its sequences."""
    if not whole:
        return []
    text, size, seq_len = (
        model.config.get_text_config(),
        job.arguments.batch_size,
        job.arguments.seq_len,
    )
    # Flash attention finds the rows' ends only in a batch of one sequence.
    flat = "flash" in str(text._attn_implementation)
    length = min(seq_len * (size if flat else 1), max(each.tokens for each in whole))
    apart = position.packs is not False and probe.keeps_rows_apart(stacked=size > 1 and not flat)
    within_limits = min(seq_len, length) <= _longest_row(text) and length <= _longest_sequence(text)
    packs = apart and within_limits and probe.ignores_places(max(4, length))
    notes = []
    if position.packs and not packs and probe.is_sound():
        if not apart:
            raise _core.ConfigError(
                "This run packs its rows, and they would now attend to each other. Give its "
                "earlier --attention and --batch-size."
            )
        notes.append(
            "This run goes on packing its rows, though their place in a sequence changes their "
            "loss. A new run would not pack them."
        )
    packs = packs or bool(position.packs)
    if trains_on_them:
        position.packs = packs
    if not packs:
        return [
            "In this model packing would change the rows' losses, so each is a sequence of its "
            "own. --batch-size counts rows."
        ]
    for sequences in whole:
        sequences.pack(job.arguments.seed, flat=flat)
    return notes


def _longest_row(text: Any) -> float:
    """A longer one makes LongRoPE pick other factors for its neighbours. The probe's are short."""
    rope = getattr(text, "rope_parameters", None) or {}
    name = "original_max_position_embeddings"
    limit = rope.get(name) or getattr(text, name, None)
    return limit if limit and rope.get("rope_type") == "longrope" else math.inf


def _longest_sequence(text: Any) -> float:
    """Beyond it Llama 4 scales attention, by so little that bf16 may hide that from the probe."""
    return text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else math.inf
