"""`overspill train`."""

from __future__ import annotations

import argparse
import json
import math
import signal
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

import overspill
from overspill import _core
from overspill._cli import loop, resume
from overspill._cli.arguments import DEFAULTS
from overspill._cli.corpus import Corpus
from overspill._cli.documents import files_of
from overspill._cli.failures import require_writable
from overspill._cli.job import Job, read_job
from overspill._cli.launch import launch
from overspill._cli.summary import summarise
from overspill._cli.tokens import open_tokenizer
from overspill._cli.workload import Workload
from overspill._offload import offload_with
from overspill._progress import progress_bar


def run(arguments: argparse.Namespace, words: list[str]) -> int:
    files_of(arguments.data)
    world = _core.World.from_environment()
    if world.size == 1 and (arguments.nproc or 1) > 1:
        return launch(arguments.nproc, words)
    require_writable(arguments.out)
    checkpoint, position = resume.find_start(arguments.out, resume=arguments.resume)
    job = read_job(arguments, world.size, earlier=position.flags)
    if max(arguments.betas) >= 1:
        raise _core.ConfigError("AdamW's beta1 and beta2 must be below 1. Lower --betas.")
    tokenizer = open_tokenizer(arguments.model, optional=arguments.random_init)
    corpus = Corpus(
        arguments.data,
        tokenizer,
        vocabulary=job.model_config.get_text_config().vocab_size,
        seq_len=arguments.seq_len,
        seed=arguments.seed,
        scratch=arguments.out,
    )
    data = f"{corpus.fingerprint} {arguments.seq_len} {arguments.seed}"
    if checkpoint and position.data != data:
        raise _core.ConfigError(
            f"'{checkpoint}' was trained with other data, --seq-len or --seed, so its position "
            "in the data would mean nothing. Give the same, or export it and start a new run."
        )
    position.data = data
    model = _open_model(job, resuming=checkpoint is not None)
    loop.prepare(model)
    config = Workload(job, model).with_activations(job.config)
    with offload_with(model, None, config, read_weights=checkpoint is None) as engine:
        training = _Training(arguments, engine, model, corpus, position, tokenizer)
        kind = "tokens" if tokenizer else "bytes, for want of a tokenizer"
        training.say(f"{engine.plan}\nThe data has {corpus.tokens:,} {kind}.")
        if checkpoint:
            training.say(f"Resuming from '{checkpoint}'.")
            resume.load(engine, checkpoint)
        elif arguments.resume:
            training.say("There is no checkpoint to resume from, so this is the start.")
        return training.run()


def _open_model(job: Job, *, resuming: bool) -> Any:
    try:
        if not job.arguments.random_init:
            return overspill.from_pretrained(job.arguments.model, job.dtype, job.model_class)
    except _core.ConfigError:
        if not resuming:  # A checkpoint does without the first weights.
            raise
    return overspill.from_config(job.model_config, job.dtype, job.model_class, job.arguments.seed)


class _Training:
    def __init__(
        self,
        arguments: argparse.Namespace,
        engine: overspill.Engine,
        model: Any,
        corpus: Corpus,
        position: resume.Position,
        tokenizer: Any,
    ) -> None:
        self.arguments, self.engine, self.model = arguments, engine, model
        self.corpus, self.position, self.tokenizer = corpus, position, tokenizer
        self.stride = arguments.batch_size * engine.world_size
        per_step = self.stride * arguments.accumulate
        if position.sequences_per_step not in (0, per_step):
            self.say(
                f"A step now takes {per_step} sequences, and took {position.sequences_per_step}. "
                "To keep that, change --accumulate or --batch-size."
            )
        position.sequences_per_step = per_step
        left = math.ceil(max(0, corpus.sequences - position.sequences) / per_step)
        self.steps = arguments.steps or position.step + left
        self.metrics = arguments.out / "metrics.jsonl"
        self.losses: list[float] = []
        position.flags = {name: getattr(arguments, name) for name in DEFAULTS}
        torch.manual_seed(arguments.seed * engine.world_size + engine.rank + (position.step << 32))

    def say(self, text: str, file: Any = None) -> None:
        if self.engine.rank == 0:
            print(text, file=file or sys.stderr, flush=True)

    def run(self) -> int:
        start = time.monotonic()
        if self.engine.rank == 0:
            resume.rewind_metrics(self.metrics, self.position.step)
        with resume.noting_signals(announce=self.engine.rank == 0) as signals:
            if stopped_at := self._take_steps(signals):
                self.say(f"Stopped. '{stopped_at}' is saved: add --resume to go on.", sys.stdout)
                return 128 + (signals[0] if signals else signal.SIGTERM)
        outcome = f"{len(self.losses)} steps in {time.monotonic() - start:.1f} s."
        if window := min(10, math.ceil(len(self.losses) / 4)):
            early, late = map(statistics.fmean, (self.losses[:window], self.losses[-window:]))
            outcome += f" The loss went from {early:.3f} to {late:.3f} (means of {window})."
        exported = self.arguments.out / "model"
        self.engine.export(exported, tokenizer=self.tokenizer)
        parts = (outcome, summarise(self.engine), self.engine.report())
        self.say("\n".join((*parts, f"The model is in {exported}")), sys.stdout)
        return 0

    def _take_steps(self, signals: list[int]) -> Path | None:
        """Returns the last checkpoint if a signal has cut them short."""
        arguments, position = self.arguments, self.position
        # Made after the load, so that the flags have the last word.
        optimizer = overspill.AdamW(
            self.model.parameters(),
            arguments.lr,
            tuple(arguments.betas),
            arguments.eps,
            arguments.weight_decay,
        )
        shown = self.engine.rank == 0
        with progress_bar("step", self.steps, start=position.step, shown=shown) as show:
            while position.step < self.steps:
                note = self._step(optimizer)
                show(position.step, note)
                last = position.step == self.steps
                stop = self.engine._core.mean(bool(signals)) > 0 and not last
                every = arguments.save_every
                if stop or (every and (last or position.step % every == 0)):
                    keep = arguments.keep_checkpoints
                    saved = resume.save(self.engine, arguments.out, position, self.tokenizer, keep)
                    if stop:
                        return saved
        return None

    def _step(self, optimizer: overspill.AdamW) -> str:
        arguments, position, began = self.arguments, self.position, time.monotonic()
        position.step += 1
        rate = optimizer.param_groups[0]["lr"] = self._rate(position.step)
        batches = []
        for _ in range(arguments.accumulate):
            first = position.sequences + self.engine.rank * arguments.batch_size
            batches.append(self.corpus.batch(first, arguments.batch_size))
            position.sequences += self.stride
        loss, norm = loop.take_step(
            self.engine, self.model, optimizer, batches, arguments.max_grad_norm
        )
        seconds = time.monotonic() - began
        self.losses.append(loss)
        row = {
            "step": position.step,
            "loss": loss,
            "grad_norm": norm,
            "seconds": seconds,
            "lr": rate,
        }
        if self.engine.rank == 0:
            with self.metrics.open("a") as file:
                finite = {key: x if math.isfinite(x) else None for key, x in row.items()}
                print(json.dumps(finite), file=file)
        return f"loss {loss:.3f}  norm {norm:.3g}  {seconds:.2f} s"

    def _rate(self, step: int) -> float:
        """For the step of this number, counted from 1."""
        warmup = self.arguments.warmup_steps
        through = (step - 1 - warmup) / max(1, self.steps - warmup)
        cosine = (1 + math.cos(math.pi * through)) / 2
        decay = {"constant": 1, "linear": 1 - through, "cosine": cosine}[self.arguments.schedule]
        return float(self.arguments.lr * (step / warmup if step <= warmup else decay))
