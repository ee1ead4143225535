"""Checks the CUDA and NCCL paths on this machine's GPUs, times them, and writes a report.

The exit status is 0 if all passed, 1 after a fault, 2 for bad usage, and 3 if there was no fault
but some tests were not started.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import report
from parts import NAMES, parts
from running import Limits, run_suite
from suites import Suite

BUILD = Path(__file__).parents[2] / "build"


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not above 0")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    add = parser.add_argument
    add("--native", type=Path, required=True, help=argparse.SUPPRESS)
    add("--only", nargs="+", choices=NAMES, metavar="PART", help=f"of {', '.join(NAMES)}")
    add("--rehearse", action="store_true", help="go on without a GPU, with a sample of the tests")
    add("--logs", type=Path, metavar="DIR", help="for whole logs and the report (build/gpu-check)")
    add("--report", type=Path, metavar="FILE", help="(build/gpu-check.md, or in --logs)")
    add("--scratch", type=Path, metavar="DIR", default=BUILD, help="on a drive; uses up to 40 GB")
    add("--minutes", type=_positive, help="after which no test starts (6 on GPUs; inf for never)")
    add("--patience", type=_positive, metavar="SECONDS", default=150, help="for one test (150)")
    return parser


def check(
    chosen: Mapping[str, Sequence[Suite]],
    introduction: str,
    limits: Limits,
    *,
    logs: Path,
    report_file: Path,
    scratch: Path,
) -> int:
    """One suite at a time, since NCCL can deadlock on GPUs that it has to share."""
    entries = []
    for part, suites in chosen.items():
        for suite in suites:
            name = "-".join(re.findall(r"[\w+]+", f"{part} {suite.name}".replace("'", "")))
            entries.append(report.Entry(part, suite, logs / f"{name.lower()}.log"))
            entries[-1].log.unlink(missing_ok=True)
    with contextlib.suppress(KeyboardInterrupt):
        for entry in entries:
            # If this process is killed, the report says that the rest was not started.
            report_file.write_text(report.text(introduction, entries))
            with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as directory:
                run_suite(entry.suite, entry.outcome, entry.log, Path(directory), limits)
            print(f"{entry.title}: {entry.outcome.verdict.value}", file=sys.stderr, flush=True)
    report_file.write_text(report.text(introduction, entries))
    print(f"\n{report_file.read_text()}This report is {report_file}, and the logs are in {logs}.")
    return report.status(entries)


def main() -> int:
    start, parser = time.monotonic(), _parser()
    arguments = parser.parse_args()
    import torch
    import transformers

    gpus = torch.cuda.device_count()
    if not gpus and not arguments.rehearse:
        parser.error("PyTorch finds no GPU. --rehearse runs the same steps on the CPU.")
    logs, scratch = (arguments.logs or BUILD / "gpu-check").resolve(), arguments.scratch.resolve()
    report_file = arguments.report or (logs if arguments.logs else BUILD) / "gpu-check.md"
    try:
        for directory in (logs, scratch, report_file.parent):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        parser.error(f"Cannot write in '{directory}': {error.strerror}. Name another place.")

    # PyTorch brings NCCL and cuBLAS.
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    libraries = [path for name in ("nccl", "cu1?", "cublas") for path in wheels.glob(f"{name}/lib")]
    every = parts(arguments.native.resolve(), libraries, gpus)
    chosen = {name: every[name] for name in arguments.only or NAMES}
    hardware = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "NO GPU: a rehearsal"
    introduction = (
        f"{hardware}. Python {sys.version.split()[0]}, PyTorch {torch.__version__}, "
        f"transformers {transformers.__version__}."
    )
    if gpus in (1, 2):
        introduction += f" Tests of more ranks than {gpus}, such as of lost ones, cannot run here."
    minutes = arguments.minutes or (6 if gpus else math.inf)
    limits = Limits(arguments.patience, start + 60 * minutes)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return check(chosen, introduction, limits, logs=logs, report_file=report_file, scratch=scratch)


if __name__ == "__main__":
    sys.exit(main())
