"""Checks the CUDA and NCCL paths on this machine's GPUs, times them, and writes a report.

The parts, in order:
  first    The most evidence for about two minutes: the C++ seams and kernels, a sample
           of the Python tests with all streams delayed, losses on NVMe, and the C++
           example on cuBLAS, whose losses and norms must follow the CPU's.
  native   The C++ tests on CUDA: plain, with the engine's streams delayed, and with
           the trainer's.
  pytorch  The Python tests of one rank.
  delays   Most of those again, with each side's streams delayed.
  ranks    The Python tests of several ranks. They need two GPUs, and some need three.
  jobs     Each placement's losses beside PyTorch's, within 0.001 in fp32 and 0.01 in
           bf16, and a resumed `train`, which must give the bits of an unbroken run.
  timings  Each placement's step beside FSDP2's, and within a factor of 3 of its
           prediction. The model is models/llama-3b, with fewer blocks if need be.
  routes   The same for each route of the update, with the optimizer in RAM and on NVMe.
  memory   Compact moments, activation offload, slices, attention by rows, and QLoRA,
           which needs bitsandbytes.
  adopted  Adopted optimizers beside the stock classes, with all streams delayed.
  reflow   A step beside DeepSpeed's Reflow, within 2%, if DeepSpeed is installed.

The exit status is 0 if all passed, 2 for bad usage, and 3 if time ran out with no fault.
It is 1 if a test failed, hung, crashed or was interrupted, if a suite lacked a library,
or if a suite ran nothing. After a hang or a crash, a new process runs the other tests.

`scripts/gpu-check --pack DIR` makes a folder whose gpu-check runs on a host with no
network. It holds the files that git tracks, built with CUDA 12.8, without bitsandbytes.
The host needs a driver of 525 or newer, a compiler, CMake, nanobind, transformers, a
PyTorch for CUDA 12 or 13, and a glibc no older than the packer's.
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
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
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
