"""`overspill train`."""

from __future__ import annotations

import importlib.util
import math
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from overspill import _core
from overspill._commands.cli.failures import require_writable
from overspill._commands.cli.launch import run_ranks
from overspill._commands.cli.summary import summarise
from overspill._commands.data.formats import format_of
from overspill._commands.data.sources import open_source, require_data
from overspill._commands.jobs.extras import import_extra
from overspill._commands.jobs.job import require_a_gpu_each
from overspill._commands.jobs.options import TrainOptions
from overspill._commands.runs.metrics import recording
from overspill._commands.runs.run import Run
from overspill._commands.runs.signals import noting_signals
from overspill._commands.runs.start import start
from overspill._support.files import locked
from overspill._support.progress import progress_bar
from overspill._support.terminal import printable


def run(options: TrainOptions) -> int:
    for data in [options.data, Path(options.eval_data)] if options.eval_data else [options.data]:
        require_data(data)
        _require_pyarrow_for(data, options.out)
    require_a_gpu_each(options.settings.get("device"), options.nproc)
    require_writable(options.out)
    world = _core.World.from_environment()
    if world.size == 1 and (ranks := options.nproc or 1) > 1:
        with _owning(options.out):  # This only refuses early. Rank 0 takes the lock for the run.
            pass
        status, message = run_ranks(ranks, options.words)
        if message:
            print(f"overspill: {message}", file=sys.stderr)
        return status
    shown = world.rank == 0

    def say(text: str, file: TextIO | None = None) -> None:
        if shown:
            with suppress(OSError):  # A log that is full or closed must not end the run.
                print(printable(text), file=file or sys.stderr, flush=True)

    with ExitStack() as outer, ExitStack() as inner:
        if shown:
            outer.enter_context(_owning(options.out))
        training = inner.enter_context(start(options, world, say))
        # The trackers end last, once the model is exported and the engine has freed its memory.
        records = recording(options.out, training.position) if shown else None
        record = outer.enter_context(records) if records else lambda row: None
        done = training.position.step
        if not done and training.evaluates:
            say(f"The held-out loss is {training.evaluate():.3f} before the first step.")
        began = time.monotonic()
        signals = inner.enter_context(noting_signals(announce=shown))
        with progress_bar("step", training.steps, start=done, shown=shown) as show:
            stopped_at = training.take_steps(signals, record, show)
        if stopped_at:
            say(f"Stopped. '{stopped_at}' is saved: add --resume to go on.", sys.stdout)
            return 128 + (signals.received[0] if signals.received else signal.SIGTERM)
        outcome = _outcome(training, time.monotonic() - began)
        signals.answer = "Stopping once the model is exported."
        exported = training.export()
        parts = (outcome, summarise(training.engine), training.engine.report())
        say("\n".join((*parts, f"The model is in {exported}")), sys.stdout)
        return 0


def _require_pyarrow_for(data: Path, out: Path) -> None:
    """Refuses before the model is downloaded or any other file is tokenised."""
    if data.exists() and not importlib.util.find_spec("pyarrow"):
        for file in open_source(data, (), out=out).files:
            if format_of(file) == ".parquet":
                import_extra("pyarrow", extra="parquet", needed_by=f"'{file}'")


@contextmanager
def _owning(out: Path) -> Iterator[None]:
    with locked(out / ".lock", wait=False) as held:
        if not held:
            raise _core.ConfigError(
                f"Another job is using '{out}'. Wait for it to end, or give another --out."
            )
        yield


def _outcome(training: Run, seconds: float) -> str:
    losses, held_out = training.losses, training.eval_losses
    outcome = f"{len(losses)} step{'s' * (len(losses) != 1)} in {seconds:.1f} s."
    losses = list(filter(math.isfinite, losses))
    if window := min(10, math.ceil(len(losses) / 4)):
        early, late = map(statistics.fmean, (losses[:window], losses[-window:]))
        outcome += f" They took {training.tokens / training.seconds:,.0f} tokens a second."
        outcome += f" The loss went from {early:.3f} to {late:.3f} (means of {window})."
    if len(held_out) > 1:
        outcome += f" The held-out loss went from {held_out[0]:.3f} to {held_out[-1]:.3f}."
    elif held_out:
        outcome += f" The held-out loss is {held_out[0]:.3f}."
    return outcome
