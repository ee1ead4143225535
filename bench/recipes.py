"""The predictions of docs/70b.md for each size of RAM, and their chart in build/70b.png."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import json
from pathlib import Path
from typing import Any

from harness import ROOT, header, row

#: The RAM, and the flags that are added to the job.
RECIPES = [
    ("1 TiB", ""),
    ("1 TiB", "--batch-size 2"),
    ("512 GiB", ""),
    ("512 GiB", "--accumulate 8"),
    ("512 GiB", "--moments bf16"),
    ("256 GiB", ""),
    ("256 GiB", "--accumulate 16"),
    ("256 GiB", "--moments int8"),
]
TIERS = {"device": ("GPUs", "#009e73"), "host": ("RAM", "#56b4e9"), "nvme": ("NVMe", "#e69f00")}

Plan = dict[str, Any]


def plan(ram: str, flags: str, scratch: Path) -> Plan:
    from overspill._commands.cli import main

    machine = json.loads((ROOT / "machines/8xh100.json").read_text())
    (scratch / "box.json").write_text(json.dumps(machine | {"host_memory": ram.replace(" ", "")}))
    job = ["--model", ROOT / "models/llama-70b", "--machine", scratch / "box.json"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if main(["plan", *map(str, job), "--seq-len", "4096", "--json", *flags.split()]):
            raise RuntimeError(f"The job does not fit in {ram} with '{flags}'.")
    return json.loads(output.getvalue())


def slowdown(plan: Plan) -> float:
    return plan["step_seconds"] / plan["compute_seconds"]


def gigabytes(plan: Plan, tier: str) -> float:
    """Of state, on the whole machine."""
    return plan["state_bytes"][tier] * (plan["ranks"] if tier == "device" else 1) / 1e9


def draw(plans: list[Plan], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    title = "Fine-tuning all weights of Llama 70B on eight H100s: predicted, not measured"
    figure.suptitle(title, fontweight="bold")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    sizes = list(dict.fromkeys(ram for ram, _ in RECIPES))
    places = [number + 0.6 * sizes.index(ram) for number, (ram, _) in enumerate(RECIPES)]
    left.set_yticks(places, [f"{ram} of RAM  {flags}".strip() for ram, flags in RECIPES])
    left.invert_yaxis()

    speeds = [plan["tokens_per_second"] for plan in plans]
    colours = ["#0072b2" if flags else "#7d8792" for _, flags in RECIPES]
    left.barh(places, speeds, 0.75, color=colours)
    for place, speed, each in zip(places, speeds, plans, strict=True):
        inside = speed > max(speeds) / 3
        style = {"ha": "right", "color": "white"} if inside else {"ha": "left"}
        note = f"  {speed:,.0f}  ({slowdown(each):.2f}x)  "
        left.text(speed, place, note, va="center", fontweight="bold", fontsize=9, **style)
    left.axvline(speeds[0] * slowdown(plans[0]), color="black", linestyle="--", linewidth=1)
    left.set_title("Speed, with clipping; the line is compute alone", fontsize="medium")
    left.set_xlabel("tokens a second (step over compute alone)")

    starts = [0.0] * len(plans)
    for tier, (name, colour) in TIERS.items():
        widths = [gigabytes(plan, tier) for plan in plans]
        bars = right.barh(places, widths, 0.75, starts, color=colour, label=name)
        notes = [f"{width:.0f}" if width else "" for width in widths]
        right.bar_label(bars, notes, label_type="center", fontsize=9)
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    right.set_title("Where weights, gradients and optimizer state live", fontsize="medium")
    right.set_xlabel("GB")
    right.tick_params(left=False)
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def print_table(plans: list[Plan]) -> None:
    homes = "State on GPUs / in RAM / on NVMe, GB"
    header("RAM", "Add", "Tokens a second", "Over compute alone", homes, "Written a day, TB")
    for (ram, flags), each in zip(RECIPES, plans, strict=True):
        row(
            ram,
            f"`{flags}`" if flags else "nothing",
            f"{each['tokens_per_second']:,.0f}",
            f"{slowdown(each):.2f}",
            " / ".join(f"{gigabytes(each, tier):.0f}" for tier in TIERS),
            f"{each['nvme_written_bytes_per_day'] / 1e12:,.0f}",
        )


def run(scratch: Path) -> None:
    atexit.register(gc.unfreeze)  # Or Triton reports the types that `plan` froze as leaked.
    plans = [plan(ram, flags, scratch) for ram, flags in RECIPES]
    print_table(plans)
    draw(plans, ROOT / "build/70b.png")
