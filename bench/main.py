"""Runs benchmarks, and prints their results as Markdown tables."""

from __future__ import annotations

import argparse
import importlib
import tempfile
from pathlib import Path

from harness import ROOT

NAMES = [
    "adam",
    "moments",
    "quality",
    "nvme",
    "overlap",
    "levers",
    "activations",
    "prediction",
    "checkpoint",
    "overhead",
    "memory",
    "activations_memory",
    "step",
    "oversized",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument(
        "--scratch", type=Path, default=ROOT / "build", help="a directory on the drive to use"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark called {unknown.pop()}")
    for name in arguments.names or NAMES:
        with tempfile.TemporaryDirectory(dir=arguments.scratch, prefix="bench-") as scratch:
            importlib.import_module(name).run(Path(scratch))


if __name__ == "__main__":
    main()
