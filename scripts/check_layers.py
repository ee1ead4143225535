"""Fails if an include points up the layers, or a vendor's header is outside its seam."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

#: What each folder may include, besides the public headers.
BELOW = {
    "include": (),
    "python": ("conversions.h",),
    "examples": (),
    "kernels": ("kernels",),
    "nvme": ("nvme",),
    "offload": ("offload", "nvme", "kernels"),
    "src": ("src", "offload", "nvme", "kernels"),
}
SEAMS = {
    "cuda|cub/|nvtx": ("offload/cuda/", "kernels/cuda/"),
    "nccl": ("src/comm/nccl",),
    "gloo/": ("src/comm/gloo",),
    "liburing": ("nvme/uring",),
    "hwy/|oneapi/": ("kernels/host/",),
    "numa": ("offload/",),
    "fmt/|nlohmann/|xxh": ("src/", "offload/", "nvme/"),
}


def faults(file: str) -> Iterator[str]:
    layer = file.split("/")[0]
    for quote, header in re.findall(r'^#include (["<])(.+)[">]', Path(file).read_text(), re.M):
        if layer not in BELOW:
            return
        if quote == '"' and header.split("/")[0] not in ("overspill", *BELOW[layer]):
            yield f"{file}: {layer}/ may not include {header}"
        for vendor, homes in SEAMS.items():
            if quote == "<" and re.match(vendor, header) and not file.startswith(homes):
                yield f"{file}: <{header}> belongs in {' or '.join(homes)}"


if __name__ == "__main__":
    sys.exit("\n".join(fault for file in sys.argv[1:] for fault in faults(file)) or None)
