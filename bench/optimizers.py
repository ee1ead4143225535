"""Adopted optimizers: AdamW beside `overspill.AdamW`, and others on NVMe beside plain PyTorch.

All contenders train the same Llama in turns in one process, and clip at each step. The last table
is the planner's prediction for Muon.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import optim

import overspill
from harness import ROUNDS, alternate, header, plan, ratio, row, spread

TOKENS, LENGTH = 2048, 256

Build = Callable[[Any], list[optim.Optimizer]]


def llama(width: int = 768, blocks: int = 4) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=2048,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=blocks,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def muon(model: Any) -> list[optim.Optimizer]:
    matrices = dict.fromkeys(p for p in model.model.layers.parameters() if p.dim() == 2)
    return [optim.Muon(matrices), optim.AdamW(p for p in model.parameters() if p not in matrices)]


def of_class(kind: type) -> Build:
    return lambda model: [kind(model.parameters(), lr=1e-3)]


def timer(
    model: Any, build: Build, tokens: int, **settings: Any
) -> Callable[[], tuple[float, float]]:
    """A step includes all of its pending work, so that none runs in another contender's time."""
    engine = overspill.offload(model, device="cpu", **settings) if settings else None
    optimizers = [engine.adopt(each) if engine else each for each in build(model)]
    clip = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()))
    if engine and isinstance(optimizers[0], overspill.AdamW):
        clip = engine.clip_grad_norm_
    generator = torch.Generator().manual_seed(0)

    def step() -> tuple[float, float]:
        ids = torch.randint(64, (tokens // LENGTH, LENGTH), generator=generator)
        start = time.perf_counter()
        loss = model(ids, labels=ids).loss
        loss.backward()
        clip(1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if engine:
            engine.synchronize()
        return time.perf_counter() - start, loss.item()

    return step


def compare(name: str, model: Any, ours: Any, theirs: Any, rounds: int) -> None:
    count = f"{model.num_parameters() / 1e6:.0f}M"
    results = alternate({"theirs": theirs(copy.deepcopy(model)), "ours": ours(model)}, rounds)
    (others, expected), (times, losses) = (zip(*each, strict=True) for each in results.values())
    torch.testing.assert_close(losses, expected, rtol=1e-2, atol=0)
    row(name, count, spread(times), spread(others), ratio(times, others))


def run(scratch: Path) -> None:
    header("Adopted", "parameters", "step, s", "the other's, s", "ratio")
    nvme = {"optimizer": "nvme", "nvme_dirs": [scratch]}
    in_ram = partial(timer, tokens=LENGTH, optimizer="host")
    adopted, own = (partial(in_ram, build=of_class(k)) for k in (optim.AdamW, overspill.AdamW))
    compare("AdamW, beside overspill.AdamW", llama(), adopted, own, 5 * ROUNDS)
    # Muon's products are in bf16, which takes minutes on a CPU without instructions for that.
    for name, build in (("Adafactor", of_class(optim.Adafactor)), ("Muon", muon)):
        plain = partial(timer, build=build, tokens=TOKENS)
        compare(f"{name} on NVMe, beside PyTorch", llama(), partial(plain, **nvme), plain, ROUNDS)
    header("Predicted for llama-70b on 8xh100 with 512 GiB", "step, s", "over compute alone")
    flags = "--seq-len 4096 --algorithm muon --accumulate 16"
    job = plan("llama-70b", "8xh100", flags, scratch, host_memory="512GiB")
    seconds = job["step_seconds"]
    row(f"`{flags}`", f"{seconds:.1f}", f"{seconds / job['compute_seconds']:.3f}")
