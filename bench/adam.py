"""Adam beside the memory's bandwidth."""

from __future__ import annotations

import functools
from pathlib import Path

from harness import NATIVE, alternate, header, ratio, row, served, spread

PARAMETERS = 1 << 27


def run(scratch: Path) -> None:
    header("Adam", "threads", "G parameters/s", "streaming limit", "ratio")
    for dtype in ("bf16", "fp32"):
        for threads in (1, 2):
            with served(NATIVE, "adam", PARAMETERS, dtype, threads) as ask:
                rates = alternate(
                    {name: functools.partial(ask, name) for name in ("adam", "stream")}, 15
                )
            row(
                dtype,
                threads,
                spread(rates["adam"], 1e9),
                spread(rates["stream"], 1e9),
                ratio(rates["adam"], rates["stream"]),
            )
