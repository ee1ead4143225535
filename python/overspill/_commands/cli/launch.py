"""Starts one process for each rank on this machine, and ends them together."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from overspill._commands.cli.failures import ERRORS_VARIABLE
from overspill._commands.runs.signals import stop_signals
from overspill._support.children import die_with_parent

#: How long the other ranks get to notice a rank's failure and end by themselves.
_GRACE_SECONDS = 15


def run_ranks(ranks: int, words: Sequence[str]) -> tuple[int, str]:
    """Runs `overspill` with these words on each rank. Returns the status and the first error."""
    with tempfile.TemporaryDirectory(prefix="overspill-") as directory:
        threads = max(1, len(os.sched_getaffinity(0)) // ranks)
        shared = {"OMP_NUM_THREADS": str(threads)} | os.environ
        shared.pop("MASTER_ADDR", None)
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        shared |= {"OVERSPILL_RENDEZVOUS": directory, ERRORS_VARIABLE: directory}
        children = [
            subprocess.Popen(
                [sys.executable, "-m", "overspill", *words],
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.DEVNULL,  # The kernel would stop a rank that read the terminal.
                preexec_fn=die_with_parent,
                process_group=0,  # So that Ctrl-C reaches them once, through this process.
            )
            for rank in range(ranks)
        ]

        def forward(number: int, frame: object) -> None:
            for child in children:
                child.send_signal(number)
                child.send_signal(signal.SIGCONT)  # A stopped rank would never handle it.

        before = {n: signal.signal(n, forward) for n in stop_signals()}
        statuses = _wait(children)
        for number, handler in before.items():
            signal.signal(number, handler)
        errors = sorted(json.loads(file.read_text()) for file in Path(directory).glob("*.error"))
    # An error is [whether another rank caused it, status, message], so a first cause sorts first.
    killed = [(rank, -status) for rank, status in enumerate(statuses) if status and status < 0]
    if killed and (not errors or errors[0][0]):
        rank, cause = killed[0]
        hint = " If you did not kill it, the machine ran out of memory." * (cause == signal.SIGKILL)
        errors = [[False, 1, f"Rank {rank} was killed by {signal.Signals(cause).name}.{hint}"]]
    if not errors:
        return max(1 if status is None else status for status in statuses), ""
    return errors[0][1], errors[0][2]


def _wait(children: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Returns each rank's exit status, or None for a rank that had to be killed."""
    deadline = float("inf")
    while (
        None in (statuses := [child.poll() for child in children]) and time.monotonic() < deadline
    ):
        if any(statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)
    for child in children:
        child.kill()
        child.wait()
    return statuses
