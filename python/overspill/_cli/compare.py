"""`overspill compare`."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import textwrap
from typing import Any

from overspill import _core
from overspill._cli.arguments import PLACEMENTS
from overspill._cli.failures import require_writable
from overspill._cli.launch import run_ranks
from overspill._cli.plan import by_tier
from overspill._cli.probe import job_and_machine
from overspill._cli.table import size, table
from overspill._cli.trial import run_trial
from overspill._cli.workload import Workload
from overspill._settings import changed

Row = dict[str, Any]

_SCALES = (0.25, 0.5, 1, 2, 4, 8)
_BOUNDLESS = 2**55


class _Comparison:
    def __init__(self, arguments: argparse.Namespace, words: list[str]) -> None:
        self.arguments, self.words = arguments, words
        self.job, self.machine = job_and_machine(arguments)
        self.workload = Workload(self.job)
        self.rows = [self._row(name) for name in PLACEMENTS]
        self.baseline = next(row for row in self.rows if row["name"] == arguments.baseline)
        if not any(row["fits"] for row in self.rows):
            raise _core.CapacityError(f"No placement fits. {self.rows[-1]['problem']}")
        self._calibrate()
        if not self.baseline["fits"]:
            self.baseline |= _predicted(self._forecast(self.baseline))
        for row in self.rows:
            if row["step_seconds"] is not None:
                row["slowdown"] = row["step_seconds"] / self.baseline["step_seconds"]

    def _row(self, name: str) -> Row:
        row: Row = {"name": name, "settings": PLACEMENTS[name], "fits": True, "slowdown": None}
        row |= {"step_seconds": None, "simulated": self.arguments.machine is not None}
        try:
            if "nvme" in name and not self.machine.nvme_capacity:
                raise _core.CapacityError("No drive is named. Give --nvme-dirs.")
            row |= _predicted(self._forecast(row)) if row["simulated"] else self._measured(row)
        except (_core.CapacityError, _core.ConfigError) as error:
            row |= {"fits": False, "problem": str(error)}
        return row

    def _measured(self, row: Row) -> Row:
        config = self.workload.with_activations(changed(self.job.config, **row["settings"]))
        _core.plan_for(self.workload.spec, config, self.machine, self.job.ranks)
        print(f"Measuring {row['name']}", file=sys.stderr, flush=True)
        with tempfile.NamedTemporaryFile("r") as file:
            trial = ["--trial", json.dumps(row["settings"]), file.name]
            status, message = run_ranks(self.job.ranks, [*self.words, *trial])
            if status == 130:
                raise KeyboardInterrupt
            if status:
                kind = _core.CapacityError if status == 2 else _core.Error
                raise kind(message or f"The trial of {row['name']} ended with status {status}.")
            result: Row = json.load(file)
        return result | {"total_bytes": by_tier(result["total_bytes"], self.job.ranks)}

    def _forecast(self, row: Row, scale: float = 1) -> _core.Forecast:
        """A row that does not fit is given all the memory that it wants."""
        config, machine = changed(self.job.config, **row["settings"]), _core.Machine(self.machine)
        if not row["fits"]:
            config = changed(config, stage=3, device_memory="auto", host_memory="auto")
            machine.device_memory = machine.host_memory = _BOUNDLESS
        clips = self.arguments.max_grad_norm > 0
        return self.workload.forecast(config, machine, clips=clips, scale=scale)

    def _calibrate(self) -> None:
        """A measured model is a better guide to its own speed than a matrix product is."""
        if measured := [row for row in self.rows if row["fits"] and not row["simulated"]]:
            best = min(measured, key=own_seconds)
            self.machine.device_tflops *= self._forecast(best).compute_seconds / own_seconds(best)

    def curves(self) -> dict[str, Any]:
        base = [self._forecast(self.baseline, scale).step_seconds for scale in _SCALES]
        tokens = self.workload.tokens * self.arguments.accumulate
        slowdowns = {
            row["name"]: [
                self._forecast(row, scale).step_seconds / seconds
                for scale, seconds in zip(_SCALES, base, strict=True)
            ]
            for row in self.rows
            if row["fits"] and row is not self.baseline
        }
        return {"simulated": True, "tokens": [tokens * s for s in _SCALES], "slowdown": slowdowns}


def _predicted(forecast: _core.Forecast) -> Row:
    return {
        "simulated": True,
        "step_seconds": forecast.step_seconds,
        "stall_seconds": forecast.stall_seconds,
        "stage": forecast.plan.stage,
        "total_bytes": by_tier(forecast.plan.total_bytes, forecast.plan.ranks),
    }


def own_seconds(row: Row) -> float:
    return float(max(1e-9, row["step_seconds"] - sum(row["stall_seconds"].values())))


def _cells(row: Row) -> list[object]:
    if row["step_seconds"] is None:
        return [row["name"], *[""] * 6, "does not fit"]
    times = {"compute": own_seconds(row)} | row["stall_seconds"]
    shares = {cause: seconds / row["step_seconds"] for cause, seconds in times.items()}
    order = sorted(shares, key=lambda cause: -shares[cause])
    went = ", ".join(f"{cause} {shares[cause]:.0%}" for cause in order if shares[cause] >= 0.01)
    return [
        row["name"],
        row["stage"],
        f"{row['step_seconds']:.3g} s",
        f"{row['slowdown']:.2f}x",
        *map(size, row["total_bytes"].values()),
        went if row["fits"] else "does not fit: predicted as if it did",
    ]


def _text(comparison: _Comparison) -> str:
    arguments = comparison.arguments
    timing = "with clipping" if arguments.max_grad_norm > 0 else "without clipping"
    how = (
        f"Simulated for {arguments.machine}, {timing}. Nothing here was measured."
        if arguments.machine
        else f"Measured here over {arguments.steps} steps {timing}, on random weights and tokens."
    )
    header = [
        "placement",
        "stage",
        "step",
        "slowdown",
        "each device",
        "host",
        "nvme",
        "time went to",
    ]
    problems = [
        textwrap.fill(f"{row['name']}: {row['problem']}", 100, subsequent_indent="  ")
        for row in comparison.rows
        if not row["fits"]
    ]
    rows = table([header, *map(_cells, comparison.rows)], words_last=True)
    return "\n".join(
        [comparison.workload.describe(), how, "", rows, *[""] * bool(problems), *problems]
    )


def run(arguments: argparse.Namespace, words: list[str]) -> int:
    if arguments.trial:
        return run_trial(arguments)
    if arguments.out:
        require_writable(arguments.out)
    comparison = _Comparison(arguments, words)
    result = {
        "job": comparison.workload.describe(),
        "tokens": comparison.workload.tokens * arguments.accumulate,
        "baseline": arguments.baseline,
        "rows": comparison.rows,
    }
    print(json.dumps(result, indent=2) if arguments.json else _text(comparison), flush=True)
    if arguments.out:
        from overspill._cli.chart import draw

        result["curves"] = comparison.curves()
        (arguments.out / "compare.json").write_text(json.dumps(result, indent=2))
        draw(result, arguments.out / "compare.png")
        print(f"Wrote compare.json and compare.png in '{arguments.out}'.", file=sys.stderr)
    return 0
