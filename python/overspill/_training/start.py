"""Takes a run of `overspill train` from its flags to its first step."""

from __future__ import annotations

import argparse
import functools
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._data import account
from overspill._data.corpus import remove_others
from overspill._data.sequences import Sequences, Whole
from overspill._engine import Engine
from overspill._offload import offload_with
from overspill._storage.folders import ADAPTER_CONFIG
from overspill._storage.saved_stage import SavedStage
from overspill._training import loop
from overspill._training.building import stored_model
from overspill._training.job import Job, read_job
from overspill._training.lora import with_adapters
from overspill._training.loss import add_router_loss, loss_form
from overspill._training.markers import note_on_markers
from overspill._training.metrics import require_trackers
from overspill._training.options import DEFAULTS
from overspill._training.probing import Probe
from overspill._training.reading import read_data, run_tokenizer
from overspill._training.resume import Position, Resumption, seed_ranks
from overspill._training.room import require_room
from overspill._training.run import Run
from overspill._training.workload import Workload

_Say = Callable[[str], None]


@contextmanager
def start(arguments: argparse.Namespace, world: _core.World, say: _Say) -> Iterator[Run]:
    """Reads the data, offloads the model and resumes if asked. `say` gets notes for the user."""
    resumption = Resumption(arguments.out, resume=arguments.resume)
    checkpoint, position = resumption.checkpoint, resumption.position
    job = read_job(
        arguments,
        world.size,
        earlier=position.flags,
        earlier_settings={"moments": _core.Checkpoint(checkpoint).moments} if checkpoint else {},
        keep_config=functools.partial(resumption.config_instead_of, say=world.rank == 0),
    )
    _require_sensible(arguments)
    if not checkpoint and Path(arguments.model, ADAPTER_CONFIG).exists():
        raise _core.ConfigError(
            f"'{arguments.model}' holds an adapter beside a model. Merge the two, or move "
            f"{ADAPTER_CONFIG} away to train the model alone."
        )
    position.flags = {name: getattr(arguments, name) for name in DEFAULTS}
    position.config = job.model_config.to_json_string(use_diff=False)
    position.identity = position.identity or secrets.token_hex(8)
    tokenizer = run_tokenizer(arguments, checkpoint)
    model = stored_model(job, checkpoint)
    data, held_out = read_data(job, model, tokenizer, resumption)
    model = with_adapters(job, model, checkpoint, (tokenizer, data.corpus))
    loop.prepare(model)
    all_data = [data, held_out] if held_out else [data]
    if world.rank == 0:
        remove_others(arguments.out / "tokens", [each.corpus for each in all_data])
    whole = [each for each in all_data if isinstance(each, Whole)]
    workload = Workload(job, model, packs_rows=bool(whole))
    with offload_with(
        model,
        workload.choice,
        job.config,
        workload.usage,
        working_bytes=workload.working_bytes,
        read_weights=checkpoint is None,
        saved=SavedStage.of(checkpoint, job.config, world.size) if checkpoint else None,
    ) as engine:
        notes: list[str] = []
        probe = Probe(engine, model, data.corpus.read(0, 1024), arguments.seq_len)
        if checkpoint:
            resumption.load(engine, probe.is_sound, notes.append)
        else:
            seed_ranks(engine, position)
            if arguments.resume:
                notes.append("There is no checkpoint to resume from, so this is the start.")
        probe.require_causal(arguments.model)
        notes += note_on_markers(model, tokenizer) + _settle_loss(engine, job, model)
        notes += _pack(job, model, probe, whole, position, trains_on_them=data in whole)
        loop.prepare(model, compiles=arguments.compile)  # The probe's shapes need no graphs.
        run = Run(arguments, engine, model, (data, held_out), position, tokenizer, notes.append)
        require_room(engine, job, model, run.saves_left, notes.append)
        _introduce(engine, all_data, tokenizer, notes, say)
        yield run


def _require_sensible(arguments: argparse.Namespace) -> None:
    if max(arguments.betas) >= 1:
        raise _core.ConfigError("AdamW's beta1 and beta2 must be below 1. Lower --betas.")
    if arguments.seed >= 1 << 56:
        raise _core.ConfigError("--seed must be below 2^56. Give a smaller one.")
    if arguments.eval_every and not arguments.eval_data:
        raise _core.ConfigError("--eval-every has nothing to evaluate. Add --eval-data.")
    arguments.report_to = sorted(set(arguments.report_to or ()) - {"none"})
    require_trackers(arguments.report_to)


def _settle_loss(engine: Engine, job: Job, model: Any) -> list[str]:
    notes, text = [], job.model_config.get_text_config()
    if loss_form(engine, model).body is None:
        notes.append(
            "This model's loss cannot be taken in chunks, so its logits are whole. If they do not "
            "fit, raise --activation-memory."
        )
    if job.arguments.router_loss is not None:
        add_router_loss(engine, model, job.arguments.router_loss)
    elif getattr(text, "router_aux_loss_coef", 0) and not getattr(text, "output_router_logits", 1):
        notes.append(
            "The routers' balancing loss is off, as the config has it. To train with it, add "
            f"--router-loss {text.router_aux_loss_coef}."
        )
    return notes


def _pack(
    job: Job,
    model: Any,
    probe: Probe,
    whole: list[Whole],
    position: Position,
    *,
    trains_on_them: bool,
) -> list[str]:
    """Packs the rows if the model keeps them apart. A resumed run must keep its sequences."""
    if not whole:
        return []
    # Flash attention finds the rows' ends only in a batch of one sequence.
    flat = "flash" in str(model.config.get_text_config()._attn_implementation)
    stacked = job.arguments.batch_size > 1 and not flat
    may_pack = position.packs is not False and not _length_changes_rope(job)
    packs = may_pack and probe.keeps_rows_apart(stacked=stacked)
    if trains_on_them:
        if position.packs and not packs and probe.is_sound():
            raise _core.ConfigError(
                "This run packs its rows, and they would now attend to each other. Give its "
                "earlier --attention and --batch-size."
            )
        packs = position.packs = packs or bool(position.packs)
    if not packs:
        return [
            "In this model packed rows would influence each other, so each is a sequence of its "
            "own. --batch-size counts rows."
        ]
    for sequences in whole:
        sequences.pack(job.arguments.seed, flat=flat)
    return []


def _length_changes_rope(job: Job) -> bool:
    """LongRoPE picks its factors by a batch's longest row, which is longer than the probe's."""
    text = job.model_config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    name = "original_max_position_embeddings"
    limit = rope.get(name) or getattr(text, name, None) or job.arguments.seq_len
    return bool(rope.get("rope_type") == "longrope" and job.arguments.seq_len > limit)


def _introduce(
    engine: Engine, all_data: list[Sequences], tokenizer: Any, notes: list[str], say: _Say
) -> None:
    lines = [str(engine.plan), *account.describe("The data", all_data[0], tokenizer)]
    lines.append(account.example(all_data[0], tokenizer))
    for held_out in all_data[1:]:
        lines += account.describe("The evaluation data", held_out, tokenizer)
        lines += account.overlap(all_data[0], held_out)
    say("\n".join(lines + notes))
