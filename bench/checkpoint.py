"""Saving and loading beside fio, and the memory that they add.

Beside a save, fio's file is new and synced too. With the state on the same drive, a second fio job
moves as many bytes the other way. A load keeps 32 MiB in flight, as fio does. It also checks and
copies each block, and its time includes making its buffers. The rows time the pass that loads, and
leave out the earlier pass that checks the files.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import time
from pathlib import Path

from harness import UNITS, alternate, header, paced, ratio, row, spread
from nvme import fio

#: fio does not time the making of its buffers. With less, ours would be much of a load.
BYTES = sum(UNITS) * 12 >> 20 << 20


def peak(process: float) -> int:
    status = Path(f"/proc/{int(process)}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


def copying(scratch: Path, mode: str, other: str | None) -> float:
    """fio's rate for a checkpoint's file, while it does `other` to as many bytes of state."""
    more = ["--name=state", f"--rw={other}"] if other else []
    return fio(scratch, mode, BYTES, *more) / (2 if other else 1)


def saving(scratch: Path, other: str | None) -> float:
    """Into a new file, until it is durable. fio's own end_fsync does not wait, with direct I/O."""
    (scratch / "fio.0.0").unlink(missing_ok=True)
    os.sync()
    seconds = BYTES / copying(scratch, "write", other)
    start = time.perf_counter()
    with open(scratch / "fio.0.0") as file:
        os.fsync(file)
    return BYTES / (seconds + time.perf_counter() - start)


def run(scratch: Path) -> None:
    header("Checkpoint of 4.6 GB", "Overspill, GB/s", "fio, GB/s", "ratio", "added resident, MB")
    place = scratch / "checkpoint"
    for placement in ("all-host", "all-nvme"):
        with paced(scratch, placement, UNITS, checkpoint=place) as ask:
            ask("settle")
            training = peak(ask("pid"))

            def save() -> float:
                shutil.rmtree(place, ignore_errors=True)
                os.sync()
                return ask("save")

            on_drive = placement == "all-nvme"
            peers = {
                "save": functools.partial(saving, scratch, "read" if on_drive else None),
                "load": functools.partial(copying, scratch, "read", "write" if on_drive else None),
            }
            for name, ours in {"save": save, "load": functools.partial(ask, "load")}.items():
                rates = alternate({"ours": ours, "fio": peers[name]}, 9)
                row(
                    f"{name}, state {'on the same drive' if on_drive else 'in RAM'}",
                    *(spread(values, 1e9) for values in rates.values()),
                    ratio(rates["ours"], rates["fio"]),
                    round((peak(ask("pid")) - training) / 1e6),
                )
