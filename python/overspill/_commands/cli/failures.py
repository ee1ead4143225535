"""Turns exceptions into a line of text and an exit status."""

from __future__ import annotations

import json
import logging
import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

from overspill import _core
from overspill._support.terminal import printable

#: Where a rank leaves its error, so that the launcher can print only the first cause.
ERRORS_VARIABLE = "OVERSPILL_ERRORS"

_BAD_INPUT = (_core.ConfigError, _core.CapacityError, _core.CheckpointError)


def require_writable(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise _core.ConfigError(
            f"Cannot write in '{directory}': {error.strerror}. Give another --out."
        ) from error


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"overspill: {super().format(record)}")


def report_failures(run: Callable[[], int]) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("overspill")
    logger.handlers, logger.propagate = [handler], False
    try:
        return run()
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        message = printable(" ".join(str(error).split()))
        if os.environ.get("OVERSPILL_TRACEBACK"):
            print(printable(traceback.format_exc()), end="", file=sys.stderr)
        elif not isinstance(error, _core.Error):
            message = f"{type(error).__name__}: {message} (OVERSPILL_TRACEBACK=1 shows where)"
        status = 2 if isinstance(error, _BAD_INPUT) else 1
        if directory := os.environ.get(ERRORS_VARIABLE):
            record = [isinstance(error, _core.RankError), status, message]
            Path(directory, f"{os.getpid()}.error").write_text(json.dumps(record))
        else:
            print(f"overspill: {message}", file=sys.stderr)
        return status
