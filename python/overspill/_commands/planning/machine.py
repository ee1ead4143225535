"""Measures this machine, or reads the file of another."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from overspill import _core
from overspill._commands.jobs.job import Job, read_job
from overspill._commands.jobs.options import PlanOptions
from overspill._library.api.settings import read_machine

_Options = TypeVar("_Options", bound=PlanOptions)
#: For each check: its name, whether it passed, and what it found.
_Checks = list[tuple[str, bool, str]]

#: Ranks on one CPU talk over loopback, which is taken to be this much slower than a copy.
_LOOPBACK_SLOWDOWN = 8
#: Copies behind one wait, so that the wait does not count.
_COPIES = 8


def _rate(amount: float, work: Callable[[], object], *used: torch.Tensor) -> float:
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        for tensor in used:
            if tensor.is_cuda:
                torch.cuda.synchronize(tensor.device)
        seconds.append(time.perf_counter() - start)
    return amount / statistics.median(seconds[1:])


def measure(config: _core.Config, *, quick: bool) -> tuple[_core.Machine, _Checks]:
    machine, checks = _core.probe(config, quick)
    machine.note = "Measured by overspill probe."
    if machine.gpus:
        gpu = config.device if ":" in config.device else "cuda"
        matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=gpu)
    else:
        matrix = torch.randn(1024, 1024)
        machine.fabric_bandwidth = machine.pcie_bandwidth / _LOOPBACK_SLOWDOWN
        machine.note += " The CPU computes in fp32, and fabric_bandwidth is assumed."
    machine.device_tflops = _rate(2e-12 * len(matrix) ** 3, lambda: matrix @ matrix, matrix)
    if machine.gpus > 1:
        machine.fabric_bandwidth = _ring_rate(matrix, machine.gpus)
    return machine, checks


def _ring_rate(message: torch.Tensor, gpus: int) -> float:
    """All GPUs send to the next at once, as in a collective, since they may share the host."""
    sent = [message.to(f"cuda:{gpu}") for gpu in range(gpus)]
    received = [torch.empty_like(each) for each in sent]
    # PyTorch orders a copy after the current streams of both GPUs, so each copy has its own two.
    streams = [[torch.cuda.Stream(each.device) for _ in range(2)] for each in sent]

    def send() -> None:
        for gpu in range(gpus):
            peer = (gpu + 1) % gpus
            with torch.cuda.stream(streams[gpu][0]), torch.cuda.stream(streams[peer][1]):
                for _ in range(_COPIES):
                    received[peer].copy_(sent[gpu], non_blocking=True)

    return _rate(_COPIES * message.nbytes, send, *sent)


def job_and_machine(options: _Options) -> tuple[Job[_Options], _core.Machine]:
    """The machine of --machine, with a rank for each GPU, or else this one."""
    if options.machine:
        machine = read_machine(options.machine)
        return read_job(options, options.nproc or machine.gpus or 1, machine=machine), machine
    job = read_job(options, options.nproc or 1)
    return job, measure(job.config, quick=True)[0]
