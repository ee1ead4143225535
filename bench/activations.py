"""What it costs on the paced device to put each block's input away."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from harness import UNITS, alternate, header, paced, ratio, row, spread

#: Twelve blocks of llama-382m, at 4,096 tokens of 1,024 values in bf16.
BLOCKS = UNITS[1:13]
JOB = {"kept": 4096 * 1024 * 2, "forward": 0.2, "backward": 3, "link": 4e9, "host_memory": "3GB"}
HOMES = ("device", "host", "nvme")


def step_alone(ask: Callable[[str], float]) -> float:
    """Leaves no pending update to run beside the next trainer's step."""
    seconds = ask("step")
    ask("settle")
    return seconds


def run(scratch: Path) -> None:
    header("State (paced)", "activations", "step, s", "over keeping them")
    for placement in ("none", "optimizer-host"):
        with ExitStack() as stack:
            trainers = {
                home: stack.enter_context(
                    paced(scratch, placement, BLOCKS, activations=home, nvme_dirs=scratch, **JOB)
                )
                for home in HOMES
            }
            steps = {home: functools.partial(step_alone, trainers[home]) for home in HOMES}
            times = alternate(steps, 5, warm_up=False)
        for home in HOMES:
            row(placement, home, spread(times[home]), ratio(times[home], times["device"]))
