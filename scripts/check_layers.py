"""Fails if an include points up the layers or closes a circle, or leaks a vendor's header."""

from __future__ import annotations

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

#: Lowest first. A folder may include itself and those before it.
LAYERS = (
    "include/overspill",
    "kernels",
    "nvme",
    "offload",
    "src/settings",
    "src/state",
    "src/comm",
    "src/graph",
    "src/schedule",
    "src/calls",
    "src/runtime",
    "src/plan",
    "src/files",
    "src/checkpoint",
    "src/weights",
    "src/trace",
    "src/devices",
    "src/probe",
    "src/engine",
)

#: The layers that plan and run training. Those that work on files see none of them.
TRAINING = ("src/comm", "src/graph", "src/schedule", "src/calls", "src/runtime", "src/plan")

#: Lower layers that a folder must still do without.
OFF_LIMITS = {
    "nvme": ("kernels",),
    "src/runtime": ("src/schedule", "src/calls"),
    "src/files": TRAINING,
    "src/checkpoint": TRAINING,
    "src/weights": (*TRAINING, "src/checkpoint"),
    "src/trace": (*set(TRAINING) - {"src/graph"}, "src/files", "src/checkpoint", "src/weights"),
}

#: These see only the public headers and their own.
USERS = ("python", "examples")

#: These may include anything.
FREE = ("tests", "bench")

SEAMS = {
    "cuda|cub/|nvtx": ("offload/cuda/", "kernels/cuda/", "examples/cuda_"),
    "nccl": ("src/comm/nccl",),
    "gloo/": ("src/comm/gloo",),
    "liburing": ("nvme/uring",),
    "hwy/|oneapi/": ("kernels/host/",),
    "numa": ("offload/",),
    "rapidjson/": ("src/settings/encoding",),
    "fmt/|nlohmann/|xxh": ("src/", "offload/", "nvme/"),
}


def includes_of(file: str, quote: str) -> list[str]:
    headers = re.findall(rf'^\s*#\s*include\s*{quote}(.+?)[">]', Path(file).read_text(), re.M)
    return [f"include/{h}" if h.startswith("overspill/") else h for h in headers]


def folder_of(path: str) -> str | None:
    if ".." in path:
        return None
    return next((f for f in (*LAYERS, *USERS, *FREE) if path.startswith(f"{f}/")), None)


def faults(file: str) -> Iterator[str]:
    folder = folder_of(file)
    if folder is None:
        yield f"{file}: its folder is no layer. Move it, or add the folder to LAYERS"
    if folder is None or folder in FREE:
        return
    below = LAYERS[:1] if folder in USERS else LAYERS[: LAYERS.index(folder) + 1]
    allowed = set(below) - set(OFF_LIMITS.get(folder, ()))
    for header in includes_of(file, '"'):
        if folder_of(header) not in allowed and not (folder in USERS and "/" not in header):
            yield f"{file}: {folder}/ may not include {header}"
    for header in includes_of(file, "<"):
        if folder_of(header) in LAYERS and folder_of(header) not in allowed:
            yield f"{file}: {folder}/ may not include {header}"
        for vendor, places in SEAMS.items():
            if re.match(vendor, header) and not file.startswith(places):
                yield f"{file}: <{header}> belongs in {' or '.join(places)}"


def circles(files: list[str]) -> Iterator[str]:
    """A header and its source file count as one module."""
    modules: dict[str, set[str]] = {}
    for file in files:
        module = str(Path(file).with_suffix(""))
        included = {str(Path(header).with_suffix("")) for header in includes_of(file, '"')}
        modules.setdefault(module, set()).update(included - {module})
    try:
        graphlib.TopologicalSorter(modules).prepare()
    except graphlib.CycleError as error:
        yield f"These include each other in a circle: {', '.join(error.args[1])}"


if __name__ == "__main__":
    found = [fault for file in sys.argv[1:] for fault in faults(file)]
    sys.exit("\n".join([*found, *circles(sys.argv[1:])]) or None)
