"""The picture of a comparison."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator

from overspill._commands.planning.comparison import IN_ORDER, own_seconds

_CAUSES = {
    "compute": "#b8bec6",
    "disk": "#d55e00",
    "copies": "#0072b2",
    "update": "#009e73",
    "collectives": "#cc79a7",
    "ranks": "#e69f00",
}
_LINES = [
    ("#332288", "o"),
    ("#44aa99", "s"),
    ("#999933", "^"),
    ("#882255", "D"),
    ("#000000", "v"),
    ("#cc6677", "P"),
]


def _draw_times(axes: Axes, rows: list[dict[str, Any]]) -> None:
    shown = set()
    for place, row in enumerate(rows):
        if row["step_seconds"] is None:
            axes.text(0, place, " does not fit", va="center", style="italic")
            continue
        start = 0.0
        times = {"compute": own_seconds(row)} | row["stall_seconds"]
        for cause, colour in _CAUSES.items():
            if times[cause] < 0.005 * row["step_seconds"]:
                continue
            label = cause if cause == "compute" else f"waiting for {cause}"
            hidden = "_" * (cause in shown)
            axes.barh(place, times[cause], 0.6, start, color=colour, label=hidden + label)
            shown.add(cause)
            start += times[cause]
        note = "" if row["fits"] else " (predicted: does not fit)"
        axes.text(row["step_seconds"], place, f" {row['slowdown']:.2f}x{note}", va="center")
    simulated = all(row["simulated"] for row in rows)
    axes.set_title(f"Where a step's time goes ({'simulated' if simulated else 'measured'})")
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlim(0, 1.2 * max(row["step_seconds"] or 0 for row in rows))
    axes.set_xlabel("seconds")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False)


def _draw_slowdowns(axes: Axes, result: dict[str, Any]) -> None:
    tokens = result["curves"]["tokens"]
    rows = {row["name"]: row for row in result["rows"]}
    curves = result["curves"]["slowdown"].items()
    placements = list(dict.fromkeys(name.removesuffix(IN_ORDER) for name, _ in curves))
    for name, slowdowns in curves:
        colour, marker = _LINES[placements.index(name.removesuffix(IN_ORDER))]
        line = "--" if name.endswith(IN_ORDER) else "-"
        axes.plot(tokens, slowdowns, line, color=colour, marker=marker, markersize=4, label=name)
        if not rows[name]["simulated"]:
            axes.plot(result["tokens"], rows[name]["slowdown"], "*", color=colour, markersize=12)
    measured = "" if all(row["simulated"] for row in rows.values()) else "; stars are measured"
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.axvline(result["tokens"], color="grey", linewidth=0.8, linestyle=":")
    axes.set_xscale("log", base=2)
    axes.set_xticks(tokens, [f"{count:,.0f}" for count in tokens])
    axes.set_title(f"Slowdown against '{result['baseline']}' (simulated{measured})")
    axes.set_xlabel("tokens in a step on each rank, if their activations fitted")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:.3g}x")
    if axes.get_ylim()[1] < 4:
        axes.yaxis.set_major_locator(AutoLocator())
    if curves:
        axes.legend(frameon=False)


def draw(result: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    figure.suptitle(result["job"], parse_math=False, fontsize="medium")
    left, right = figure.subplots(1, 2)
    _draw_times(left, result["rows"])
    _draw_slowdowns(right, result)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
