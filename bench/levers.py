"""The clipped 70B job in miniature on the paced device, with each way of hiding the update off.

It plays one rank of `machines/8xh100.json` with 80 blocks of 8 M parameters, with real Adam on one
thread and real disk I/O. Compute, links and budgets keep their proportions to this host's Adam.
"""

from __future__ import annotations

import statistics
from pathlib import Path

from harness import header, paced_with, row, spread
from miniature import FullJob, host_rates

UNITS = [8_000_000] * 80

HOST_IN_ONE_PASS = {"update": "host", "write_moments": "forward"}
VARIANTS: dict[str, dict[str, str]] = {
    "`auto`": {},
    "moments with the weights": {"write_moments": "forward"},
    "no update on the device": {"update": "host"},
    "neither": HOST_IN_ONE_PASS,
    "neither, and the device filled with weights and gradients first": HOST_IN_ONE_PASS
    | {"weights": "device", "gradients": "device"},
}

#: The RAM, micro-batches, and the variants.
ROWS = [("1 TiB", 1, list(VARIANTS)), ("256 GiB", 16, ["`auto`", "neither"])]


def run(scratch: Path) -> None:
    header("RAM (paced)", "variant", "step, s", "of compute alone", "predicted", "error")
    rates = host_rates(scratch)
    for ram, accumulate, variants in ROWS:
        full = FullJob.of("8xh100", f"--accumulate {accumulate}", scratch, host_memory=ram)
        speed = rates["adam"] / full.of_a_rank("adam_parameters_per_second")
        job = full.scaled(UNITS, accumulate, speed) | rates
        job |= {"nvme_dirs": scratch} if accumulate > 1 else {}
        compute = 4 * job["forward"] * accumulate
        for variant in variants:
            with paced_with(UNITS, job | VARIANTS[variant]) as ask:
                ask(f"steps={1 if accumulate > 1 else 3}")
                steps = [ask("step") for _ in range(1 if accumulate > 1 else 3)]
                predicted = ask("predict")
            row(
                ram + f", {accumulate} micro-batches" * (accumulate > 1),
                variant,
                spread(steps),
                spread(steps, compute),
                f"{predicted / compute:.2f}",
                f"{predicted / statistics.median(steps) - 1:+.0%}",
            )
