"""A few timed steps at one placement, in processes that `compare` has started for them."""

from __future__ import annotations

import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from overspill import _core
from overspill._commands.data.sequences import Batch
from overspill._commands.jobs.building import random_model
from overspill._commands.jobs.job import read_job
from overspill._commands.jobs.options import CompareOptions
from overspill._commands.planning.resident import peak_resident_bytes
from overspill._commands.planning.workload import Workload
from overspill._commands.steps import loop
from overspill._commands.steps.attention import choose_attention
from overspill._commands.steps.loss import loss_form
from overspill._commands.steps.optimizers import optimizer_for
from overspill._commands.steps.probing import Probe
from overspill._integrations.offload import offload_with
from overspill._library.api.settings import changed

#: Steps that are not timed.
#: The first step has no moments to read, and without clipping the second has no update to hide.
_WARM_UP = 2


def run_trial(options: CompareOptions) -> int:
    settings, result_file = options.trial
    job = read_job(options, _core.World.from_environment().size)
    options, model = job.options, random_model(job)
    loop.prepare(model)
    workload = Workload(job, model)
    config, working = changed(job.config, **json.loads(settings)), workload.working_bytes
    usage = workload.usage
    with offload_with(model, workload.choice, config, usage, working_bytes=working) as engine:
        loss_form(engine, model)  # Before compiling, or its sample would be compiled too.
        vocabulary = job.model_config.get_text_config().vocab_size
        if usage.attends_by_rows:
            probe = Probe(engine, model, np.arange(vocabulary, dtype=np.uint32), options.seq_len)
            choose_attention(model, probe, options.seq_len, packs_rows=False)
        loop.try_lockstep_on(engine, model)
        loop.prepare(model, compiles=options.compile, slices=bool(usage.slice_tokens))
        optimizer = optimizer_for(
            engine, config.algorithm, [{"params": [*model.parameters()]}], 1e-5
        )
        torch.manual_seed(engine.rank)
        shape = (options.accumulate, 2, options.batch_size, options.seq_len)
        marks = []
        for _ in range(_WARM_UP + options.steps):
            batches = [Batch(ids[0], ids[1]) for ids in torch.randint(vocabulary, shape)]
            loss, _ = loop.take_step(engine, model, optimizer, batches, options.max_grad_norm)
            marks.append((time.monotonic(), engine.stats()["stall_seconds"]))
        (start, before), (end, after) = marks[_WARM_UP - 1], marks[-1]
        result = {
            "step_seconds": (end - start) / options.steps,
            "stall_seconds": {k: (after[k] - before[k]) / options.steps for k in after},
            "spread_seconds": statistics.pstdev(
                marks[i][0] - marks[i - 1][0] for i in range(_WARM_UP, len(marks))
            ),
            "resident_bytes": round(engine.mean(peak_resident_bytes()) * job.ranks),
            "loss": loss,
            "stage": engine.plan.stage,
            "lockstep": engine.plan.lockstep,
            "total_bytes": engine.plan.total_bytes,
        }
        if engine.rank == 0:
            Path(result_file).write_text(json.dumps(result))
    return 0
