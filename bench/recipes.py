"""The predictions of docs/70b.md and docs/recipes.md, and the former's chart in build/70b.png."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from harness import ROOT, header, plan, row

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
TWO_DRIVES = {"nvme_capacity": "8TB", "nvme_read": "13GB/s", "nvme_write": "8GB/s"}
#: The model, the machine, its RAM, the flags, and other changes to the machine.
IN_LOCKSTEP: list[tuple[str, str, str, str, dict[str, str]]] = [
    ("llama-70b", "8xh100", "1 TiB", "--accumulate 16 --weights nvme", {}),
    ("llama-70b", "8xh100", "1 TiB", "--accumulate 4 --weights nvme", {}),
    ("llama-70b", "1x4090", "128 GiB", "--accumulate 16", {}),
    ("llama-70b", "1x4090", "256 GiB", "--accumulate 16", TWO_DRIVES),
    ("llama-70b", "4x4090", "256 GB", "--accumulate 16", {}),
    ("qwen3-235b-a22b", "1x4090", "256 GiB", "--accumulate 16 --lora-rank 16", {}),
    ("qwen3-235b-a22b", "8xh100", "2 TiB", "--accumulate 16 --moments int8", {}),
    ("deepseek-v3", "8xh100", "2 TiB", "--accumulate 128", {}),
]
TIERS = {"device": ("GPUs", "#009e73"), "host": ("RAM", "#56b4e9"), "nvme": ("NVMe", "#e69f00")}

Plan = dict[str, Any]


def slowdown(each: Plan) -> float:
    return each["step_seconds"] / each["compute_seconds"]


def gigabytes(each: Plan, tier: str) -> float:
    """Of state, on the whole machine."""
    return each["state_bytes"][tier] * (each["ranks"] if tier == "device" else 1) / 1e9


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

    speeds = [each["tokens_per_second"] for each in plans]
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
        widths = [gigabytes(each, tier) for each in plans]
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


def plans_by_ram(scratch: Path) -> list[Plan]:
    return [
        plan("llama-70b", "8xh100", f"--seq-len 4096 {flags}", scratch, host_memory=ram)
        for ram, flags in RECIPES
    ]


def print_lockstep(scratch: Path) -> None:
    figures = "Lockstep", "Tokens a second", "Over compute alone", "With `--lockstep 1`"
    header("Model", "Machine", "Flags", *figures, "Written a day, TB")
    for model, machine, ram, flags, changes in IN_LOCKSTEP:
        job = partial(plan, model, machine, scratch=scratch, host_memory=ram, **changes)
        each, in_order = (job(f"--seq-len 4096 {flags} --lockstep {n}") for n in ("auto", 1))
        row(
            f"`{model}`",
            f"`{machine}`, {ram}" + ", two drives" * bool(changes),
            f"`{flags}`",
            each["lockstep"],
            f"{each['tokens_per_second']:,.0f}",
            f"{slowdown(each):.2f}",
            f"{slowdown(in_order):.2f}",
            f"{each['nvme_written_bytes_per_day'] / 1e12:,.0f}",
        )


def run(scratch: Path) -> None:
    plans = plans_by_ram(scratch)
    print_table(plans)
    draw(plans, ROOT / "build/70b.png")
    print_lockstep(scratch)
