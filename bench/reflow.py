"""A bf16 step that is mostly its update, beside DeepSpeed's Reflow, with the optimizer in RAM.

Reflow updates during backward, on the guess that the step will not clip, and starts again if it
does. So each run has steps that clip, and then steps whose loss is scaled down so that they do not.

Losses and gradient norms must agree within 2%. Reflow runs at stage 3 with optimizer offload and
`"reflow": {"pin_main_thread": false, "main_thread_cores": 1}`. DeepSpeed's CPU accelerator has no
Event and no stream, so the benchmark gives it an empty Event and turns off the throughput timer.
The fastest Reflow has one gradient bucket, keeps its weights gathered, and is patched to update on
both cores. The leanest has no bucket, offloads its weights, and sets REFLOW_SINGLE_GRAD_BUFFER=1.
"""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

from harness import ROOT, contend, header, in_turns, ratio, row, save_weights, spread

MODEL = ROOT / "models/llama-382m"
#: At a higher rate the tokens are learned by heart, and the loss is then mostly rounding.
JOB = {"dtype": "bfloat16", "tokens": 8, "lr": 2e-5, "clip": 1.0, "steps": 2, "then_divide": 10_000}
KINDS = ("clips", "does not clip")

#: The two round a weight to bf16 differently now and then.
TOLERANCE = 0.02

Result = dict[str, Any]


def reflow_job(**zero: object) -> dict[str, Any]:
    zero |= {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    zero["reflow"] = {"pin_main_thread": False, "main_thread_cores": 1}
    # For Reflow, the timer waits for a stream, and the CPU accelerator has none.
    settings = {"bf16": {"enabled": True}, "timers": {"throughput": {"enabled": False}}}
    return {"trainer": "deepspeed", "settings": settings | {"zero_optimization": zero}}


OVERSPILL = {"trainer": "overspill", "settings": {"optimizer": "host", "tokens": JOB["tokens"]}}

_NO_BUCKETS = {
    "sub_group_size": 5e6,
    "reduce_bucket_size": 1e6,
    "contiguous_gradients": False,
    "overlap_comm": False,
    "stage3_prefetch_bucket_size": 0,
}

#: On a CPU, Reflow is fastest with one bucket for all gradients, whose spare room serves the
#: norms, and with weights that stay gathered. It is leanest with no bucket and one gradient buffer.
PEERS = {
    "Reflow, fastest": reflow_job(stage3_param_persistence_threshold=1e9) | {"share_cores": True},
    "Reflow, leanest": reflow_job(**_NO_BUCKETS, offload_param={"device": "cpu"})
    | {"variables": {"REFLOW_SINGLE_GRAD_BUFFER": "1"}},
}


def by_kind(result: Result) -> dict[str, Result]:
    return dict(zip(KINDS, (result, result["then"]), strict=True))


def require_agreement(ours: Result, theirs: Result) -> None:
    """Adam hardly feels a gradient's scale, so only the norms show which steps clipped."""
    for kind, steps in by_kind(ours).items():
        others = by_kind(theirs)[kind]
        norms = steps["norms"] + others["norms"]
        if {norm > JOB["clip"] for norm in norms} != {kind == "clips"}:
            raise RuntimeError(f"Not every step {kind}: the norms are {norms}.")
        for key in ("losses", "norms"):
            pairs = zip(steps[key], others[key], strict=True)
            if not all(math.isclose(a, b, rel_tol=TOLERANCE) for a, b in pairs):
                raise RuntimeError(f"Reflow's {key} are {others[key]}, and ours {steps[key]}.")


def run(scratch: Path) -> None:
    save_weights(MODEL, "bfloat16", scratch / "model")
    jobs = {"Forward and backward alone": {"trainer": "passes"}, "Overspill": OVERSPILL, **PEERS}
    shared = JOB | {"model": str(scratch / "model")}
    results = in_turns(
        {name: functools.partial(contend, **shared, **job) for name, job in jobs.items()}
    )

    def seconds(name: str, kind: str) -> list[float]:
        return [by_kind(result)[kind]["seconds"] for result in results[name]]

    def resident(name: str) -> list[float]:
        return [result["resident"] for result in results[name]]

    header("Step", *(f"that {kind}, s" for kind in KINDS), "resident, GB", "last loss")
    for name, (first, *_) in results.items():
        times = (spread(seconds(name, kind)) for kind in KINDS)
        loss = first["then"]["losses"][-1] * JOB["then_divide"] / (JOB["tokens"] - 1)
        row(name, *times, spread(resident(name), 1e9), f"{loss:.3f}")
    header(
        "Overspill against", *(f"times as fast, {kind}" for kind in KINDS), "share of its memory"
    )
    for name in PEERS:
        for ours, theirs in zip(results["Overspill"], results[name], strict=True):
            require_agreement(ours, theirs)
        speeds = (ratio(seconds(name, kind), seconds("Overspill", kind)) for kind in KINDS)
        row(name, *speeds, ratio(resident("Overspill"), resident(name)))
