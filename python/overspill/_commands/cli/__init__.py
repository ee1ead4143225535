"""The `overspill` command."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from overspill import _private
from overspill._commands.cli.arguments import parse
from overspill._commands.cli.failures import report_failures


def main(argv: Sequence[str] | None = None) -> int:
    def run() -> int:
        options = parse(list(sys.argv[1:] if argv is None else argv))
        gc.disable()  # Collecting garbage during PyTorch's imports takes seconds, and finds none.
        if options.command != "verify":
            _private.require("torch")
        command = importlib.import_module(f"overspill._commands.cli.{options.command}")
        gc.freeze()
        gc.enable()
        status: int = command.run(options)
        return status

    return report_failures(run)


def program() -> NoReturn:
    """Exits without Python's teardown, which takes a second once PyTorch is imported."""
    status = main()
    # What `train` prints is only a log, so a full disk there is no failure.
    with suppress(OSError if sys.argv[1:2] == ["train"] else BrokenPipeError):
        sys.stdout.flush()
    os._exit(status)
