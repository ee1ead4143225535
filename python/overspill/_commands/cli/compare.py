"""`overspill compare`."""

from __future__ import annotations

import functools
import json
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from typing import Any

from overspill import _core
from overspill._commands.cli.failures import require_writable
from overspill._commands.cli.launch import run_ranks
from overspill._commands.cli.table import size, table
from overspill._commands.jobs.extras import import_extra
from overspill._commands.jobs.options import CompareOptions
from overspill._commands.planning.comparison import Comparison, Row, own_seconds
from overspill._commands.planning.trial import run_trial
from overspill._support.terminal import printable


def _run_trial(words: Sequence[str], ranks: int, row: Row) -> Row:
    """Starts this command again on each rank, to time one placement."""
    print(f"Measuring {row['name']}", file=sys.stderr, flush=True)
    with tempfile.NamedTemporaryFile("r") as file:
        trial = ["--trial", json.dumps(row["settings"]), file.name]
        status, message = run_ranks(ranks, [*words, *trial])
        if status == 130:
            raise KeyboardInterrupt
        if status:
            kind = _core.CapacityError if status == 2 else _core.Error
            raise kind(message or f"The trial of {row['name']} ended with status {status}.")
        result: Row = json.load(file)
    return result


def _cells(row: Row) -> list[object]:
    if row["step_seconds"] is None:
        return [row["name"], *[""] * 7, "does not fit"]
    times = {"compute": own_seconds(row)} | row["stall_seconds"]
    shares = {cause: seconds / row["step_seconds"] for cause, seconds in times.items()}
    order = sorted(shares, key=lambda cause: -shares[cause])
    went = ", ".join(f"{cause} {shares[cause]:.0%}" for cause in order if shares[cause] >= 0.01)
    return [
        row["name"],
        row["stage"],
        row["lockstep"],
        f"{row['step_seconds']:.3g} s",
        f"{row['slowdown']:.2f}x",
        *map(size, row["total_bytes"].values()),
        went if row["fits"] else "does not fit: predicted as if it did",
    ]


def _text(comparison: Comparison) -> str:
    options = comparison.job.options
    timing = "with clipping" if options.max_grad_norm > 0 else "without clipping"
    how = (
        f"Simulated for {options.machine}, {timing}. Nothing here was measured."
        if options.machine
        else f"Measured here over {options.steps} steps {timing}, on random weights and tokens."
    )
    header = [
        "placement",
        "stage",
        "lockstep",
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


def run(options: CompareOptions) -> int:
    if options.trial:
        return run_trial(options)
    if options.out:
        import_extra("matplotlib", extra="chart", needed_by="The chart of --out")
        require_writable(options.out)
    comparison = Comparison(options, functools.partial(_run_trial, options.words))
    result: dict[str, Any] = {
        "job": comparison.workload.describe(),
        "tokens": comparison.tokens,
        "baseline": options.baseline,
        "rows": comparison.rows,
    }
    text = json.dumps(result, indent=2) if options.json else printable(_text(comparison))
    print(text, flush=True)
    if options.out:
        from overspill._commands.cli.chart import draw

        result["curves"] = comparison.curves()
        (options.out / "compare.json").write_text(json.dumps(result, indent=2))
        draw(result, options.out / "compare.png")
        print(f"Wrote compare.json and compare.png in '{options.out}'.", file=sys.stderr)
    return 0
