"""Runs that others have measured on GPUs, each beside what `overspill plan` predicts for it.

The resident runs use NVIDIA's fused kernels, so stock transformers with recomputation should not be
predicted to beat them. The offloaded runs use other engines, so they bound a prediction less
tightly. LoHan's times are converted from its TFLOPS. prime-rl spreads its experts over the GPUs.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from harness import header, plan, row

#: The least and the most that a prediction may be, over the published time.
RESIDENT, OFFLOADED = (0.95, 1.5), (0.8, 1.6)

NVIDIA = "NVIDIA-NeMo/Automodel"  # docs/performance-summary.mdx at 024f2eff
LOHAN = "RC4ML/LoHan"  # evaluation_data.md
PRIME = "prime-rl"  # handover.md at f928aa612
LLMQ = "IST-DASLab/llmq"  # benchmarks/

ONE_H100 = {"gpus": 1, "host_memory": "1.9TB"}


@dataclass(frozen=True)
class Run:
    source: str
    model: str
    machine: str
    flags: str
    seconds: float
    #: How the machine differs from its file, in words and by key.
    variant: str = ""
    changes: dict[str, object] = field(default_factory=dict)

    @property
    def bounds(self) -> tuple[float, float]:
        return RESIDENT if self.source == NVIDIA else OFFLOADED

    def predicted(self, scratch: Path) -> float:
        return plan(self.model, self.machine, self.flags, scratch, **self.changes)["step_seconds"]


def _lohan(drives: int, seconds: float) -> Run:
    flags = "--seq-len 1024 --batch-size 32 --max-grad-norm 0 --weights nvme --optimizer nvme"
    one = {"nvme_capacity": 3.84e12, "nvme_read": 6.5e9, "nvme_write": 3.4e9}
    rates: dict[str, object] = {key: int(value * drives) for key, value in one.items()}
    variant = f"{drives} drives" if drives > 1 else ""
    return Run(LOHAN, "gpt-13b", "lohan-1-drive", flags, seconds, variant, rates)


def _prime(length: int, seconds: float) -> Run:
    flags = "--max-grad-norm 0 --stage 3 --weights device --optimizer host --update host"
    return Run(PRIME, "qwen3-30b-a3b", "8xh200", f"--seq-len {length} {flags}", seconds)


def _on_one_h100(source: str, model: str, flags: str, seconds: float) -> Run:
    return Run(source, model, "8xh100", flags, seconds, "one GPU", ONE_H100)


RUNS = [
    _on_one_h100(
        NVIDIA, "llama-8b", "--seq-len 4096 --batch-size 2 --accumulate 16 --lora-rank 8", 10.51
    ),
    Run(NVIDIA, "llama-70b", "8xh100", "--seq-len 4096 --accumulate 4 --lora-rank 8", 15.00),
    # It ran on 64 GPUs, with as many tokens for each.
    Run(NVIDIA, "llama-70b", "8xh100", "--seq-len 8192 --accumulate 2", 18.90),
    Run(NVIDIA, "qwen3-30b-a3b", "8xh100", "--seq-len 4096 --batch-size 4 --accumulate 16", 21.77),
    _lohan(1, 91),
    _lohan(3, 42),
    _lohan(12, 24),
    _prime(8192, 3.96),
    _prime(16384, 5.73),
    _on_one_h100(
        LLMQ,
        "qwen25-14b",
        "--seq-len 1024 --batch-size 8 --accumulate 64 --moments bf16 --optimizer host "
        "--activations host",
        83.0,
    ),
]


def run(scratch: Path) -> None:
    header("Source", "Model", "Machine", "Flags", "Published, s", "Predicted, s", "Ratio")
    outside = 0
    for each in RUNS:
        predicted = each.predicted(scratch)
        ratio = predicted / each.seconds
        machine = ", ".join(filter(None, [f"`{each.machine}`", each.variant]))
        times = f"{each.seconds:g}", f"{predicted:.3g}", f"{ratio:.2f}"
        row(each.source, f"`{each.model}`", machine, f"`{each.flags}`", *times)
        outside += not each.bounds[0] <= ratio <= each.bounds[1]
    if outside:
        raise RuntimeError(f"{outside} predictions are outside {RESIDENT} or {OFFLOADED}.")
