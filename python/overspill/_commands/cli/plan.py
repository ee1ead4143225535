"""`overspill plan`."""

from __future__ import annotations

import json
import textwrap
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.cli.table import size, table
from overspill._commands.jobs.job import sequence_limit
from overspill._commands.jobs.options import PlanOptions
from overspill._commands.planning.limits import limits
from overspill._commands.planning.machine import job_and_machine
from overspill._commands.planning.prediction import (
    activations_on_device,
    by_tier,
    figures,
    forecast_both,
    needs,
    resident_bytes,
    tokens_per_second,
)
from overspill._commands.planning.resident import interpreter_bytes
from overspill._commands.planning.workload import Workload
from overspill._support.terminal import printable

_TEXTBOOK = {
    "bf16": ["16P", "4P + 12P/N", "2P + 14P/N", "16P/N"],
    "fp32": ["16P", "8P + 8P/N", "4P + 12P/N", "16P/N"],
}
_KEPT_IN = {
    "device": "on each device",
    "host": "in the host's buffers",
    "nvme": "in the drives' buffers",
}


def run(options: PlanOptions) -> int:
    interpreter = interpreter_bytes()
    job, machine = job_and_machine(options)
    workload = Workload(job)
    result: dict[str, Any] = needs(workload, interpreter) | limits(workload, machine)
    parts = [_introduction(workload, machine, options.machine), *workload.note_on_slices()]
    parts.append(_stages(result, job.options.dtype))

    def show() -> None:
        text = "\n\n".join([*parts, _limits(workload, result)])
        print(json.dumps(result, indent=2) if options.json else printable(text), flush=True)

    try:
        forecasts = forecast_both(workload, machine)
    except _core.CapacityError as error:
        result["problem"] = str(error)
        show()
        raise
    result |= figures(workload, forecasts)
    plan = forecasts[workload.usage.updates_after_backward].plan
    result["pytorch_bytes"]["activations"] = activations_on_device(workload, plan)
    result["resident_bytes"] = resident_bytes(result, machine)
    parts += [_placement(plan, result), _predictions(workload, result, forecasts)]
    show()
    return 0


def _introduction(workload: Workload, machine: _core.Machine, source: Path | None) -> str:
    devices = f"{machine.gpus} x {size(machine.device_memory)} GPU" if machine.gpus else "no GPU"
    drives = (
        f"{size(machine.nvme_capacity)} on drives" if machine.nvme_capacity else "no drive named"
    )
    return (
        f"{workload.describe()}\n{source or 'This machine'}: {devices}, "
        f"{size(machine.host_memory)} of RAM, {drives}."
    )


def _stages(result: dict[str, Any], dtype: str) -> str:
    rows = [["stage", "textbook", "", "Overspill", "at any GPU count"]]
    for row, formula in zip(result["stages"], _TEXTBOOK[dtype], strict=True):
        floor = f"above {size(row['least_bytes'])}" if row["least_bytes"] else "no floor"
        rows.append([row["stage"], formula, size(row["textbook_bytes"]), size(row["bytes"]), floor])
    return f"State on each GPU, without offload:\n{table(rows, left=2)}"


def _placement(plan: _core.Plan, result: dict[str, Any]) -> str:
    buffers = {tier: plan.total_bytes[tier] - count for tier, count in plan.state_bytes.items()}
    roles = [plan.weight_bytes, plan.gradient_bytes, plan.optimizer_bytes, buffers]
    columns = [by_tier(c, plan.ranks) for c in (*roles, plan.total_bytes, plan.budget_bytes)]
    names = {"device": "each device", "host": "host", "nvme": "nvme"}
    rows = [["", "weights", "gradients", "optimizer", "buffers", "total", "budget"]]
    rows += [[name, *(size(column[tier]) for column in columns)] for tier, name in names.items()]
    own, resident = result["pytorch_bytes"], result["resident_bytes"]
    share = (
        f"PyTorch's own share on each rank, estimated: {size(own['interpreter'])} of RAM for the "
        f"interpreter, and on the device {size(own['activations'])} of activations and "
        f"{size(own['gradients_in_flight'])} of gradients in flight, for which "
        f"{size(plan.activation_bytes)} are left free. RAM in all: at most {size(resident)}."
    )
    kept = result["kept_activation_bytes"]
    homes = [f"{size(kept[tier])} {home}" for tier, home in _KEPT_IN.items() if kept[tier]]
    activations = f"Activations kept for backward: {', '.join(homes) or 'none'}."
    choice = f"Stage {plan.stage}. {plan.reason}"
    notes = (textwrap.fill(note, 100) for note in (activations, share))
    return "\n".join([textwrap.fill(choice, 100), table(rows), *notes])


def _predictions(
    workload: Workload, result: dict[str, Any], forecasts: dict[bool, _core.Forecast]
) -> str:
    columns = ["stage", "lockstep", "step", "tokens a second", "of compute alone", "bottleneck"]
    rows = [["Predicted", *columns]]
    for clips, forecast in forecasts.items():
        rows.append(
            [
                "with clipping" if clips else "without",
                str(forecast.plan.stage),
                str(forecast.plan.lockstep),
                f"{forecast.step_seconds:.3g} s",
                f"{tokens_per_second(workload, forecast):,.0f}",
                f"{forecast.step_seconds / forecast.compute_seconds:.2f}x",
                forecast.bottleneck,
            ]
        )
    other = "without" if workload.usage.updates_after_backward else "with"
    differs = str(forecasts[True].plan) != str(forecasts[False].plan)
    note = f"The step {other} clipping has a plan of its own, which is not shown.\n" * differs
    wear = result["nvme_written_bytes_per_day"]
    return (
        f"{table(rows, words_last=True)}\n{note}Written to the drives, predicted: "
        f"{size(wear) if wear else 'nothing'} a day. A checkpoint takes "
        f"{size(result['checkpoint_bytes'])}."
    )


def _limits(workload: Workload, result: dict[str, Any]) -> str:
    options = workload.job.options
    length, rows = result["longest_sequence"], result["largest_batch"]
    capped = ", the model's limit" * (length == sequence_limit(workload.job.model_config))
    longest = f"{length:,} tokens{capped}" if length else "none"
    largest = f"{rows:,}" if rows else "none"
    return (
        "With the device's memory divided automatically:\n"
        f"The longest sequence that fits, at --batch-size {options.batch_size}: {longest}.\n"
        f"The largest batch that fits, at --seq-len {options.seq_len}: {largest}."
    )
