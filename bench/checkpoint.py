"""Saving and loading beside fio, and the memory that they add."""

from __future__ import annotations

import functools
import re
import shutil
from pathlib import Path

from harness import UNITS, alternate, header, paced, ratio, row, spread
from nvme import fio

BYTES = sum(UNITS) * 12 >> 20 << 20


def peak(process: float) -> int:
    status = Path(f"/proc/{int(process)}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


def fio_new_file(scratch: Path) -> float:
    """A save writes a new file and syncs it, and so does this."""
    (scratch / "fio.0.0").unlink(missing_ok=True)
    return fio(scratch, "write", BYTES, "--end_fsync=1")


def run(scratch: Path) -> None:
    header("Checkpoint of 4.6 GB", "Overspill, GB/s", "fio, GB/s", "ratio", "added resident, MB")
    place = scratch / "checkpoint"
    for placement in ("all-host", "all-nvme"):
        with paced(scratch, placement, checkpoint=place) as ask:
            ask("settle")
            training = peak(ask("pid"))

            def save() -> float:
                shutil.rmtree(place, ignore_errors=True)
                return ask("save")

            peers = {
                "save": functools.partial(fio_new_file, scratch),
                "load": functools.partial(fio, scratch, "read", BYTES),
            }
            for name, ours in {"save": save, "load": functools.partial(ask, "load")}.items():
                peer = peers[name]
                if placement == "all-nvme":  # Each byte is read from the drive and written to it.
                    peer = lambda: fio(scratch, "rw", BYTES) / 2  # noqa: E731
                rates = alternate({"ours": ours, "fio": peer}, 5, warm_up=False)
                row(
                    f"{name}, state {'on the same drive' if 'nvme' in placement else 'in RAM'}",
                    *(spread(values, 1e9) for values in rates.values()),
                    ratio(rates["ours"], rates["fio"]),
                    round((peak(ask("pid")) - training) / 1e6),
                )
