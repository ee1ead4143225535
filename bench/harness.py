"""Runs contenders in alternation, and reports medians with their spread.

Google Benchmark would not do, since it cannot alternate with other programs.
"""

from __future__ import annotations

import atexit
import gc
import io
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).parents[1]
NATIVE = ROOT / "build/release/bench/overspill_bench"

#: The parameters of llama-382m's embedding, blocks and head.
UNITS = [8192 * 1024, *[15_206_400] * 24, 8192 * 1024]

#: The homes of the weights and of the optimizer's state, named as in `overspill compare`.
PLACEMENTS = {
    "none": ("device", "device"),
    "optimizer-host": ("device", "host"),
    "all-host": ("host", "host"),
    "weights-nvme": ("nvme", "host"),
    "all-nvme": ("nvme", "nvme"),
}

#: Of the benchmarks whose every run is a new process.
ROUNDS = int(os.environ.get("ROUNDS", 3))

T = TypeVar("T")


@contextmanager
def served(
    *command: object, env: Mapping[str, str] | None = None
) -> Iterator[Callable[[str], float]]:
    """A program that says "ready", answers each request with a number, and checks itself."""
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    ) as process:
        requests, answers = process.stdin, process.stdout
        assert requests and answers

        def ask(request: str) -> float:
            print(request, file=requests, flush=True)
            return float(answers.readline())

        if "ready\n" not in answers:
            raise RuntimeError(f"{words} did not start")
        yield ask
    if process.returncode:
        raise RuntimeError(f"{words} failed its check")


def paced(
    scratch: Path, placement: str, units: Sequence[int] = UNITS, **job: object
) -> AbstractContextManager[Callable[[str], float]]:
    """A C++ trainer on the paced device, which has room for the gradients. Unless `job` says
    otherwise, the host updates in one pass."""
    weights, optimizer = PLACEMENTS[placement]
    job = {"update": "host", "write_moments": "forward"} | job
    job |= {"weights": weights, "optimizer": optimizer, "device_memory": "6GB"}
    job |= {"nvme_dirs": scratch} if weights == "nvme" else {}
    return paced_with(units, job)


def paced_with(
    units: Sequence[int], job: Mapping[str, object]
) -> AbstractContextManager[Callable[[str], float]]:
    words = [f"{key}={int(v) if isinstance(v, bool) else v}" for key, v in job.items()]
    return served(NATIVE, "paced", *words, *(f"unit={count}" for count in units))


def peer_environment(threads: int) -> dict[str, str]:
    accelerator = os.environ.get("DS_ACCELERATOR", "cpu")
    return os.environ | {"OMP_NUM_THREADS": str(threads), "DS_ACCELERATOR": accelerator}


def contend(
    ranks: int = 1, patience: float = 1800, variables: Mapping[str, str] | None = None, **job: Any
) -> dict[str, Any]:
    """Runs contender.py on each rank. The result is rank 0's, with the memory of all."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    shared = peer_environment(max(1, len(os.sched_getaffinity(0)) // ranks))
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), **(variables or {})}
    command = [sys.executable, ROOT / "bench/contender.py", json.dumps(job)]
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(ranks)]
        processes = []
        for rank, log in enumerate(logs):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
        deadline = time.monotonic() + patience
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.2)
        outputs = [(log.seek(0), log.read())[1] for log in logs]
    said = "".join(f"\nRank {rank}:\n{output}" for rank, output in enumerate(outputs))
    if None in codes and not any(codes):
        raise TimeoutError(f"{job['trainer']} took more than {patience:.0f} s:{said}")
    if any(codes) or not all("\nRESULT " in output for output in outputs):
        raise RuntimeError(f"{job['trainer']} failed with {codes}:{said}")
    results = [json.loads(output.split("\nRESULT ")[1].splitlines()[0]) for output in outputs]
    return results[0] | {"resident": sum(result["resident"] for result in results)}


def save_weights(config: Path, dtype: str, path: Path) -> None:
    """Random ones, for contenders that must start alike."""
    import torch

    import overspill

    model = overspill.from_config(config, getattr(torch, dtype))
    with overspill.offload(model.requires_grad_(False), device="cpu") as engine:
        engine.export(path)


def plan(model: str, machine: str, flags: str, scratch: Path, **changes: object) -> dict[str, Any]:
    """What `overspill plan` predicts for a model and a machine file, with its `changes`."""
    from overspill._commands.cli import main

    atexit.register(gc.unfreeze)  # Or Triton reports the types that `plan` froze as leaked.
    described = json.loads((ROOT / "machines" / f"{machine}.json").read_text())
    (scratch / "box.json").write_text(json.dumps(described | changes))
    job = ["--model", ROOT / "models" / model, "--machine", scratch / "box.json"]
    with redirect_stdout(io.StringIO()) as output:
        if main(["plan", *map(str, job), "--json", *flags.split()]):
            raise RuntimeError(f"{model} does not fit {machine} with {changes} and '{flags}'.")
    return json.loads(output.getvalue())


def alternate(
    contenders: Mapping[str, Callable[[], T]], rounds: int, *, warm_up: bool = True
) -> dict[str, list[T]]:
    """The order reverses in every round, so that none always follows the same one."""
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for number in range(-warm_up, rounds):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            value = contenders[name]()
            if number >= 0:
                results[name].append(value)
    return results


def in_turns(runs: Mapping[str, Callable[[], dict[str, Any]]]) -> dict[str, list[dict[str, Any]]]:
    """For whole processes, which warm up by themselves. Each run is reported as it ends."""
    numbers, total = itertools.count(1), len(runs) * ROUNDS

    def told(name: str) -> dict[str, Any]:
        start, result = time.monotonic(), runs[name]()
        print(
            f"Run {next(numbers)} of {total}, {time.monotonic() - start:.0f} s. {name}: "
            f"{result['seconds']:.2f} s a step in {result['resident'] / 1e9:.2f} GB",
            file=sys.stderr,
        )
        return result

    return alternate({name: partial(told, name) for name in runs}, ROUNDS, warm_up=False)


def spread(values: Sequence[float], unit: float = 1) -> str:
    """The median and the range."""
    middle, least, most = (pick(values) / unit for pick in (statistics.median, min, max))
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    extent = f" ({least:.{digits}f}-{most:.{digits}f})" * (len(values) > 1)
    return f"{middle:.{digits}f}{extent}"


def ratio(values: Sequence[float], others: Sequence[float]) -> str:
    """The ratio of the medians, which a reader can check in the table, and the rounds' range."""
    ratios = [value / other for value, other in zip(values, others, strict=True)]
    extent = f" ({min(ratios):.2f}-{max(ratios):.2f})" * (len(ratios) > 1)
    return f"{statistics.median(values) / statistics.median(others):.2f}{extent}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
