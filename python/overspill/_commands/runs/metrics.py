"""Writes each step's figures to metrics.jsonl, and hands them to the trackers."""

from __future__ import annotations

import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from overspill import _core
from overspill._commands.runs.resume import Position
from overspill._commands.runs.trackers import Row, tracking
from overspill._commands.runs.trackers import Sink as Sink
from overspill._support.files import writing


@contextmanager
def recording(out: Path, position: Position) -> Iterator[Sink]:
    """If a row cannot be written, this warns once and training goes on."""
    write, has_failed = _lines(out / "metrics.jsonl", position.step), False
    with tracking(out, position) as track:

        def record(row: Row) -> None:
            nonlocal has_failed
            track(row)
            try:
                write(row)
            except _core.Error as error:
                if not has_failed:
                    logging.getLogger("overspill").warning(
                        "Training goes on, but metrics.jsonl misses step %d. %s", row["step"], error
                    )
                has_failed = True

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
        """A row for the same step as the last one is merged into it."""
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
