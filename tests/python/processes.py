"""Runs a test's body on several ranks, or the command line, in processes that start quickly."""

import contextlib
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from delays import delay_the_trainer

GPUS = torch.cuda.device_count()
DEADLINE = 240

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["preload"])


def _start(target, *args):
    # The server ignores our sys.path, and says nothing if it cannot import what it should preload.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        process = context.Process(target=target, args=args)
        process.start()
    return process


def _settle(variables):
    assert "preload" in sys.modules, "The fork server could not import preload.py."
    os.environ.update(variables)
    torch.set_num_threads(1)
    delay_the_trainer()


def _rank_main(variables, report, body, args, kwargs):
    _settle(variables)
    try:
        body(*args, **kwargs)
    except BaseException:
        Path(report).write_text(traceback.format_exc())
        sys.exit(1)


def start_ranks(count, directory, body, *args, **kwargs):
    if 0 < GPUS < count:
        pytest.skip(f"{count} ranks need as many GPUs, and this machine has {GPUS}")
    processes = []
    for rank in range(count):
        variables = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": count,
            "OVERSPILL_RENDEZVOUS": directory,
        }
        variables = os.environ | {name: str(value) for name, value in variables.items()}
        report = f"{directory}/{rank}.failure"
        processes.append(_start(_rank_main, variables, report, body, args, kwargs))
    return processes


def failures_in(directory):
    reports = sorted(Path(directory).glob("*.failure"))
    return "\n".join(f"Rank {file.stem}: {file.read_text()}" for file in reports)


def join(processes):
    """Returns the exit codes, with None for a hang."""
    deadline = time.monotonic() + DEADLINE
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def on_ranks(count, body, *args, **kwargs):
    if count == 1:
        body(*args, **kwargs)
    else:
        in_processes(count, body, *args, **kwargs)


def in_processes(count, body, *args, **kwargs):
    with tempfile.TemporaryDirectory() as directory:
        codes = join(start_ranks(count, directory, body, *args, **kwargs))
        if codes != [0] * count:
            pytest.fail(f"Exit codes {codes}\n{failures_in(directory)}", pytrace=False)


@dataclass
class Result:
    status: int
    out: str
    err: str


def _command_main(words, directory, variables):
    from overspill._commands.cli import main

    _settle(variables)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{directory}/{name}", os.O_WRONLY | os.O_CREAT), descriptor)
    sys.exit(main(words))


@contextlib.contextmanager
def started_command(*words):
    """Gives the process, and a function that waits for its result."""
    with tempfile.TemporaryDirectory() as directory:
        process = _start(_command_main, [str(word) for word in words], directory, dict(os.environ))

        def finish():
            status = join([process])[0]
            return Result(status, *(Path(directory, name).read_text() for name in ("out", "err")))

        try:
            yield process, finish
        finally:
            process.kill()


def command(*words):
    with started_command(*words) as (_, finish):
        return finish()


def succeed(*words):
    result = command(*words)
    assert result.status == 0, result.err
    return result


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
