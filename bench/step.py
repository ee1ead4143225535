"""Whole steps of llama-382m beside PyTorch, DeepSpeed and FSDP2, and the disk bytes of ours.

Each row has three runs in new processes, from the same weights. A run is the mean of two steps
after two, or of five for the closest pairs. The losses of alike runs must agree within 0.2%. On
NVMe, DeepSpeed runs once tuned for memory, and once pipelined for speed. Overspill runs once more
without checksums, with a stub preloaded in place of xxHash. The bytes are the kernel's count.
A step's limit is the longer of its CPU time over the cores, and its bytes at the rate that fio
reaches just afterwards with the same mix of reads and writes.

The part `accumulated` takes steps of 8 micro-batches of 32 tokens, and one of 32 for its bytes.
"""

from __future__ import annotations

import functools
import math
import os
import shutil
import statistics
from pathlib import Path
from typing import Any

from harness import NATIVE, ROOT, contend, header, in_turns, ratio, row, save_weights, spread
from nvme import BYTES, fio

PARAMETERS = 381_731_840
TOKENS = 128

_NVME = ["Overspill, NVMe", "DeepSpeed, NVMe", "DeepSpeed pipelined, NVMe"]
_RAM = ["Overspill, RAM", "DeepSpeed, RAM", "FSDP2, RAM"]
_CHECKSUMS = ["Overspill, NVMe", "Overspill, NVMe without checksums"]
_PASSES = "PyTorch, only its passes"
_IN_ORDER = "Overspill, NVMe without lockstep"
_ONE = "Overspill, NVMe, one of the 8"
#: Rows that can be run by themselves.
PARTS = {
    "ram": ["PyTorch", *_RAM],
    "nvme": [*_NVME, *_CHECKSUMS, _PASSES],
    "checksums": _CHECKSUMS,
    "budgets": [*_NVME, "Overspill, NVMe but gradients", "Overspill, auto"],
    "unclipped": [f"{name}, no clipping" for name in _NVME],
    "ranks": [f"{name}, 2 ranks" for name in _RAM],
    "accumulated": [*(f"{name}, 8 micro-batches" for name in (*_NVME, _IN_ORDER, _PASSES)), _ONE],
}


def deepspeed_jobs(scratch: Path) -> tuple[dict[str, Any], ...]:
    """Tuned for this job: one in RAM, and on NVMe the leanest and the fastest."""

    def job(optimizer: dict[str, Any], weights: dict[str, Any], **zero: object) -> dict[str, Any]:
        zero |= {"stage": 3, "offload_optimizer": optimizer, "offload_param": weights}
        aio = {"block_size": 1 << 20, "queue_depth": 32, "intra_op_parallelism": 2}
        return {"trainer": "deepspeed", "settings": {"zero_optimization": zero, "aio": aio}}

    ram = {"device": "cpu", "pin_memory": True}
    nvme = {"device": "nvme", "nvme_path": str(scratch)}
    weights = nvme | {"buffer_count": 24, "buffer_size": 9e6, "max_in_cpu": 0}
    pipelined = nvme | {"pipeline_read": True, "pipeline_write": True, "buffer_count": 16}
    lean = {
        "sub_group_size": 3e7,
        "reduce_bucket_size": 2e7,
        "stage3_prefetch_bucket_size": 2e7,
        "stage3_param_persistence_threshold": 1e4,
        "stage3_max_live_parameters": 5e7,
        "stage3_max_reuse_distance": 5e7,
    }
    quick = {
        "sub_group_size": 5e6,
        "reduce_bucket_size": 1e6,
        "contiguous_gradients": False,
        "overlap_comm": False,
    }
    return (
        job(ram, ram, **quick, stage3_prefetch_bucket_size=0),
        job(nvme, weights, **lean),
        job(pipelined, weights, **lean | quick),
    )


def contenders(scratch: Path) -> dict[str, dict[str, Any]]:
    nvme = {"weights": "nvme", "optimizer": "nvme", "nvme_dirs": [str(scratch)]}
    small = nvme | {"device_memory": "320MB", "host_memory": "700MB"}
    off_disk = small | {"gradients": "host", "host_memory": "1.7GB"}
    # With PyTorch's own share, these budgets come to about what DeepSpeed's NVMe offload takes.
    auto = {"nvme_dirs": [str(scratch)], "device_memory": "3.2GB", "host_memory": "400MB"}
    deepspeed_in_ram, lean, pipelined = deepspeed_jobs(scratch)
    stub = {"LD_PRELOAD": str(NATIVE.with_name("libno_checksums.so"))}
    in_ram = {
        "Overspill, RAM": {
            "trainer": "overspill",
            "settings": {"weights": "host", "gradients": "host", "optimizer": "host"},
        },
        "DeepSpeed, RAM": deepspeed_in_ram,
        "FSDP2, RAM": {"trainer": "fsdp2"},
    }
    on_disk = {
        "Overspill, NVMe": {"trainer": "overspill", "settings": small},
        "DeepSpeed, NVMe": lean,
        "DeepSpeed pipelined, NVMe": pipelined,
    }
    one = {"tokens": 32}
    eight = on_disk | {
        "Overspill, NVMe": {"trainer": "overspill", "settings": small | {"lockstep": 8}},
        _IN_ORDER: {"trainer": "overspill", "settings": small | {"lockstep": 1}},
        _PASSES: {"trainer": "passes"},
    }
    return {
        "PyTorch": {"trainer": "pytorch"},
        _PASSES: {"trainer": "passes"},
        **in_ram,
        "Overspill, NVMe without checksums": on_disk["Overspill, NVMe"] | {"variables": stub},
        **on_disk,
        "Overspill, NVMe but gradients": {"trainer": "overspill", "settings": off_disk},
        "Overspill, auto": {"trainer": "overspill", "settings": auto},
        **{f"{name}, no clipping": job | {"clip": 0} for name, job in on_disk.items()},
        **{f"{name}, 2 ranks": job | {"ranks": 2} for name, job in in_ram.items()},
        **{
            f"{name}, 8 micro-batches": job | one | {"accumulate": 8} for name, job in eight.items()
        },
        _ONE: on_disk["Overspill, NVMe"] | one,
    }


def measure(job: dict[str, Any], steps: int, scratch: Path) -> dict[str, Any]:
    hints = {"tokens": job.get("tokens", TOKENS), "accumulate": job.get("accumulate", 1)}
    if job["trainer"] == "overspill":  # As the commands and the Trainer tell it.
        job = job | {"settings": job["settings"] | hints}
    try:
        result = contend(**job | hints, steps=steps, model=str(scratch / "model"))
    finally:
        shutil.rmtree(scratch / "zero_stage_3", ignore_errors=True)
    if job["trainer"] == "overspill" and "nvme_dirs" in job["settings"]:
        result["drive"] = seconds_of_fio(scratch, result["read"], result["written"])
    return result


def seconds_of_fio(scratch: Path, read: float, written: float) -> float:
    fio(scratch, "write")  # Blocks that were never written would be read without the drive.
    mix = f"--rwmixread={round(100 * read / (read + written))}"
    return (read + written) / fio(scratch, "rw", BYTES, mix, "--loops=4")


def show_limits(results: dict[str, list[dict[str, Any]]]) -> None:
    cores = len(os.sched_getaffinity(0))
    header("Limits", "bytes at fio's rate, s", "CPU time over the cores, s", "step over the longer")
    for name, runs in results.items():
        drive, cpu = [run["drive"] for run in runs], [run["cpu"] / cores for run in runs]
        limits = list(map(max, drive, cpu))
        row(name, spread(drive), spread(cpu), ratio([run["seconds"] for run in runs], limits))


def show_checksums(checked: list[dict[str, Any]], unchecked: list[dict[str, Any]]) -> None:
    summing, stubbed = ([run["checksums"] for run in runs] for runs in (checked, unchecked))
    if max(stubbed) > min(summing) / 2:
        raise RuntimeError("The checksums were not turned off. Is xxHash linked statically?")
    seconds = [run["seconds"] for run in checked]
    cores = len(os.sched_getaffinity(0))
    header("Checksums", "CPU seconds", "share of all cores' time", "step over one without them")
    row(
        "in a step",
        spread(summing),
        ratio(summing, [cores * step for step in seconds]),
        ratio(seconds, [run["seconds"] for run in unchecked]),
    )


def what_it_computes(job: dict[str, Any]) -> list[object]:
    return [job["trainer"] == "passes", *map(job.get, ("clip", "ranks", "tokens", "accumulate"))]


def run(scratch: Path, *parts: str) -> None:
    save_weights(ROOT / "models/llama-382m", "float32", scratch / "model")
    wanted = {name for part in parts or PARTS for name in PARTS[part]}
    jobs = {name: job for name, job in contenders(scratch).items() if name in wanted}
    # These pairs are closer than the noise of two steps.
    steps = dict.fromkeys(jobs, 2) | dict.fromkeys(["PyTorch", "Overspill, RAM", *_CHECKSUMS], 5)
    results = in_turns(
        {name: functools.partial(measure, job, steps[name], scratch) for name, job in jobs.items()}
    )

    def values(name: str, key: str) -> list[float]:
        return [result[key] for result in results[name]]

    header("Step", "seconds", "resident, GB", "read / written per parameter", "fourth loss")
    for name, job in jobs.items():
        read, written = (statistics.median(values(name, key)) for key in ("read", "written"))
        traffic = f"{read / PARAMETERS:.1f} / {written / PARAMETERS:.1f}" if read > 1e8 else ""
        losses = results[name][0]["losses"][:4]
        row(
            name,
            spread(values(name, "seconds")),
            spread(values(name, "resident"), 1e9),
            traffic,
            f"{losses[-1]:.4f}",
        )
        alike = next(
            other for other in jobs if what_it_computes(jobs[other]) == what_it_computes(job)
        )
        expected = results[alike][0]["losses"][:4]
        if not all(math.isclose(a, b, rel_tol=2e-3) for a, b in zip(losses, expected, strict=True)):
            raise RuntimeError(f"{name} has other losses than its peers: {losses}, {expected}")

    header("Overspill", "against", "times as fast", "share of its time", "share of its memory")
    for name in (name for name in jobs if name.startswith("Overspill")):
        suffix = name.removeprefix("Overspill").replace("auto", "NVMe")
        peers = [f"{peer}{suffix}" for peer in ("DeepSpeed", "DeepSpeed pipelined", "FSDP2")]
        peers += ["PyTorch"] * (suffix == ", RAM") + [_PASSES] * (suffix == ", NVMe")
        if suffix == ", NVMe, 8 micro-batches":
            peers += [f"{peer}, 8 micro-batches" for peer in (_PASSES, _IN_ORDER)]
        for peer in (peer for peer in peers if peer in jobs):
            row(
                name.removeprefix("Overspill, "),
                peer.removesuffix(suffix),
                ratio(values(peer, "seconds"), values(name, "seconds")),
                ratio(values(name, "seconds"), values(peer, "seconds")),
                ratio(values(name, "resident"), values(peer, "resident")),
            )

    if on_drives := {name: runs for name, runs in results.items() if "drive" in runs[0]}:
        show_limits(on_drives)
    if wanted.issuperset(_CHECKSUMS):
        show_checksums(*(results[name] for name in _CHECKSUMS))
