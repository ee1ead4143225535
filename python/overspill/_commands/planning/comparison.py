"""Measures or predicts a step at each placement."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from overspill import _core
from overspill._commands.jobs.options import CompareOptions
from overspill._commands.jobs.settings import PLACEMENTS
from overspill._commands.planning.machine import job_and_machine
from overspill._commands.planning.prediction import by_tier
from overspill._commands.planning.workload import Workload
from overspill._library.api.settings import changed

Row = dict[str, Any]

#: It ends the name of a placement's row without lockstep.
IN_ORDER = "-in-order"

_SCALES = (0.25, 0.5, 1, 2, 4, 8)
_UNLIMITED = 2**55


class Comparison:
    """`run_trial(ranks, row)` times a row. A simulated machine does not use it."""

    def __init__(self, options: CompareOptions, run_trial: Callable[[int, Row], Row]) -> None:
        self._run_trial = run_trial
        self.job, self.machine = job_and_machine(options)
        self.workload = Workload(self.job)
        if options.machine:
            with _threads() as pool:
                found = list(pool.map(self._rows, PLACEMENTS))
        else:
            found = [self._rows(name) for name in PLACEMENTS]
        self.rows = [row for rows in found for row in rows]
        self.baseline = next(row for row in self.rows if row["name"] == options.baseline)
        if not any(row["fits"] for row in self.rows):
            raise _core.CapacityError(f"No placement fits. {self.rows[-1]['problem']}")
        self._calibrate()
        if not self.baseline["fits"]:
            self.baseline |= _predicted(self._forecast(self.baseline))
        for row in self.rows:
            if row["step_seconds"] is not None:
                row["slowdown"] = row["step_seconds"] / self.baseline["step_seconds"]

    @property
    def tokens(self) -> int:
        """Each rank's tokens in the step that the rows time."""
        if self.job.options.machine:
            return self.workload.planned_tokens
        return int(self.workload.tokens * self.job.options.accumulate)

    def _rows(self, name: str) -> list[Row]:
        """A placement, and if it runs in lockstep then also without."""
        row = self._row(name, PLACEMENTS[name])
        if (row["lockstep"] or 1) == 1:
            return [row]
        return [row, self._row(f"{name}{IN_ORDER}", PLACEMENTS[name] | {"lockstep": "1"})]

    def _row(self, name: str, settings: dict[str, str]) -> Row:
        row: Row = {"name": name, "settings": settings, "fits": True}
        row |= dict.fromkeys(["slowdown", "step_seconds", "lockstep"])
        row["simulated"] = self.job.options.machine is not None
        try:
            if "nvme" in name and not self.machine.nvme_capacity:
                raise _core.CapacityError("No drive is named. Give --nvme-dirs.")
            row |= _predicted(self._forecast(row)) if row["simulated"] else self._measured(row)
        except (_core.CapacityError, _core.ConfigError) as error:
            row |= {"fits": False, "problem": str(error)}
        return row

    def _measured(self, row: Row) -> Row:
        config = self.workload.given_to(changed(self.job.config, **row["settings"]))
        _core.plan_for(self.workload.spec, config, self.machine, self.job.ranks)
        result = self._run_trial(self.job.ranks, row)
        return result | {"total_bytes": by_tier(result["total_bytes"], self.job.ranks)}

    def _forecast(self, row: Row, scale: float = 1) -> _core.Forecast:
        """A row that does not fit is given all the memory that it wants."""
        config, machine = changed(self.job.config, **row["settings"]), _core.Machine(self.machine)
        if not row["fits"]:
            config = changed(config, stage=3, device_memory="auto", host_memory="auto")
            machine.device_memory = machine.host_memory = _UNLIMITED
        clips = self.job.options.max_grad_norm > 0
        return self.workload.forecast(config, machine, clips=clips, scale=scale)

    def _calibrate(self) -> None:
        """Sets the device's speed from the measured steps, a better guide than a matrix product."""
        if measured := [row for row in self.rows if row["fits"] and not row["simulated"]]:
            best = min(measured, key=own_seconds)
            predicted = self._forecast(best).compute_seconds / self.workload.planned_tokens
            faster = predicted * self.tokens / own_seconds(best)
            self.machine.device_tflops *= faster
            self.machine.device_bandwidth *= faster

    def curves(self) -> dict[str, Any]:
        def seconds(row: Row, scale: float) -> float:
            known = scale == 1 and row["simulated"]
            return float(row["step_seconds"] if known else self._forecast(row, scale).step_seconds)

        rows = [row for row in self.rows if row["fits"] or row is self.baseline]
        with _threads() as pool:
            started = {row["name"]: [pool.submit(seconds, row, s) for s in _SCALES] for row in rows}
        base = started.pop(self.baseline["name"])
        slowdowns = {
            name: [own.result() / other.result() for own, other in zip(curve, base, strict=True)]
            for name, curve in started.items()
        }
        tokens = [self.workload.planned_tokens * scale for scale in _SCALES]
        return {"simulated": True, "tokens": tokens, "slowdown": slowdowns}


def _threads() -> ThreadPoolExecutor:
    """Forecasts release the GIL."""
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))


def _predicted(forecast: _core.Forecast) -> Row:
    return {
        "simulated": True,
        "step_seconds": forecast.step_seconds,
        "stall_seconds": forecast.stall_seconds,
        "stage": forecast.plan.stage,
        "lockstep": forecast.plan.lockstep,
        "total_bytes": by_tier(forecast.plan.total_bytes, forecast.plan.ranks),
    }


def own_seconds(row: Row) -> float:
    """The part of a step that is not a stall."""
    return float(max(1e-9, row["step_seconds"] - sum(row["stall_seconds"].values())))
