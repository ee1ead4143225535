"""A compiled step with resident weights, beside compiled plain PyTorch. Inductor, on the CPU."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import overspill
from harness import alternate, header, ratio, row, spread

ROUNDS = 15
ROWS, LENGTH = 4, 256
CONFIG = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


def timer(
    model: Any, optimizer: torch.optim.Optimizer, finish: Callable[[], None] = lambda: None
) -> Callable[[], tuple[float, float]]:
    """`finish` waits for an update that would otherwise run in the next contender's time."""
    batches = torch.Generator().manual_seed(0)

    def step() -> tuple[float, float]:
        ids = torch.randint(CONFIG["vocab_size"], (ROWS, LENGTH), generator=batches)
        start = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        finish()
        return time.perf_counter() - start, loss.item()

    return step


def plain_timer(model: Any) -> Callable[[], tuple[float, float]]:
    return timer(model, torch.optim.AdamW(model.parameters(), fused=True))


def run(scratch: Path) -> None:
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model("llama", **CONFIG)
    )
    eager, by_blocks, whole = (copy.deepcopy(model) for _ in range(3))
    for block in by_blocks.model.layers:
        block.compile()
    with overspill.offload(model, device="cpu") as engine:
        optimizer = overspill.AdamW(model.parameters())
        trials = {
            "Overspill, compiled": timer(torch.compile(model), optimizer, engine.synchronize),
            "PyTorch, blocks compiled": plain_timer(by_blocks),
            "PyTorch, compiled whole": plain_timer(torch.compile(whole)),
            "PyTorch, not compiled": plain_timer(eager),
        }
        results = alternate(trials, ROUNDS)
    ours, losses = zip(*results["Overspill, compiled"], strict=True)
    header("Trainer", "step, ms", "Overspill's time over it")
    for name, steps in results.items():
        seconds, expected = zip(*steps, strict=True)
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
        row(name, spread(seconds, 1e-3), ratio(ours, seconds))
