"""One rank of a planned job, scaled down for the paced device.

The model and its memory shrink by one factor. The device's rates change by another, which the
benchmark chooses so that a real resource of this host keeps its proportion to them.
"""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import NATIVE, plan, served
from overspill import _core

#: Staging does not shrink with the model.
_DEVICE_STAGING, _HOST_STAGING = 20 * 4 * 2**22, 2**27
_SLOTS = 5


def host_rates(scratch: Path) -> dict[str, float]:
    """Of Adam on one thread, and of the drive, under the paced trainer's names."""
    with served(NATIVE, "adam", 80_000_000, "bf16", 1) as ask:
        rates = {"adam": statistics.median(ask("adam") for _ in range(15))}
    with served(NATIVE, "nvme", 1 << 30, scratch) as ask:
        for key in ("read", "write", "latency"):
            rates[key] = statistics.median(ask(key) for _ in range(3))
    return rates


@dataclass(frozen=True)
class FullJob:
    #: What `overspill plan` prints, and the machine that it was given.
    planned: dict[str, Any]
    machine: _core.Machine

    @classmethod
    def of(cls, machine: str, flags: str, scratch: Path, **changes: object) -> FullJob:
        planned = plan("llama-70b", machine, f"--seq-len 4096 {flags}", scratch, **changes)
        return cls(planned, _core.Machine.from_json((scratch / "box.json").read_bytes()))

    def of_a_rank(self, key: str) -> float:
        return float(getattr(self.machine, key) / self.planned["ranks"])

    def scaled(self, units: list[int], accumulate: int, speed: float) -> dict[str, Any]:
        """The paced trainer's job, on a device with `speed` times the machine's rates."""
        planned, ranks = self.planned, self.planned["ranks"]
        size = sum(units) / (planned["parameters"] / ranks)
        link, memory = self.machine.pcie_bandwidth, self.of_a_rank("host_bandwidth")
        state, kept = planned["state_bytes"], planned["kept_activation_bytes"]
        job = {
            "accumulate": accumulate,
            "forward": planned["compute_seconds"] / accumulate / 4 * size / speed,
            "backward": 3,
            "link": link * speed,
            # Paced copies touch no RAM, so its bandwidth is charged to them as a limit on the link.
            "duplex": min(self.machine.pcie_duplex_bandwidth or 2 * link, memory) * speed,
            "device_bandwidth": self.machine.device_bandwidth * speed,
            "memory": memory * speed,
            "threads": 1,
            "device_memory": int(state["device"] * size)
            + _SLOTS * 2 * max(units)
            + _DEVICE_STAGING,
        }
        if accumulate > 1:
            of_a_group = kept["device"] + (kept["host"] + kept["nvme"]) / ranks
            job["kept"] = int(of_a_group / planned["lockstep"] / len(units) * size)
            in_ram = (state["host"] + kept["host"]) / ranks + kept["device"]
            job["host_memory"] = int(in_ram * size) + _HOST_STAGING
        return job
