"""Saving and loading beside fio, and the memory that they add."""

from __future__ import annotations

import functools
import os
import re
import shutil
import time
from pathlib import Path

from harness import UNITS, alternate, header, paced, ratio, row, spread
from nvme import fio

PART = UNITS[:11]
BYTES = sum(PART) * 12 >> 20 << 20


def peak(process: float) -> int:
    status = Path(f"/proc/{int(process)}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


def synced(scratch: Path, mode: str) -> float:
    """Bytes made durable per second. fio's own end_fsync does not wait, with direct I/O."""
    if mode == "write":
        (scratch / "fio.0.0").unlink(missing_ok=True)
    os.sync()
    seconds = BYTES / fio(scratch, mode, BYTES)
    start = time.perf_counter()
    with open(scratch / "fio.0.0") as file:
        os.fsync(file)
    return BYTES / (2 if mode == "rw" else 1) / (seconds + time.perf_counter() - start)


def run(scratch: Path) -> None:
    header("Checkpoint of 1.9 GB", "Overspill, GB/s", "fio, GB/s", "ratio", "added resident, MB")
    place = scratch / "checkpoint"
    for placement in ("all-host", "all-nvme"):
        with paced(scratch, placement, PART, checkpoint=place) as ask:
            ask("settle")
            training = peak(ask("pid"))

            def save() -> float:
                shutil.rmtree(place, ignore_errors=True)
                os.sync()
                return ask("save")

            peers = {
                "save": lambda: synced(scratch, "write"),
                "load": lambda: fio(scratch, "read", BYTES),
            }
            if placement == "all-nvme":  # Each byte is read from the drive and written to it.
                peers = {
                    "save": lambda: synced(scratch, "rw"),
                    "load": lambda: fio(scratch, "rw", BYTES) / 2,
                }
            for name, ours in {"save": save, "load": functools.partial(ask, "load")}.items():
                rates = alternate({"ours": ours, "fio": peers[name]}, 5, warm_up=False)
                row(
                    f"{name}, state {'on the same drive' if 'nvme' in placement else 'in RAM'}",
                    *(spread(values, 1e9) for values in rates.values()),
                    ratio(rates["ours"], rates["fio"]),
                    round((peak(ask("pid")) - training) / 1e6),
                )
