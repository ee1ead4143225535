"""Writes each step's figures to metrics.jsonl, and to TensorBoard or W&B."""

from __future__ import annotations

import importlib
import importlib.util
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._support.files import writing
from overspill._training.resume import Position

Row = Mapping[str, float]
Sink = Callable[[Row], None]


def require_trackers(names: list[str] | None) -> None:
    for name in names or ():
        if importlib.util.find_spec(name) is None:
            raise _core.ConfigError(
                f"--report-to {name} needs that package. Run pip install 'overspill[{name}]'."
            )


@contextmanager
def recording(out: Path, position: Position) -> Iterator[Sink]:
    """A record that fails later is said once. It is not worth the run, so training goes on."""
    openers = {"tensorboard": _tensorboard, "wandb": _wandb}
    failed: set[str] = set()
    with ExitStack() as stack:
        sinks = {"metrics.jsonl": _lines(out / "metrics.jsonl", position.step)}
        for name in dict.fromkeys(position.flags["report_to"] or ()):
            sinks[name] = stack.enter_context(openers[name](out, position))

        def record(row: Row) -> None:
            for name, sink in sinks.items():
                try:
                    sink(row)
                except Exception as error:  # Trackers have types of their own.
                    if name not in failed:
                        failed.add(name)
                        logging.getLogger("overspill").warning(
                            "Training goes on, but %s misses step %d. %s", name, row["step"], error
                        )

        yield record


def _lines(file: Path, step: int) -> Sink:
    """Drops the rows of steps that are about to be taken again, and a line that was cut short."""
    kept = []
    with writing(file):
        for line in file.read_text(errors="replace").splitlines() if file.is_file() else []:
            with suppress(ValueError, KeyError, TypeError):
                kept += [f"{line}\n"] * (json.loads(line)["step"] <= step)
        draft = file.with_suffix(".part")
        draft.write_text("".join(kept))
        draft.replace(file)
    # Where the last row starts and ends.
    end = file.stat().st_size
    start, last = (end - len(kept[-1].encode()), json.loads(kept[-1])) if kept else (0, {})

    def append(row: Row) -> None:
        """More figures of the same step join its row."""
        nonlocal start, end, last
        if row["step"] != last.get("step"):
            start, last = end, {}
        last |= {key: x if math.isfinite(x) else None for key, x in row.items()}
        line = f"{json.dumps(last)}\n".encode()
        with writing(file), open(os.open(file, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as opened:
            opened.seek(start)  # That also writes over a row that a full disk has cut.
            opened.write(line)
            opened.truncate()
        end = start + len(line)

    return append


@contextmanager
def _tensorboard(out: Path, position: Position) -> Iterator[Sink]:
    from torch.utils.tensorboard import SummaryWriter

    with writing(out / "tensorboard"):
        writer = SummaryWriter(str(out / "tensorboard"), purge_step=position.step + 1)

    def add(row: Row) -> None:
        for key in row.keys() - {"step"}:
            writer.add_scalar(key, row[key], row["step"])

    try:
        yield add
    finally:
        with suppress(OSError):
            writer.close()


@contextmanager
def _wandb(out: Path, position: Position) -> Iterator[Sink]:
    wandb: Any = importlib.import_module("wandb")
    try:
        run = wandb.init(dir=out, id=position.identity, resume="allow", config=position.flags)
    except Exception as error:
        raise _core.ConfigError(
            f"W&B did not start: {error} Run wandb login, or set WANDB_MODE=offline."
        ) from error
    # W&B's own step cannot go back, and a resumed run takes some steps again.
    run.define_metric("*", step_metric="step")
    with run:
        yield lambda row: run.log(dict(row))
