"""`overspill train`."""

from __future__ import annotations

import argparse
import math
import signal
import statistics
import sys
import time
from typing import TextIO

from overspill import _core
from overspill._cli.failures import require_writable
from overspill._cli.launch import launch
from overspill._cli.summary import summarise
from overspill._support.progress import progress_bar
from overspill._training.documents import files_of
from overspill._training.resume import noting_signals
from overspill._training.run import start


def run(arguments: argparse.Namespace, words: list[str]) -> int:
    files_of(arguments.data)
    world = _core.World.from_environment()
    if world.size == 1 and (arguments.nproc or 1) > 1:
        return launch(arguments.nproc, words)
    require_writable(arguments.out)
    shown = world.rank == 0

    def say(text: str, file: TextIO | None = None) -> None:
        if shown:
            print(text, file=file or sys.stderr, flush=True)

    with start(arguments, world.size, say) as training:
        began = time.monotonic()
        with noting_signals(announce=shown) as signals:
            done = training.position.step
            with progress_bar("step", training.steps, start=done, shown=shown) as show:
                stopped_at = training.take_steps(signals, show)
            if stopped_at:
                say(f"Stopped. '{stopped_at}' is saved: add --resume to go on.", sys.stdout)
                return 128 + (signals[0] if signals else signal.SIGTERM)
        outcome = _outcome(training.losses, time.monotonic() - began)
        exported = training.export()
        parts = (outcome, summarise(training.engine), training.engine.report())
        say("\n".join((*parts, f"The model is in {exported}")), sys.stdout)
        return 0


def _outcome(losses: list[float], seconds: float) -> str:
    outcome = f"{len(losses)} steps in {seconds:.1f} s."
    if window := min(10, math.ceil(len(losses) / 4)):
        early, late = map(statistics.fmean, (losses[:window], losses[-window:]))
        outcome += f" The loss went from {early:.3f} to {late:.3f} (means of {window})."
    return outcome
