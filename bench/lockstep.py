"""Two 70B jobs of 16 micro-batches in miniature on the paced device, with lockstep and without.

Each plays one rank with 40 blocks, with real Adam on one thread and real disk I/O, and clips.
Compute, links and budgets keep their proportions to this host's drive. A block takes a millisecond
or more, since the threads that play the device share this host's cores. It needs 10 GB of RAM.
"""

from __future__ import annotations

import statistics
from pathlib import Path

from harness import ROUNDS, header, paced_with, row, spread
from miniature import FullJob, host_rates

BLOCKS = 40
MICRO_BATCHES = 16

#: The machine, its RAM, the settings, and a block's parameters.
JOBS = [("8xh100", "1 TiB", {"weights": "nvme"}, 16_000_000), ("1x4090", "128 GiB", {}, 6_000_000)]


def run(scratch: Path) -> None:
    header("Job (paced)", "lockstep", "step, s", "of compute alone", "predicted", "error")
    rates = host_rates(scratch)
    for machine, ram, settings, block in JOBS:
        units = [block] * BLOCKS
        flags = "".join(f" --{key} {value}" for key, value in settings.items())
        full = FullJob.of(machine, f"--accumulate {MICRO_BATCHES}{flags}", scratch, host_memory=ram)
        # The drive takes as long as the machine's would, for as many reads as writes.
        theirs = sum(1 / full.of_a_rank(f"nvme_{way}") for way in ("read", "write"))
        speed = theirs / (1 / rates["read"] + 1 / rates["write"])
        job = full.scaled(units, MICRO_BATCHES, speed) | rates | settings | {"nvme_dirs": scratch}
        compute = 4 * job["forward"] * MICRO_BATCHES
        for lockstep, rounds in [("auto", ROUNDS), (1, 1)]:
            with paced_with(units, job | {"lockstep": lockstep}) as ask:
                ask("steps=1")
                steps = [ask("step") for _ in range(rounds)]
                predicted, group = ask("predict"), ask("group")
            row(
                f"`{machine}`, {ram}{flags}",
                f"{group:.0f}",
                spread(steps),
                spread(steps, compute),
                f"{predicted / compute:.2f}",
                f"{predicted / statistics.median(steps) - 1:+.0%}",
            )
