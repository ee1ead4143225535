"""Runs the suites on CUDA, times each placement beside FSDP2, and writes a report."""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "bench"))
from harness import PLACEMENTS, contend  # noqa: E402

GPUS = torch.cuda.device_count()
DEADLINE = time.monotonic() + 430
SUITE_SECONDS = 190
PARITY = ["training", "models", "guards", "passes", "refusals", "architectures", "checkpoints"]


def suites(native, scratch):
    """Each is run as it is, and with every stream held up so that a missing wait shows."""
    libraries = [native.parent, *Path(torch.__file__).parents[1].glob("nvidia/nccl/lib")]
    paths = ":".join([*map(str, libraries), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    contracts = [native, "--gtest_brief=1", f"--gtest_filter=*/{'Gpu' if GPUS else 'Cpu'}"]
    # Starting ranks on GPUs is slow, so only the tests of every stage use more than one.
    choice = "not (2ranks or 3ranks or two_ranks or processes)" + " or every_stage" * (GPUS > 1)
    parity = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    parity += ["-k", choice, *(ROOT / f"tests/python/test_{name}.py" for name in PARITY)]
    for label, delay in (("", "0"), (", streams delayed", "200")):
        variables = {"OVERSPILL_STREAM_DELAY_US": delay, "OVERSPILL_TEST_DIR": str(scratch)}
        yield f"C++ contracts{label}", contracts, variables | {"LD_LIBRARY_PATH": paths}
        yield f"PyTorch parity{label}", parity, variables


def run_suite(suite, scratch):
    name, command, variables = suite
    limit = ["timeout", "--kill-after=5", str(SUITE_SECONDS if GPUS else 900)]
    done = subprocess.run(
        [*limit, *command],
        cwd=scratch,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    counts = re.findall(r"\[  PASSED  \] (\d+)|(\d+) passed", done.stdout)
    passed = int("".join(counts[-1])) if counts else 0
    fine = done.returncode == 0 and passed > 0
    verdict = "passed" if fine else "RAN OUT OF TIME" if done.returncode == 124 else "FAILED"
    return fine, f"| {name} | {verdict} | {passed} |", "" if fine else done.stdout[-8000:]


def timings(scratch):
    job = {"model": str(ROOT / "models/llama-3b"), "dtype": "bfloat16", "tokens": 2048}
    if not GPUS:
        small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
        transformers.LlamaConfig(vocab_size=8192, **small).save_pretrained(scratch)
        job = {"model": str(scratch), "tokens": 16}
    trainers = {"FSDP2, CPU offload": {"trainer": "fsdp2"}}
    for name, (weights, optimizer) in PLACEMENTS.items():
        settings = {"weights": weights, "optimizer": optimizer, "nvme_dirs": [str(scratch)]}
        trainers[name] = {"trainer": "overspill", "settings": settings}
    losses = []
    for name, trainer in trainers.items():
        patience = min(120, DEADLINE - time.monotonic()) if GPUS else 300
        try:
            result = contend(max(GPUS, 1), patience, random=True, steps=2, **job, **trainer)
        except TimeoutError:
            yield "nvme" in name, f"| {name} | not finished in the time left | | |", ""
        except RuntimeError as error:
            yield name.startswith("FSDP2"), f"| {name} | FAILED | | |", str(error)
        else:
            losses += [result["losses"]] * (trainer["trainer"] == "overspill")
            pairs = zip(losses[0], losses[-1], strict=True) if losses else []
            fine = all(math.isclose(a, b, rel_tol=0.05, abs_tol=0.05) for a, b in pairs)
            loss = f"{result['losses'][-1]:.3f}{'' if fine else ' DIFFERS'}"
            cells = f"{result['seconds']:.3g} | {result['resident'] / 1e9:.3g} | {loss}"
            yield fine, f"| {name} | {cells} |", result["report"]


def main():
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--native", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--rehearse", action="store_true", help="go on without a GPU")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-check.md")
    parser.add_argument("--scratch", type=Path, default=ROOT / "build", help="needs 40 GB")
    arguments = parser.parse_args()
    if not GPUS and not arguments.rehearse:
        parser.error("PyTorch finds no GPU. --rehearse runs the same steps on the CPU.")
    hardware = f"{GPUS} x {torch.cuda.get_device_name()}" if GPUS else "NO GPU: a rehearsal"
    lines, details, faults = [], [], 0

    def note(fine=True, line="", detail=""):
        nonlocal faults
        faults += not fine
        lines.append(line)
        details.extend([f"\n{line}\n\n```\n{detail}\n```"] * bool(detail))
        print(line, flush=True)
        arguments.report.write_text("\n".join([*lines, *details, ""]))

    note(line=f"# GPU check\n\n{hardware}, PyTorch {torch.__version__}\n")
    with tempfile.TemporaryDirectory(dir=arguments.scratch.resolve()) as directory:
        scratch = Path(directory)
        note(line="| suite | result | tests passed |\n| --- | --- | --- |")
        with ThreadPoolExecutor() as pool:
            chosen = suites(arguments.native.resolve(), scratch)
            for outcome in pool.map(lambda suite: run_suite(suite, scratch), chosen):
                note(*outcome)
        note(line="\n| placement | step, s | resident, GB | last loss |\n| --- | --- | --- | --- |")
        for outcome in timings(scratch):
            note(*outcome)
    note(line=f"\n{faults} faults. This report is in {arguments.report}.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
