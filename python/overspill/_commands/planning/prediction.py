"""The figures of `overspill plan`, under the keys of its JSON."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from overspill import _core
from overspill._commands.planning.workload import Workload

_SECONDS_A_DAY = 86400


def needs(workload: Workload, interpreter: int) -> dict[str, Any]:
    """The figures that hold whether or not the job fits."""
    job = workload.job
    return {
        "parameters": workload.parameters,
        "ranks": job.ranks,
        "fits": False,
        **dict.fromkeys(["stage", "lockstep", "step_seconds", "tokens_per_second"]),
        **dict.fromkeys(["state_bytes", "total_bytes", "kept_activation_bytes"]),
        "slice_tokens": workload.usage.slice_tokens or None,
        "stages": _core.bytes_by_stage(workload.spec, job.config, job.ranks),
        "pytorch_bytes": {
            "interpreter": interpreter,
            "activations": workload.activation_bytes,
            "gradients_in_flight": workload.gradient_bytes,
        },
    }


def forecast_both(workload: Workload, machine: _core.Machine) -> dict[bool, _core.Forecast]:
    """Forecasts with and without clipping, each under its own plan."""
    with ThreadPoolExecutor() as pool:
        started = {
            clips: pool.submit(workload.forecast, workload.job.config, machine, clips=clips)
            for clips in (True, False)
        }
    return {clips: future.result() for clips, future in started.items()}


def by_tier(each: dict[str, int], ranks: int) -> dict[str, int]:
    """Scales one rank's host and NVMe bytes to the whole machine. Device bytes stay per GPU."""
    return {tier: count * (1 if tier == "device" else ranks) for tier, count in each.items()}


def tokens_per_second(workload: Workload, forecast: _core.Forecast) -> float:
    """The sum over all ranks."""
    return workload.planned_tokens * forecast.plan.ranks / forecast.step_seconds


def figures(workload: Workload, forecasts: dict[bool, _core.Forecast]) -> dict[str, Any]:
    chosen = forecasts[workload.usage.updates_after_backward]
    plan = chosen.plan
    return {
        "fits": True,
        "stage": plan.stage,
        "lockstep": plan.lockstep,
        "reason": plan.reason,
        "state_bytes": by_tier(plan.state_bytes, plan.ranks),
        "total_bytes": by_tier(plan.total_bytes, plan.ranks),
        "kept_activation_bytes": by_tier(plan.kept_activation_bytes, plan.ranks),
        "device_updated_bytes": plan.device_updated_bytes * plan.ranks,
        "late_moment_bytes": plan.late_moment_bytes * plan.ranks,
        "predicted": True,
        "step_seconds": chosen.step_seconds,
        "step_seconds_with_clipping": forecasts[True].step_seconds,
        "step_seconds_without_clipping": forecasts[False].step_seconds,
        "tokens_per_second": tokens_per_second(workload, chosen),
        "compute_seconds": chosen.compute_seconds,
        "bottleneck": chosen.bottleneck,
        "nvme_written_bytes_per_day": round(
            chosen.nvme_written_bytes * _SECONDS_A_DAY / chosen.step_seconds
        ),
        "checkpoint_bytes": chosen.checkpoint_bytes,
    }


def activations_on_device(workload: Workload, plan: _core.Plan) -> int:
    waiting = (plan.lockstep - 1) * workload.arithmetic.turns(workload.tokens)[0]
    working = workload.activation_bytes - workload.kept_bytes
    return working + waiting + plan.kept_activation_bytes["device"]


def resident_bytes(result: dict[str, Any], machine: _core.Machine) -> int:
    """The RAM of all ranks. Without a GPU, the device's memory is RAM too."""
    own, totals = result["pytorch_bytes"], result["total_bytes"]
    each = own["interpreter"] if machine.gpus else sum(own.values()) + totals["device"]
    return int(totals["host"] + result["ranks"] * each)
