"""Adam beside the memory's bandwidth, and beside DeepSpeed's and PyTorch's.

Each contender goes from a bf16 gradient to a bf16 weight, so the peers' times include two casts.
Streaming scales one array in place, for as many bytes. Adam walks five arrays, so its share of
streaming depends on the host.
"""

from __future__ import annotations

import functools
import statistics
import sys
from pathlib import Path

from harness import (
    NATIVE,
    ROOT,
    UNITS,
    alternate,
    header,
    peer_environment,
    ratio,
    row,
    served,
    spread,
)

PARAMETERS = sum(UNITS[1:9])


def run(scratch: Path) -> None:
    names = ("Overspill", "streaming limit", "DeepSpeed", "PyTorch")
    header("Adam, G parameters/s", *names, "of the limit", "of the faster peer")
    for threads in (1, 2):
        script = [sys.executable, ROOT / "bench/adam_peers.py", PARAMETERS, threads]
        with (
            served(NATIVE, "adam", PARAMETERS, "bf16", threads) as ours,
            served(*script, env=peer_environment(threads)) as theirs,
        ):
            asked = {"adam": ours, "stream": ours, "deepspeed": theirs, "pytorch": theirs}
            rates = alternate({name: functools.partial(asked[name], name) for name in asked}, 15)
        faster = max(rates["deepspeed"], rates["pytorch"], key=statistics.median)
        row(
            f"{threads} thread{'s' * (threads > 1)}",
            *(spread(values, 1e9) for values in rates.values()),
            ratio(rates["adam"], rates["stream"]),
            ratio(rates["adam"], faster),
        )
