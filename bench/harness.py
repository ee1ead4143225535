"""Runs contenders in alternation, and reports medians with their spread."""

from __future__ import annotations

import random
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
NATIVE = ROOT / "build/release/bench/overspill_bench"

Measure = Callable[[], float]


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


def alternate(
    contenders: Mapping[str, Measure], rounds: int, *, warm_up: bool = True
) -> dict[str, list[float]]:
    """The order reverses in every round, so that none always follows the same one."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(-warm_up, rounds):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            value = contenders[name]()
            if number >= 0:
                results[name].append(value)
    return results


def spread(values: Sequence[float], unit: float = 1) -> str:
    """The median and the range."""
    middle, least, most = (pick(values) / unit for pick in (statistics.median, min, max))
    return f"{middle:.3g} ({least:.3g}-{most:.3g})"


def ratio(values: Sequence[float], others: Sequence[float]) -> str:
    """The median of the rounds' ratios, and its 95% bootstrap interval."""
    ratios = [value / other for value, other in zip(values, others, strict=True)]
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000))
    return f"{statistics.median(ratios):.2f} ({medians[50]:.2f}-{medians[-51]:.2f})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))
