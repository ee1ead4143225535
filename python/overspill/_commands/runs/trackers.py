"""Sends metrics to TensorBoard and W&B. Each has a thread of its own, so no run waits for one."""

from __future__ import annotations

import dataclasses
import importlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.jobs.extras import import_extra
from overspill._commands.runs.resume import Position

Row = Mapping[str, float]
Sink = Callable[[Row], None]

#: How long the trackers get to send the rest. After a failure it is less, since a launcher soon
#: ends the rank, and the error must be out by then.
_SECONDS_TO_FINISH, _SECONDS_AFTER_A_FAILURE = 30, 5

_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}


def require_trackers(names: Sequence[str]) -> None:
    """Checks the packages and the login. It contacts no server and never prompts."""
    for name in names:
        import_extra(_MODULES[name], extra=name, needed_by=f"--report-to {name}")
    if "wandb" in names:
        _require_login()


def _require_login() -> None:
    wandb: Any = importlib.import_module("wandb")
    remedy = "Run wandb login, or set WANDB_MODE=offline."
    try:
        # Unless it is silent, a login asks the server for the user's name.
        mode = wandb.setup(wandb.Settings(silent=True)).settings.mode
        is_ready = mode not in ("online", "shared") or wandb.login(prompt=False, verify=False)
    except Exception as error:
        raise _core.ConfigError(f"W&B did not start: {error} {remedy}") from error
    if not is_ready:
        raise _core.ConfigError(f"--report-to wandb finds no login. {remedy}")


@contextmanager
def tracking(out: Path, position: Position) -> Iterator[Sink]:
    """A tracker that fails or does not finish causes one warning."""
    start = dataclasses.replace(position)  # The run moves on while the trackers start.
    threads = [_Tracker(name, out, start) for name in position.flags["report_to"]]

    def track(row: Row | None) -> None:
        for thread in threads:
            if thread.is_alive():
                thread.rows.put(row and dict(row))

    seconds = _SECONDS_AFTER_A_FAILURE
    try:
        yield track
        seconds = _SECONDS_TO_FINISH
    finally:
        track(None)
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                _warn(thread.name, f"It did not finish within {seconds} s.")


def _warn(name: str, cause: object) -> None:
    logging.getLogger("overspill").warning(
        "%s may miss some steps, which metrics.jsonl has. %s", name, cause
    )


class _Tracker(threading.Thread):
    def __init__(self, name: str, out: Path, position: Position) -> None:
        super().__init__(name=name, daemon=True)
        #: The row None ends the thread.
        self.rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._out, self._position = out, position
        self.start()

    def run(self) -> None:
        send = {"tensorboard": _to_tensorboard, "wandb": _to_wandb}[self.name]
        try:
            send(self._out, self._position, iter(self.rows.get, None))
        except Exception as error:  # Each tracker has its own types of error.
            _warn(self.name, error)


def _to_tensorboard(out: Path, position: Position, rows: Iterable[Row]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(out / "tensorboard"), purge_step=position.step + 1) as writer:
        for row in rows:
            for key in row.keys() - {"step"}:
                writer.add_scalar(key, row[key], row["step"])


def _to_wandb(out: Path, position: Position, rows: Iterable[Row]) -> None:
    wandb: Any = importlib.import_module("wandb")
    # With the console captured, every line that the run prints would wait for W&B.
    settings = wandb.Settings(
        console="off", finish_timeout=_SECONDS_TO_FINISH * 0.8, finish_timeout_raises=True
    )
    identity = {"id": position.identity, "resume": "allow"}
    with wandb.init(dir=out, config=position.flags, settings=settings, **identity) as run:
        if run.settings.mode == "online":
            logging.getLogger("overspill").warning("W&B shows the run at %s", run.url)
        # W&B's own step cannot go back, and a resumed run takes some steps again.
        run.define_metric("*", step_metric="step")
        for row in rows:
            run.log(row)
