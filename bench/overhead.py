"""The trainer's thread's time for each fetch of a resident unit, and its growth with the units.

The time is mostly Python's dispatch of each operation on a weight. PyTorch calls into Python five
times in a step for each layer, so the time grows with the layers in a unit.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import overspill
from harness import alternate, header, row, spread


def timer(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], tuple[float, float]]:
    def step() -> tuple[float, float]:
        start, thread_start = time.perf_counter(), time.thread_time()
        model(torch.ones(1, 16, requires_grad=True)).sum().backward()
        passes = time.thread_time() - thread_start
        optimizer.step()
        optimizer.zero_grad()
        return passes, time.perf_counter() - start

    return step


def layers(count: int) -> list[nn.Module]:
    """Orthogonal, so that a thousand in a row neither fade into denormals nor overflow."""
    made = [nn.Linear(16, 16, bias=False) for _ in range(count)]
    for layer in made:
        nn.init.orthogonal_(layer.weight)
    return [*made]


def run(scratch: Path) -> None:
    header("Units", "layers in each", "added to a fetch, ms", "step, ms", "for each unit, ms")
    torch.set_num_threads(1)
    for units, depth in ((10, 1), (100, 1), (1000, 1), (100, 7)):
        model = nn.Sequential(*(nn.Sequential(*layers(depth)) for _ in range(units)))
        plain = copy.deepcopy(model)
        with overspill.offload(model, list(model), device="cpu") as engine:
            trials = {
                "ours": timer(model, overspill.AdamW(model.parameters(), lr=1e-6)),
                "plain": timer(plain, torch.optim.AdamW(plain.parameters(), lr=1e-6, fused=True)),
            }
            times = alternate(trials, 15)
            torch.testing.assert_close(
                engine.full_state(model[-1][-1].weight)["weight"], plain[-1][-1].weight
            )
        # A unit is fetched in forward and in backward, which also hands over its gradient.
        added = [(a[0] - b[0]) / (2 * units) for a, b in zip(*times.values(), strict=True)]
        steps = [whole for _, whole in times["ours"]]
        row(units, depth, spread(added, 1e-3), spread(steps, 1e-3), spread(steps, 1e-3 * units))
