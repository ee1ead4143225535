"""Trains a model with one of the contenders, in a process of its own, and prints what it took.

The argument is JSON: `trainer`, `model`, and optionally `settings`, `clip`, `lr`, `tokens`,
`accumulate`, `dtype`, `warm_up`, `steps`, `random` and `recompute`. With `then_divide`, as many
steps follow whose summed loss is divided by that. For Reflow there is also `share_cores`.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

ADAMW: dict[str, Any] = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
AUTO = transformers.AutoModelForCausalLM
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Job = dict[str, Any]
Batch = dict[str, Any]
#: It takes a step's micro-batches, and returns their mean loss.
Step = Callable[[list[Batch]], Tensor]
Accumulate = Callable[[Callable[[Batch], Tensor], list[Batch]], Iterable[Tensor]]


def run_passes(model: Any, batches: list[Batch], accumulate: Accumulate = map) -> Tensor:
    def run(batch: Batch) -> Tensor:
        loss: Tensor = model(**batch).loss / len(batches)
        loss.backward()
        return loss.detach()

    return torch.stack(list(accumulate(run, batches))).sum()


def plain_step(
    model: Any, optimizer: Any, clip: Callable[[], object] | None, accumulate: Accumulate = map
) -> Step:
    def step(batches: list[Batch]) -> Tensor:
        loss = run_passes(model, batches, accumulate)
        if clip:
            clip()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def prepared(model: Any, job: Job) -> Any:
    if job["recompute"]:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model.train()


def stock_model(job: Job) -> Any:
    if not job["random"]:
        return prepared(AUTO.from_pretrained(job["model"], dtype=job["dtype"]), job)
    torch.manual_seed(0)
    with DEVICE:
        config = transformers.AutoConfig.from_pretrained(job["model"])
        return prepared(AUTO.from_config(config, dtype=job["dtype"]), job)


def stock_step(model: Any, job: Job) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), job["lr"], fused=True, **ADAMW)

    def clip() -> object:
        return torch.nn.utils.clip_grad_norm_(model.parameters(), job["clip"], foreach=True)

    return plain_step(model, optimizer, clip if job["clip"] else None)


def pytorch(job: Job) -> Step:
    return stock_step(stock_model(job).to(DEVICE), job)


def passes(job: Job) -> Step:
    """Forward and backward with no update, which no optimizer can beat."""
    model = stock_model(job).to(DEVICE)

    def step(batches: list[Batch]) -> Tensor:
        loss = run_passes(model, batches)
        model.zero_grad()
        return loss

    return step


def fsdp2(job: Job) -> Step:
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("cuda:nccl,cpu:gloo" if DEVICE.type == "cuda" else "gloo")
    model = stock_model(job)
    options: dict[str, Any] = {
        "mesh": init_device_mesh(DEVICE.type, (dist.get_world_size(),)),
        "offload_policy": fsdp.CPUOffloadPolicy(pin_memory=DEVICE.type == "cuda"),
    }
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, **options)
    return stock_step(model, job)


class _PastEvent:
    """DeepSpeed's CPU accelerator has no streams, so whatever an event marks is already over."""

    def record(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


def _fit_reflow_to_the_cpu(share_cores: bool) -> None:
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
    from deepspeed.runtime.reflow import reflow_utils

    CPU_Accelerator.Event = _PastEvent  # It is None, and Reflow calls it for every gradient.
    if share_cores:
        # Reflow keeps at least one core from its update. That is nothing on a server, and half
        # of a small machine.
        reflow_utils.split_cpu_worker_cores = lambda cores, nodes, *_: (cores[:1], nodes, cores)


def deepspeed(job: Job) -> Step:
    import deepspeed

    if "reflow" in job["settings"]["zero_optimization"] and DEVICE.type == "cpu":
        _fit_reflow_to_the_cpu(job.get("share_cores", False))
    config = job["settings"] | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": job["accumulate"],
        "gradient_clipping": job["clip"],
        "optimizer": {"type": "AdamW", "params": ADAMW | {"lr": job["lr"]}},
    }
    deepspeed.init_distributed("nccl" if DEVICE.type == "cuda" else "gloo")
    # While this lives, transformers builds the model under zero.Init, and loads it in parts.
    job["keep"] = transformers.integrations.HfDeepSpeedConfig(config)
    model = stock_model(job)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[
        0
    ]

    def step(batches: list[Batch]) -> Tensor:
        losses = []
        for batch in batches:
            losses.append(engine(**batch).loss)
            engine.backward(losses[-1])
            engine.step()
        job["norms"].append(float(engine.get_global_grad_norm()))
        return torch.stack(losses).mean()

    return step


def overspill(job: Job) -> Step:
    import overspill

    build = overspill.from_config if job["random"] else overspill.from_pretrained
    # A GPU draws random weights much faster.
    on_gpu = job["random"] and DEVICE.type == "cuda"
    model = stock_model(job) if on_gpu else prepared(build(job["model"], job["dtype"]), job)
    engine = job["engine"] = overspill.offload(model, **job["settings"])
    optimizer = overspill.AdamW(model.parameters(), lr=job["lr"], **ADAMW)

    def clip() -> None:
        job["norms"].append(float(engine.clip_grad_norm_(job["clip"])))

    if job["clip"]:
        return plain_step(model, optimizer, clip, engine.accumulate)

    def step(batches: list[Batch]) -> Tensor:
        (batch,) = batches
        loss = model(**batch).loss
        optimizer.backward_and_step(loss)
        return loss

    return step


def counters(job: Job) -> dict[str, float]:
    text = Path("/proc/self/io").read_text() + Path("/proc/self/status").read_text()
    found = {key: float(value) for key, value in re.findall(r"^(\w+):\s+(\d+)", text, re.M)}
    return found | {
        "checksums": job["engine"].stats()["checksum_seconds"] if "engine" in job else 0,
        "cpu": time.process_time(),
    }


def timed(step: Step, ids: Tensor, job: Job, warm_up: int, **more: object) -> dict[str, Any]:
    """A step is timed from the end of the last one, so any update that was left pending counts."""
    job["norms"] = []
    losses, marks = [], [(time.perf_counter(), counters(job))]
    for number in range(warm_up + job["steps"]):
        rows = ids.roll(number).to(DEVICE).split(1)
        batches = [{"input_ids": row, "labels": row, "use_cache": False, **more} for row in rows]
        losses.append(step(batches).item())
        marks.append((time.perf_counter(), counters(job)))
    (start, before), (end, after) = marks[warm_up], marks[-1]
    return {
        "seconds": (end - start) / job["steps"],
        "losses": losses,
        "norms": job["norms"],
        "checksums": (after["checksums"] - before["checksums"]) / job["steps"],
        "cpu": (after["cpu"] - before["cpu"]) / job["steps"],
        "read": (after["read_bytes"] - before["read_bytes"]) / job["steps"],
        "written": (after["write_bytes"] - before["write_bytes"]) / job["steps"],
    }


def main() -> None:
    defaults = {"clip": 1.0, "tokens": 128, "dtype": "float32", "warm_up": 2, "steps": 3}
    defaults |= {"lr": 1e-4, "settings": {}, "random": False, "recompute": False, "accumulate": 1}
    job = defaults | json.loads(sys.argv[1])
    job["dtype"] = getattr(torch, job["dtype"])
    transformers.logging.disable_progress_bar()
    rank = int(os.environ["RANK"])
    if DEVICE.type == "cuda":
        torch.cuda.set_device(rank)
    trainers = (passes, pytorch, fsdp2, deepspeed, overspill)
    step = {trainer.__name__: trainer for trainer in trainers}[job["trainer"]](job)

    shape = job["accumulate"], job["tokens"]
    ids = torch.randint(8192, shape, generator=torch.Generator().manual_seed(rank))
    result = timed(step, ids, job, job["warm_up"])
    if "then_divide" in job:
        result["then"] = timed(step, ids, job, 1, num_items_in_batch=job["then_divide"])
    result["resident"] = counters(job)["VmHWM"] * 1024
    result["report"] = job["engine"].report() if "engine" in job else ""
    print(f"\nRESULT {json.dumps(result)}", flush=True)
    if "engine" in job:
        job["engine"].close()
    elif dist.is_initialized():
        dist.barrier()
    os._exit(0)  # Some peers hang, or crash, as they clean up.


if __name__ == "__main__":
    main()
