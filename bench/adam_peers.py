"""Serves other people's AdamW, from a bf16 gradient to a bf16 weight. Arguments: count, threads."""

from __future__ import annotations

import sys
import time

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

RATE = 1e-3


def main() -> None:
    count, threads = map(int, sys.argv[1:])
    torch.set_num_threads(threads)
    gradient = torch.full((count,), 0.25, dtype=torch.bfloat16)
    weight = torch.zeros_like(gradient)
    masters = {name: torch.zeros(count, requires_grad=True) for name in ("deepspeed", "pytorch")}
    wide = torch.zeros(count)
    optimizers = {
        "deepspeed": DeepSpeedCPUAdam([masters["deepspeed"]], lr=RATE),
        "pytorch": torch.optim.AdamW([masters["pytorch"]], lr=RATE, weight_decay=0, fused=True),
    }
    steps = dict.fromkeys(masters, 0)
    print("ready", flush=True)
    for name in map(str.strip, sys.stdin):
        start = time.perf_counter()
        masters[name].grad = wide.copy_(gradient)
        optimizers[name].step()
        weight.copy_(masters[name].detach())
        print(count / (time.perf_counter() - start), flush=True)
        steps[name] += 1
    for name, master in masters.items():
        torch.testing.assert_close(master[-1].item(), -RATE * steps[name], rtol=1e-3, atol=0)


if __name__ == "__main__":
    main()
