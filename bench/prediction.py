"""What each placement costs on the paced device, beside what the engine predicts.

Predictions use the rates of Adam and the drive, which are measured in turns with the steps.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from pathlib import Path

from harness import NATIVE, PLACEMENTS, UNITS, alternate, header, paced, row, served, spread

#: The shape of llama-382m with 12 of its blocks, on a device that takes this long for a token.
HALF = [*UNITS[:13], UNITS[-1]]
FORWARD_SECONDS = 0.4 / 4096
MIXES = [(1024, 1, True), (4096, 1, False), (2048, 2, True)]

#: Each placement with the host's update in one pass, and then the other routes.
ROUTES: list[tuple[str, dict[str, str]]] = [
    *((placement, {}) for placement in PLACEMENTS),
    ("optimizer-host", {"update": "device"}),
    ("optimizer-host", {"write_moments": "backward"}),
    ("optimizer-host", {"update": "device", "write_moments": "backward"}),
    ("all-nvme", {"update": "device", "write_moments": "backward"}),
]

Ask = Callable[[str], float]


def compare(ask: Ask, adam: Ask, disk: Ask | None) -> tuple[list[float], float]:
    """Steps, in turns with predictions from the rates that the host has just then."""

    def step() -> float:
        seconds = ask("step")
        ask("settle")
        return seconds

    def predict() -> float:
        rate = statistics.median(adam("adam") for _ in range(3))
        ask(f"adam={rate}")
        ask(f"memory={26 * max(rate, adam('stream'))}")
        drive = disk("mixed") if disk else 1
        ask(f"read={drive}")
        ask(f"write={drive}")
        ask(f"latency={disk('latency') if disk else 0}")
        return ask("predict")

    ask("step")  # Blocks of a new file are slow the first time that they are written.
    times = alternate({"step": step, "predict": predict}, 3, warm_up=False)
    return times["step"], statistics.median(times["predict"])


def run(scratch: Path) -> None:
    header(
        "Placement (paced)",
        "tokens",
        "clipping",
        "measured, s",
        "slowdown",
        "predicted, s",
        "error",
    )
    with (
        served(NATIVE, "adam", sum(UNITS[1:9]), "bf16", 2) as adam,
        served(NATIVE, "nvme", 12 * sum(HALF), scratch) as disk,
    ):
        for tokens, accumulate, clips in MIXES:
            job = {"forward": tokens * FORWARD_SECONDS, "accumulate": accumulate, "clips": clips}
            baseline = None
            for placement, route in ROUTES:
                if "write_moments" in route and not clips:
                    continue
                with paced(scratch, placement, HALF, link=4e9, **job, **route) as ask:
                    ask("steps=1" if placement == "all-nvme" or tokens > 1024 else "steps=3")
                    steps, predicted = compare(ask, adam, disk if "nvme" in placement else None)
                measured = statistics.median(steps)
                baseline = baseline or measured
                figures = (
                    f"{measured / baseline:.2f}",
                    f"{predicted:.2f}",
                    f"{predicted / measured - 1:+.0%}",
                )
                row(
                    " ".join([placement, *(f"{key}={value}" for key, value in route.items())]),
                    f"{accumulate} x {tokens}",
                    "yes" if clips else "no",
                    spread(steps),
                    *figures,
                )
