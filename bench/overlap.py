"""How much of the engine's work hides behind a paced device, for llama-382m in bf16.

Disk I/O and Adam are real. The device's compute and its 16 GB/s link are timed waits. Where the
limit is "compute", the busiest other lane takes 70% of the tighter phase. Otherwise compute is
negligible, and the limit is the sum over both passes of the longest lane's time alone, in seven
pairs. The update of the first unit cannot hide.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from pathlib import Path

from harness import NATIVE, UNITS, alternate, header, paced, ratio, row, served, spread

PARAMETERS = sum(UNITS)
LINK = 16e9
ROUNDS = 7

Ask = Callable[[str], float]


def lanes_alone(adam: Ask, disk: Ask, placement: str, clips: bool) -> tuple[float, float]:
    """The longest lane's time in forward and in backward, measured with nothing else running."""
    link = 2 * PARAMETERS / LINK
    # Adam is timed over about as many parameters as the steps are.
    update = [PARAMETERS / statistics.harmonic_mean(adam("adam") for _ in range(12)), 2 * link]
    fetch = [link]
    if placement == "all-nvme":
        update.append((12 + 12) * PARAMETERS / disk("mixed"))
        fetch.append(2 * PARAMETERS / disk("read"))
    return (max(update), max(fetch)) if clips else (max(fetch), max(update))


def compare(scratch: Path, adam: Ask, disk: Ask, placement: str, clips: bool) -> None:
    timing = "next forward" if clips else "inside backward"
    lanes = functools.partial(lanes_alone, adam, disk, placement, clips)
    with paced(scratch, placement, clips=clips, link=LINK) as ask:
        ask(f"steps={1 if placement == 'all-nvme' else 4}")

        def step() -> float:
            seconds = ask("step")
            ask("settle")
            return seconds

        # Backward computes twice as long as forward.
        need = statistics.median(max(f, b / 2) for f, b in (lanes() for _ in range(3)))
        forward = ask(f"forward={need / 0.7}")
        seconds = [step() for _ in range(2 if placement == "all-nvme" else ROUNDS)]
        slowdown = spread([s / (3 * forward) for s in seconds])
        row(placement, timing, "compute", f"{3 * forward:.2f}", spread(seconds), slowdown)

        ask("forward=0.001")
        times = alternate({"step": step, "lanes": lambda: sum(lanes())}, ROUNDS, warm_up=False)
        limit = "disk" if placement == "all-nvme" else "Adam"
        slowdown = ratio(times["step"], times["lanes"])
        row(placement, timing, limit, spread(times["lanes"]), spread(times["step"]), slowdown)


def run(scratch: Path) -> None:
    header("Overlap (paced)", "update", "limit", "limit alone, s", "step, s", "ratio")
    with (
        served(NATIVE, "adam", sum(UNITS[1:9]), "bf16", 2) as adam,
        served(NATIVE, "nvme", 4 << 30, scratch) as disk,
    ):
        for placement in ("all-host", "all-nvme"):
            for clips in (True, False):
                compare(scratch, adam, disk, placement, clips)
