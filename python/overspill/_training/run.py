"""A whole run of `overspill train`: from its flags to its steps, checkpoints and metrics."""

from __future__ import annotations

import argparse
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from overspill import _core
from overspill._engine import Engine
from overspill._models.loading import from_config, from_pretrained
from overspill._offload import offload_with
from overspill._optimizer import AdamW
from overspill._storage.saved_stage import SavedStage
from overspill._training import loop, resume
from overspill._training.corpus import Corpus
from overspill._training.job import Job, read_job
from overspill._training.options import DEFAULTS
from overspill._training.tokens import open_tokenizer
from overspill._training.workload import Workload


@contextmanager
def start(arguments: argparse.Namespace, ranks: int, say: Callable[[str], None]) -> Iterator[Run]:
    """Reads the data, offloads the model and resumes if asked. `say` gets notes for the user."""
    checkpoint, position = resume.find_start(arguments.out, resume=arguments.resume)
    inherited = {"moments": _core.Checkpoint(checkpoint).moments} if checkpoint else {}
    job = read_job(arguments, ranks, earlier=position.flags, earlier_settings=inherited)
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
    workload = Workload(job, model)
    with offload_with(
        model,
        None,
        job.config,
        workload.usage,
        working_bytes=workload.working_bytes,
        read_weights=checkpoint is None,
        saved=SavedStage.of(checkpoint, job.config, ranks) if checkpoint else None,
    ) as engine:
        run = Run(arguments, engine, model, corpus, position, tokenizer, say)
        kind = "tokens" if tokenizer else "bytes, for want of a tokenizer"
        say(f"{engine.plan}\nThe data has {corpus.tokens:,} {kind}.")
        if checkpoint:
            say(f"Resuming from '{checkpoint}'.")
            resume.load(engine, checkpoint)
        elif arguments.resume:
            say("There is no checkpoint to resume from, so this is the start.")
        yield run


def _open_model(job: Job, *, resuming: bool) -> Any:
    try:
        if not job.arguments.random_init:
            return from_pretrained(job.arguments.model, job.dtype, job.model_class)
    except _core.ConfigError:
        if not resuming:  # Resuming does not need the first weights.
            raise
    return from_config(job.model_config, job.dtype, job.model_class, job.arguments.seed)


class Run:
    def __init__(
        self,
        arguments: argparse.Namespace,
        engine: Engine,
        model: Any,
        corpus: Corpus,
        position: resume.Position,
        tokenizer: Any,
        say: Callable[[str], None],
    ) -> None:
        self.arguments, self.engine, self.model = arguments, engine, model
        self.corpus, self.position, self.tokenizer = corpus, position, tokenizer
        self.stride = arguments.batch_size * engine.world_size
        per_step = self.stride * arguments.accumulate
        if position.sequences_per_step not in (0, per_step):
            say(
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

    def export(self) -> Path:
        directory: Path = self.arguments.out / "model"
        self.engine.export(directory, tokenizer=self.tokenizer)
        return directory

    def take_steps(self, signals: list[int], show: Callable[[int, str], None]) -> Path | None:
        """If a signal stops the run early, returns the checkpoint that it saved."""
        arguments, position = self.arguments, self.position
        if self.engine.rank == 0:
            resume.rewind_metrics(self.metrics, position.step)
        # Made after the load, so that the flags override the checkpoint's settings.
        optimizer = AdamW(
            self.model.parameters(),
            arguments.lr,
            tuple(arguments.betas),
            arguments.eps,
            arguments.weight_decay,
        )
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

    def _step(self, optimizer: AdamW) -> str:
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
        """The learning rate for a step, counted from 1."""
        warmup = self.arguments.warmup_steps
        through = (step - 1 - warmup) / max(1, self.steps - warmup)
        cosine = (1 + math.cos(math.pi * through)) / 2
        decay = {"constant": 1, "linear": 1 - through, "cosine": cosine}[self.arguments.schedule]
        return float(self.arguments.lr * (step / warmup if step <= warmup else decay))
