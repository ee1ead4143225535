"""The clipped 70B job in miniature on the paced device, with each way of hiding the update off.

It plays one rank with 80 blocks of 8 M parameters, with real Adam on one thread and real disk I/O.
Compute, links and budgets keep the proportions of the machine file, scaled to this host's Adam.
Paced copies touch no RAM, so its bandwidth is charged to them as a limit on the link.
"""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Any

from harness import NATIVE, ROOT, header, paced_with, row, served, spread

BLOCKS = 80
BLOCK = 8_000_000
PARAMETERS = BLOCKS * BLOCK

#: One of the eight ranks of llama-70b at 4,096 tokens, as `overspill plan` counts it.
FULL_PARAMETERS = 70.55e9 / 8
FULL_COMPUTE_SECONDS = 4.28
FULL_DEVICE_STATE = 52.4e9

#: Here a slot holds a unit of one rank, and staging does not shrink with the model.
DEVICE_POOLS = 5 * 2 * BLOCK + 20 * 4 * 2**22

HOST_IN_ONE_PASS = {"update": "host", "write_moments": "forward"}
VARIANTS: dict[str, dict[str, str]] = {
    "`auto`": {},
    "moments with the weights": {"write_moments": "forward"},
    "no update on the device": {"update": "host"},
    "neither": HOST_IN_ONE_PASS,
    "neither, and the device filled with weights and gradients first": HOST_IN_ONE_PASS
    | {"weights": "device", "gradients": "device"},
}

#: The machine, its RAM for the engine if that is short, micro-batches, and the variants.
ROWS: list[tuple[str, float | None, int, list[str]]] = [
    ("8xh100", None, 1, list(VARIANTS)),
    ("8xh100-cautious", None, 1, list(VARIANTS)),
    ("8xh100", 0.8 * 2**38, 16, ["`auto`", "neither"]),
]


def scaled_job(name: str, adam: float) -> dict[str, Any]:
    """Every rate is the machine's for one rank, times this host's Adam over that rank's."""
    machine = json.loads((ROOT / "machines" / f"{name}.json").read_text())
    scale = adam / (machine["adam_parameters_per_second"] / 8)

    def rate(key: str, otherwise: str = "") -> float:
        return float(machine.get(key, otherwise).removesuffix("GB/s")) * 1e9 * scale

    link, memory = rate("pcie_bandwidth"), rate("host_bandwidth") / 8
    return {
        "forward": FULL_COMPUTE_SECONDS / 4 * PARAMETERS / FULL_PARAMETERS / scale,
        "backward": 3,
        "link": link,
        # Paced copies touch no RAM, so its bandwidth is charged to them as a second duplex limit.
        "duplex": min(rate("pcie_duplex_bandwidth", "inf"), 2 * link, memory),
        "memory": memory,
        "adam": adam,
        "threads": 1,
        "device_memory": int(FULL_DEVICE_STATE / FULL_PARAMETERS * PARAMETERS + DEVICE_POOLS),
    }


def run(scratch: Path) -> None:
    header("Machine (paced)", "variant", "step, s", "of compute alone", "predicted")
    with served(NATIVE, "adam", 10 * BLOCK, "bf16", 1) as ask:
        adam = statistics.median(ask("adam") for _ in range(15))
    with served(NATIVE, "nvme", 2 << 30, scratch) as ask:
        drive = {key: statistics.median(ask(key) for _ in range(3)) for key in ("read", "write")}
    for name, ram, accumulate, variants in ROWS:
        job = scaled_job(name, adam) | {"accumulate": accumulate}
        if ram:
            job |= drive | {"nvme_dirs": scratch}
            job["host_memory"] = int(ram / 8 / FULL_PARAMETERS * PARAMETERS)
        compute = 4 * job["forward"] * accumulate
        for variant in variants:
            with paced_with([BLOCK] * BLOCKS, job | VARIANTS[variant]) as ask:
                ask("step")
                ask(f"steps={1 if ram else 3}")
                steps = [ask("step") for _ in range(1 if ram else 3)]
                predicted = ask("predict")
            label = name + (f", short of RAM, {accumulate} micro-batches" if ram else "")
            row(label, variant, spread(steps), spread(steps, compute), f"{predicted / compute:.2f}")
