"""The peak resident memory of `overspill train`, beside what `overspill plan` says."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

from harness import ROOT, header, row

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["--seq-len", 512],
    "openai-community/gpt2": ["--seq-len", 256],
    ROOT / "models/llama-382m": ["--seq-len", 128],
}
PLACEMENTS = {
    "none": [],
    "optimizer on the host": ["--optimizer", "host"],
    "all on NVMe": ["--weights", "nvme", "--gradients", "nvme", "--optimizer", "nvme"],
}


def command(*words: object) -> list[str]:
    return [sys.executable, "-m", "overspill", *map(str, words)]


def run(scratch: Path) -> None:
    header("Resident memory", "placement", "planned, GB", "measured, GB", "ratio")
    (scratch / "text.txt").write_text(topics["specialnames"])
    probe = command("probe", "--json", "--nvme-dirs", scratch)
    machine = subprocess.check_output(probe, stderr=subprocess.DEVNULL)
    (scratch / "machine.json").write_bytes(machine)
    for model, workload in MODELS.items():
        for name, placement in PLACEMENTS.items():
            job = ["--model", model, *workload, *placement, "--nvme-dirs", scratch]
            plan = command("plan", *job, "--json", "--machine", scratch / "machine.json")
            planned = json.loads(subprocess.check_output(plan))["resident_bytes"]
            job += ["--data", scratch / "text.txt", "--out", scratch / "out", "--steps", 3]
            job += ["--overwrite", *["--random-init"] * isinstance(model, Path)]
            train = command("train", *job)
            with subprocess.Popen(train, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as p:
                _, status, usage = os.wait4(p.pid, 0)
            if status:
                raise RuntimeError(f"{train} failed")
            measured = usage.ru_maxrss * 1024
            sizes = (f"{size:.2f}" for size in (planned / 1e9, measured / 1e9, measured / planned))
            row(Path(model).name, name, *sizes)
