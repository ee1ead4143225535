"""The engine's disk I/O beside fio's, with the same block size, depth and kind of buffers."""

from __future__ import annotations

import functools
import json
import os
import subprocess
from pathlib import Path

from harness import NATIVE, alternate, header, ratio, row, served, spread

BYTES = 2 << 30


def fio(directory: Path, mode: str, size: int = BYTES, *more: str) -> float:
    settings = ["--ioengine=io_uring", "--direct=1", "--bs=1M", "--iodepth=32", f"--size={size}"]
    command = ["fio", "--name=fio", f"--rw={mode}", "--output-format=json", *settings, *more]
    # The engine's buffers are in huge pages, and a virtual drive can be five times slower without.
    command += ["--iomem_align=2m", *["--fixedbufs"] * (os.geteuid() == 0)]
    huge_pages = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    output = subprocess.check_output(command, cwd=directory, env=huge_pages)
    job = json.loads(output)["jobs"][0]
    return float(job["read"]["bw_bytes"] + job["write"]["bw_bytes"])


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
