"""Takes a run of `overspill train` from its flags to its first step."""

from __future__ import annotations

import dataclasses
import functools
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.data import account
from overspill._commands.data.corpus import remove_others
from overspill._commands.data.sequences import Sequences, Whole
from overspill._commands.jobs.building import stored_model
from overspill._commands.jobs.job import Job, read_job
from overspill._commands.jobs.lora import with_adapters
from overspill._commands.jobs.markers import note_on_markers
from overspill._commands.jobs.options import TrainOptions
from overspill._commands.planning.workload import Workload
from overspill._commands.runs import old_runs
from overspill._commands.runs.free_space import require_free_space
from overspill._commands.runs.packing import pack, pad
from overspill._commands.runs.reading import read_data
from overspill._commands.runs.resume import Resumption, require_same_flags, seed_ranks
from overspill._commands.runs.run import Run
from overspill._commands.runs.tokenizer import run_tokenizer
from overspill._commands.runs.trackers import require_trackers
from overspill._commands.steps import loop
from overspill._commands.steps.attention import choose_attention
from overspill._commands.steps.loss import add_router_loss, loss_form
from overspill._commands.steps.probing import Probe
from overspill._integrations.offload import offload_with
from overspill._library.api.engine import Engine, SavedStage
from overspill._library.api.files import ADAPTER_CONFIG

_Say = Callable[[str], None]

#: The settings that change results, which a resumed run keeps unless they are given. For the stage
#: and lockstep see `SavedStage`.
_STORED_SETTINGS = ("algorithm", "moments", "gradient_dtype", "reduce_dtype")


@contextmanager
def start(options: TrainOptions, world: _core.World, say: _Say) -> Iterator[Run]:
    """Reads the data, offloads the model and resumes if asked. `say` gets notes for the user."""
    resumption = Resumption(options.out, resume=options.resume)
    checkpoint, position = resumption.checkpoint, resumption.position
    if not (checkpoint or options.overwrite):
        _require_no_model(options.out / "model")
    warn = logging.getLogger("overspill").warning if world.rank == 0 else lambda text: None
    job = _job_of(options, resumption, world.size, warn)
    options = job.options
    if world.rank == 0:
        require_trackers(options.report_to)
    if not checkpoint and Path(options.model, ADAPTER_CONFIG).exists():
        raise _core.ConfigError(
            f"'{options.model}' holds an adapter beside a model. Merge the two, or move "
            f"{ADAPTER_CONFIG} away to train the model alone."
        )
    position.flags = options.stored
    position.settings = {name: getattr(job.config, name) for name in _STORED_SETTINGS}
    position.config = job.model_config.to_json_string(use_diff=False)
    position.identity = position.identity or secrets.token_hex(8)
    tokenizer = run_tokenizer(options, resumption, warn)
    model = stored_model(job, checkpoint)
    data, held_out = read_data(job, model, tokenizer, resumption)
    model = with_adapters(
        job, model, checkpoint, None if options.random_init else (tokenizer, data.corpus)
    )
    loop.prepare(model)
    all_data = [data, held_out] if held_out else [data]
    if world.rank == 0:
        remove_others(options.out / "tokens", [each.corpus for each in all_data])
    whole = [each for each in all_data if isinstance(each, Whole)]
    as_before = old_runs.keeps_its_shapes(position.release)
    workload = Workload(job, model, packs_rows=bool(whole), own_attention=as_before)
    with offload_with(
        model,
        workload.choice,
        job.config,
        workload.usage,
        working_bytes=workload.working_bytes,
        of_a_run=True,
        read_weights=checkpoint is None,
        saved=SavedStage.of(checkpoint, job.config, world.size) if checkpoint else None,
    ) as engine:
        notes = workload.note_on_slices()
        probe = Probe(engine, model, data.corpus.read(0, 1024), options.seq_len)
        if checkpoint:
            resumption.load(engine, probe.is_sound, notes.append)
        else:
            seed_ranks(engine, position)
            if options.resume:
                notes.append("There is no checkpoint to resume from, so this is the start.")
        probe.require_causal(options.model)
        notes += note_on_markers(model, tokenizer) + _choose_loss(engine, job, model)
        if workload.usage.attends_by_rows:  # Before `pack`, which tries the attention in use.
            notes += choose_attention(model, probe, options.seq_len, packs_rows=bool(whole))
        notes += pack(job, model, probe, whole, position, trains_on_them=data in whole)
        if not as_before:
            pad(engine, model, probe, whole, position)
        loop.try_lockstep_on(engine, model)
        # Only now, or the probe would compile.
        loop.prepare(model, compiles=options.compile, slices=bool(workload.usage.slice_tokens))
        run = Run(options, engine, model, (data, held_out), position, tokenizer, notes.append)
        require_free_space(engine, job, model, run.saves_left, notes.append)
        _introduce(engine, all_data, tokenizer, notes, say)
        yield run


def _job_of(
    options: TrainOptions, resumption: Resumption, ranks: int, warn: _Say
) -> Job[TrainOptions]:
    earlier = resumption.earlier_flags(options, ranks)
    job = read_job(
        options,
        ranks,
        earlier=earlier,
        earlier_settings=resumption.earlier_settings(),
        keep_config=functools.partial(resumption.config_instead_of, warn=warn),
    )
    require_same_flags(job.options, earlier)
    if resumption.checkpoint and (old := old_runs.model_class(job.model_config, resumption.export)):
        return dataclasses.replace(job, model_class=old)
    return job


def _require_no_model(folder: Path) -> None:
    if any(file.suffix in (".safetensors", ".bin") for file in folder.glob("*")):
        raise _core.ConfigError(
            f"'{folder}' holds a finished model, which a new run would replace. Give another "
            "--out, or add --overwrite."
        )


def _choose_loss(engine: Engine, job: Job[TrainOptions], model: Any) -> list[str]:
    notes, text = [], job.model_config.get_text_config()
    if loss_form(engine, model).body is None:
        notes.append(
            "This model's loss cannot be taken in chunks, so its logits are whole. If they do not "
            "fit, raise --activation-memory."
        )
    if job.options.router_loss is not None:
        add_router_loss(engine, model, job.options.router_loss)
    elif getattr(text, "router_aux_loss_coef", 0) and not getattr(text, "output_router_logits", 1):
        notes.append(
            "The routers' balancing loss is off, as the config has it. To train with it, add "
            f"--router-loss {text.router_aux_loss_coef}."
        )
    return notes


def _introduce(
    engine: Engine, all_data: list[Sequences], tokenizer: Any, notes: list[str], say: _Say
) -> None:
    lines = [str(engine.plan), *account.describe("The data", all_data[0], tokenizer)]
    lines.append(account.example(all_data[0], tokenizer))
    for held_out in all_data[1:]:
        lines += account.describe("The evaluation data", held_out, tokenizer)
        lines += account.overlap(all_data[0], held_out)
    say("\n".join(lines + notes))
