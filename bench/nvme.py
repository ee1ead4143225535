"""The engine's disk I/O beside fio's, with the same block size, depth and kind of buffers.

Both use io_uring, direct I/O, 1 MiB blocks, a depth of 32, and registered buffers in huge pages.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
from pathlib import Path

from harness import NATIVE, alternate, header, ratio, row, served, spread

BYTES = 2 << 30


def fio(directory: Path, mode: str, size: int = BYTES, *more: str) -> float:
    """Bytes per second, of all jobs together if `more` adds some."""
    settings = ["--ioengine=io_uring", "--direct=1", "--bs=1M", "--iodepth=32", f"--size={size}"]
    # The engine's buffers are in huge pages, and a virtual drive can be five times slower without.
    settings += ["--iomem_align=2m", *["--fixedbufs"] * (os.geteuid() == 0), "--group_reporting"]
    command = ["fio", "--output-format=json", *settings, "--name=fio", f"--rw={mode}", *more]
    huge_pages = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    output = subprocess.check_output(command, cwd=directory, env=huge_pages)
    job = json.loads(output)["jobs"][0]
    sides = job["read"], job["write"]
    return float(1000 * sum(s["io_bytes"] for s in sides) / max(s["runtime"] for s in sides))


def run(scratch: Path) -> None:
    header("NVMe", "Overspill, GB/s", "fio, GB/s", "ratio")
    fio(scratch, "write")
    with served(NATIVE, "nvme", BYTES, scratch) as ask:
        for name, mode in {"read": "read", "write": "write", "mixed": "rw"}.items():
            rates = alternate(
                {
                    "ours": functools.partial(ask, name),
                    "fio": functools.partial(fio, scratch, mode),
                },
                15,
            )
            row(
                name,
                spread(rates["ours"], 1e9),
                spread(rates["fio"], 1e9),
                ratio(rates["ours"], rates["fio"]),
            )
