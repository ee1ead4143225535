"""What slices and attention by rows save, in one forward and backward of `overspill train`.

Memory is the peak of PyTorch's allocator, from the profiler. The models are Llamas of two blocks
with a small vocabulary, in fp32 on one core. The last table is predicted, for real models.
"""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers

from harness import ROOT, ROUNDS, alternate, header, plan, ratio, row, spread
from overspill._commands.cli.arguments import parse
from overspill._commands.data.sequences import Batch, batch_of
from overspill._commands.jobs.building import random_model
from overspill._commands.jobs.job import read_job
from overspill._commands.planning.workload import Workload
from overspill._commands.steps.loop import prepare
from overspill._commands.steps.loss import summed_loss
from overspill._integrations.models.row_attention import attend_by_rows
from overspill._integrations.offload import offload_with

sys.path.append(str(ROOT / "tests/python"))
from peaks import peak_bytes

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 64}
TOKENS, SLICE, WIDE = 8192, 512, 1024
#: They fill 16,384 tokens.
ROWS = [*range(256, 768, 16)[:-1], 1008]
#: The model, the machine, its RAM, the length, and other flags.
RECIPES = [
    ("llama-70b", "8xh100", "1 TiB", 131072, ""),
    ("llama-70b", "1x4090", "256 GiB", 32768, "--lora-rank 16"),
    ("gpt-oss-120b", "8xh100", "2 TiB", 32768, ""),
]


@contextmanager
def passes(
    scratch: Path, batch: Batch, width: int, *flags: object, by_rows: bool = False
) -> Iterator[tuple[Callable[[], float], int]]:
    """Gives a function that runs both passes and returns the loss, and the planner's peak."""
    rows, length = batch.inputs.shape
    config = transformers.LlamaConfig(
        intermediate_size=width, max_position_embeddings=1 << 14, **SIZES
    )
    config.save_pretrained(scratch)
    words = ["plan", "--model", scratch, "--seq-len", length, "--batch-size", rows, *flags]
    job = read_job(parse([*map(str, words), "--device", "cpu"]), 1)
    prepare(model := random_model(job))
    workload = Workload(job, model)
    with offload_with(model, None, job.config, workload.usage) as engine:
        if by_rows:
            attend_by_rows(model)

        def work() -> float:
            loss = summed_loss(engine, model, **vars(batch)) / batch.learned
            loss.backward()
            return loss.item()

        yield work, workload.activation_bytes + workload.gradient_bytes


def compare(title: str, contenders: dict[str, tuple[Callable[[], float], int]]) -> None:
    """The first contender is the base of the ratios."""
    losses = [work() for work, _ in contenders.values()]
    if not np.allclose(losses, losses[0], rtol=1e-5):
        raise RuntimeError(f"The losses differ: {losses}")

    def timed(work: Callable[[], float]) -> Callable[[], float]:
        def seconds() -> float:
            start = time.perf_counter()
            work()
            return time.perf_counter() - start

        return seconds

    runs = {name: timed(work) for name, (work, _) in contenders.items()}
    times = alternate(runs, ROUNDS, warm_up=False)
    peaks = {name: peak_bytes(work) for name, (work, _) in contenders.items()}
    first = next(iter(contenders))
    header(title, "Peak, MB", "Ratio", "Planned over measured", "Time, s", "Ratio")
    for name, (_, planned) in contenders.items():
        memory = f"{peaks[name] / 1e6:.1f}", f"{peaks[name] / peaks[first]:.2f}"
        estimate = f"{planned / peaks[name]:.2f}"
        row(name, *memory, estimate, spread(times[name]), ratio(times[name], times[first]))


def print_recipes(scratch: Path) -> None:
    header("Model", "Machine", "RAM", "Flags", "Slices", "Over compute alone", "Longest sequence")
    for model, machine, ram, length, more in RECIPES:
        flags = f"--seq-len {length} {more}".strip()
        result = plan(model, machine, flags, scratch, host_memory=ram)
        size = f"{result['slice_tokens']:,}" if result["slice_tokens"] else "none"
        slowdown = f"{result['step_seconds'] / result['compute_seconds']:.2f}"
        row(model, machine, ram, f"`{flags}`", size, slowdown, f"{result['longest_sequence']:,}")


def run(scratch: Path) -> None:
    torch.set_num_threads(1)
    tokens = np.random.default_rng(0).integers(64, size=sum(ROWS), dtype=np.uint32)
    with ExitStack() as stack:

        def opened(batch: Batch, *more: object, **options: bool) -> tuple[Callable[[], float], int]:
            return stack.enter_context(passes(scratch, batch, *more, **options))

        one = batch_of([[tokens[:TOKENS]]])
        sliced = opened(one, WIDE, "--slice-tokens", SLICE)
        compare("8,192 tokens", {"whole": opened(one, WIDE), "slices of 512": sliced})
        rows = np.split(tokens, list(itertools.accumulate(ROWS[:-1])))
        contenders = {
            "a padded batch": opened(batch_of([[each] for each in rows]), 172),
            "packed": opened(batch_of([rows]), 172, "--packing", "whole", by_rows=True),
        }
        compare("32 rows, 16,384 tokens", contenders)
    print_recipes(scratch)
