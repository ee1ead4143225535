"""`overspill train`."""

from __future__ import annotations

import argparse
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import overspill
from overspill import _core
from overspill._cli import loop
from overspill._cli.corpus import Corpus
from overspill._cli.documents import files_of
from overspill._cli.job import Job, read_job
from overspill._cli.launch import launch
from overspill._cli.progress import progress_bar
from overspill._cli.summary import summarise
from overspill._cli.tokens import open_tokenizer
from overspill._offload import offload_with


def run(arguments: argparse.Namespace, words: list[str]) -> int:
    files_of(arguments.data)
    world = _core.World.from_environment()
    if world.size == 1 and (arguments.nproc or 1) > 1:
        return launch(arguments.nproc, words)
    job = read_job(arguments)
    if max(arguments.betas) >= 1:
        raise _core.ConfigError("AdamW's beta1 and beta2 must be below 1. Lower --betas.")
    _require_writable(arguments.out)
    tokenizer = open_tokenizer(arguments.model, optional=arguments.random_init)
    corpus = Corpus(
        arguments.data,
        tokenizer,
        vocabulary=job.model_config.get_text_config().vocab_size,
        seq_len=job.seq_len,
        seed=arguments.seed,
        scratch=arguments.out,
    )
    if arguments.random_init:
        model = overspill.from_config(job.model_config, job.dtype, job.model_class, arguments.seed)
    else:
        model = overspill.from_pretrained(arguments.model, job.dtype, job.model_class)
    loop.prepare(model)
    with offload_with(model, None, job.config) as engine:
        if engine.rank == 0:
            kind = "tokens" if tokenizer else "bytes, for want of a tokenizer"
            print(f"{engine.plan}\nThe data has {corpus.tokens:,} {kind}.", file=sys.stderr)
        outcome = _train(job, engine, model, corpus)
        engine.export(arguments.out / "model", tokenizer=tokenizer)
        summary = summarise(engine)
        if engine.rank == 0:
            print(f"{outcome}\n{summary}\nThe model is in {arguments.out / 'model'}")
    return 0


def _require_writable(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise _core.ConfigError(
            f"Cannot write in '{directory}': {error.strerror}. Give another --out."
        ) from error


def _rate(arguments: argparse.Namespace, step: int, steps: int) -> float:
    """For the step of this number, counted from 1."""
    warmup = arguments.warmup_steps
    through = (step - 1 - warmup) / max(1, steps - warmup)
    decay = {"constant": 1, "linear": 1 - through, "cosine": (1 + math.cos(math.pi * through)) / 2}
    return float(arguments.lr * (step / warmup if step <= warmup else decay[arguments.schedule]))


def _train(job: Job, engine: overspill.Engine, model: Any, corpus: Corpus) -> str:
    arguments = job.arguments
    optimizer = overspill.AdamW(
        model.parameters(),
        arguments.lr,
        tuple(arguments.betas),
        arguments.eps,
        arguments.weight_decay,
    )
    size = arguments.batch_size
    stride = size * engine.world_size
    per_step = stride * arguments.accumulate
    steps = arguments.steps or math.ceil(corpus.sequences / per_step)
    torch.manual_seed(arguments.seed * engine.world_size + engine.rank)
    metrics = arguments.out / "metrics.jsonl"
    if engine.rank == 0:
        metrics.write_text("")
    losses, start = [], time.monotonic()
    with progress_bar("step", steps, shown=engine.rank == 0) as show:
        for step in range(1, steps + 1):
            began = time.monotonic()
            rate = optimizer.param_groups[0]["lr"] = _rate(arguments, step, steps)
            first = (step - 1) * per_step + engine.rank * size
            batches = [corpus.batch(first + i * stride, size) for i in range(arguments.accumulate)]
            loss, norm = loop.take_step(engine, model, optimizer, batches, arguments.max_grad_norm)
            seconds = time.monotonic() - began
            losses.append(loss)
            if engine.rank == 0:
                _log(metrics, step=step, loss=loss, grad_norm=norm, seconds=seconds, lr=rate)
            show(step, f"loss {loss:.3f}  norm {norm:.3g}  {seconds:.2f} s")
    window = min(10, max(1, len(losses) // 4))
    early, late = statistics.fmean(losses[:window]), statistics.fmean(losses[-window:])
    return f"{steps} steps in {time.monotonic() - start:.1f} s. The loss went from {early:.3f} to {late:.3f} (means of {window})."


def _log(file: Path, **values: float) -> None:
    with file.open("a") as opened:
        print(
            json.dumps({k: v if math.isfinite(v) else None for k, v in values.items()}), file=opened
        )
