"""What each placement costs on the paced device, beside what the engine predicts."""

from __future__ import annotations

import statistics
from pathlib import Path

from harness import PLACEMENTS, UNITS, alternate, header, paced, row, spread

#: The shape of llama-382m with 12 of its blocks, on a device that takes this long for a token.
HALF = [*UNITS[:13], UNITS[-1]]
FORWARD_SECONDS = 0.4 / 4096
MIXES = [(1024, 1, True), (4096, 1, False), (2048, 2, True)]


def run(scratch: Path) -> None:
    names = ("tokens", "clipping", "measured, s", "slowdown", "predicted, s", "error")
    header("Placement (paced)", *names)
    for tokens, accumulate, clips in MIXES:
        baseline = None
        for placement in PLACEMENTS:
            job = {"forward": tokens * FORWARD_SECONDS, "accumulate": accumulate, "clips": clips}
            with paced(scratch, placement, HALF, link=4e9, **job) as ask:
                trials = {name: lambda name=name: ask(name) for name in ("step", "predict")}
                times = alternate(trials, 3 if "nvme" in placement else 1, warm_up=False)
            measured, predicted = map(statistics.median, times.values())
            baseline = baseline or measured
            row(
                placement,
                f"{accumulate} x {tokens}",
                "yes" if clips else "no",
                spread(times["step"]),
                f"{measured / baseline:.2f}",
                f"{predicted:.3g}",
                f"{predicted / measured - 1:+.0%}",
            )
