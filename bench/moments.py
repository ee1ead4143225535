"""How fast the host's Adam is with each type of moments."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from pathlib import Path

from harness import NATIVE, UNITS, alternate, header, ratio, row, served, spread

PARAMETERS = sum(UNITS[1:9])
TYPES = ("fp32", "bf16", "int8")


def run(scratch: Path) -> None:
    header("Adam, G parameters/s", *TYPES, "bf16 over fp32", "int8 over fp32")
    for threads in (1, 2):
        with ExitStack() as stack:
            loads = {
                name: stack.enter_context(served(NATIVE, "adam", PARAMETERS, "bf16", threads, name))
                for name in TYPES
            }
            rates = alternate({name: functools.partial(loads[name], "adam") for name in TYPES}, 15)
        row(
            f"{threads} thread{'s' * (threads > 1)}",
            *(spread(values, 1e9) for values in rates.values()),
            *(ratio(rates[name], rates["fp32"]) for name in TYPES[1:]),
        )
