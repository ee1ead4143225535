"""Chooses how rows are packed and padded. No choice may change a row's loss."""

from __future__ import annotations

import math
from typing import Any

from overspill import _core
from overspill._commands.data.sequences import Whole
from overspill._commands.jobs.job import Job
from overspill._commands.jobs.options import TrainOptions
from overspill._commands.runs.resume import Position
from overspill._commands.steps.loss import terms_ignore_padding
from overspill._commands.steps.probing import Probe
from overspill._library.api.engine import Engine


def pad(engine: Engine, model: Any, probe: Probe, whole: list[Whole], position: Position) -> None:
    if whole and position.pads is None:
        position.pads = probe.ignores_padding() and terms_ignore_padding(engine, model)
    for sequences in whole if position.pads else ():
        sequences.pad(also=_longest_row(model.config.get_text_config()))


def pack(
    job: Job[TrainOptions],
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
    text = model.config.get_text_config()
    size, seq_len = job.options.batch_size, job.options.seq_len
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
        sequences.pack(job.options.seed, flat=flat)
    return notes


def _longest_row(text: Any) -> float:
    """A longer row changes LongRoPE's factors for its neighbours, which the short probe misses."""
    rope = getattr(text, "rope_parameters", None) or {}
    name = "original_max_position_embeddings"
    limit = rope.get(name) or getattr(text, name, None)
    return limit if limit and rope.get("rope_type") == "longrope" else math.inf


def _longest_sequence(text: Any) -> float:
    """In a longer sequence Llama 4 scales attention, by too little for the probe to see in bf16."""
    return text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else math.inf
