"""The checkpoints of `overspill train`, and stopping in time to write one."""

from __future__ import annotations

import json
import re
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from overspill import _core
from overspill._engine import Engine
from overspill._storage.checkpoints import latest_checkpoint, read_shared
from overspill._storage.exporter import write_export

_NAME = re.compile(r"step-(\d+)")


@dataclass
class Position:
    """How far a run has got, with the data and flags that resuming it needs."""

    step: int = 0
    sequences: int = 0
    sequences_per_step: int = 0
    data: str = ""
    flags: dict[str, Any] = field(default_factory=dict)


def find_start(out: Path, *, resume: bool) -> tuple[Path | None, Position]:
    root = out / "checkpoints"
    latest = latest_checkpoint(root)
    if latest is None:
        if any(root.glob("*/manifest.json")):
            raise _core.CheckpointError(
                f"Every checkpoint in '{root}' is damaged. Restore one, or give another --out."
            )
        return None, Position()
    if not resume:
        raise _core.ConfigError(
            f"'{root}' holds an earlier run. Add --resume to go on with it, or give another --out."
        )
    try:
        return latest, Position(**read_shared(_core.Checkpoint(latest), latest)["extra"])
    except TypeError as error:
        raise _core.CheckpointError(
            f"'{latest}' was not saved by overspill train. Load it with Engine.load."
        ) from error


def save(engine: Engine, out: Path, position: Position, tokenizer: Any, keep: int) -> Path:
    directory = out / "checkpoints" / f"step-{position.step:08}"
    if tokenizer is not None:
        write_export(engine._core, directory / "tokenizer", {}, tokenizer.save_pretrained)
    random = {"cpu": torch.get_rng_state()}
    if engine.device.type == "cuda":
        random["cuda"] = torch.cuda.get_rng_state()
    engine.save(directory, asdict(position), random)
    if engine.rank == 0:
        _prune(directory.parent, position.step, keep)
    return directory


def load(engine: Engine, directory: Path) -> None:
    """On another number of ranks, the random state stays as it was seeded."""
    _, random = engine.load(directory)
    if random is not None:
        torch.set_rng_state(random["cpu"])
        if "cuda" in random and engine.device.type == "cuda":
            torch.cuda.set_rng_state(random["cuda"])


def _prune(root: Path, step: int, keep: int) -> None:
    numbered = {int(m[1]): path for path in root.iterdir() if (m := _NAME.fullmatch(path.name))}
    earlier = [numbered[number] for number in sorted(numbered, reverse=True) if number <= step]
    kept = [path for path in earlier if (path / "manifest.json").exists()][:keep]
    for path in set(earlier) - set(kept):
        _core.Checkpoint.remove(path)
        shutil.rmtree(path / "tokenizer", ignore_errors=True)
        with suppress(OSError):  # Whatever else is in it is the user's.
            path.rmdir()


def rewind_metrics(file: Path, step: int) -> None:
    """Drops the rows of steps that are about to be taken again, and a line that was cut short."""
    kept = []
    for line in file.read_text(errors="replace").splitlines() if file.exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            kept += [f"{line}\n"] * (json.loads(line)["step"] <= step)
    draft = file.with_suffix(".part")
    draft.write_text("".join(kept))
    draft.replace(file)


@contextmanager
def noting_signals(*, announce: bool) -> Iterator[list[int]]:
    """Records SIGTERM and Ctrl-C in the list instead of stopping. A second Ctrl-C raises."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if announce and len(received) == 1:
            sys.stderr.write("overspill: Stopping after this step, with a checkpoint.\n")

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
