"""Runs benchmarks, and prints their results as Markdown tables."""

from __future__ import annotations

import argparse
import importlib
import re
import tempfile
from pathlib import Path

import step
from harness import ROOT

NAMES = [
    "adam",
    "moments",
    "optimizers",
    "quality",
    "nvme",
    "overlap",
    "levers",
    "lockstep",
    "activations",
    "prediction",
    "published",
    "recipes",
    "checkpoint",
    "tokenising",
    "overhead",
    "compiled",
    "memory",
    "activations_memory",
    "long",
    "step",
    "reflow",
    "oversized",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    meaning = f"{', '.join(NAMES)}. For only some rows, step:{','.join(step.PARTS)} or fewer"
    parser.add_argument("names", nargs="*", metavar="NAME", help=meaning)
    parser.add_argument(
        "--scratch", type=Path, default=ROOT / "build", help="a directory on the drive to use"
    )
    arguments = parser.parse_args()
    chosen = [re.split("[:,]", name) for name in arguments.names or NAMES]
    for name, *parts in chosen:
        if name not in NAMES:
            parser.error(f"there is no benchmark called {name}")
        if unknown := set(parts) - set(step.PARTS if name == "step" else ()):
            parser.error(f"{name} has no part called '{unknown.pop()}'")
    for name, *parts in chosen:
        with tempfile.TemporaryDirectory(dir=arguments.scratch, prefix="bench-") as scratch:
            importlib.import_module(name).run(Path(scratch), *parts)


if __name__ == "__main__":
    main()
