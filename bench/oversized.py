"""A model whose weights and moments are larger than this machine's RAM."""

from __future__ import annotations

import math
import shutil
from pathlib import Path

from harness import ROOT, contend, header, row

DISK_BYTES = 52e9


def run(scratch: Path) -> None:
    if shutil.disk_usage(scratch).free < DISK_BYTES:
        raise RuntimeError(f"The oversized run needs {DISK_BYTES / 1e9:.0f} GB free in {scratch}.")
    settings = {"nvme_dirs": [str(scratch)], "device_memory": "2GB", "host_memory": "512MB"}
    settings |= {"weights": "nvme", "optimizer": "nvme"}
    model = str(ROOT / "models/llama-3b")
    result = contend(
        trainer="overspill", model=model, random=True, settings=settings, warm_up=1, steps=2
    )
    if not all(map(math.isfinite, result["losses"])) or result["losses"][-1] >= result["losses"][0]:
        raise RuntimeError(f"The loss did not fall: {result['losses']}")
    header("Oversized", "seconds a step", "resident, GB", "losses")
    losses = ", ".join(f"{loss:.2f}" for loss in result["losses"])
    row("llama-3b, fp32", f"{result['seconds']:.1f}", f"{result['resident'] / 1e9:.2f}", losses)
