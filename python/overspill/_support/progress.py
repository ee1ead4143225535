"""Shows on standard error how far some work is."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta

from rich import progress
from rich.console import Console

from overspill._core import format_size

_SECONDS_BETWEEN_LINES = 5
_SECONDS_WORTH_A_BAR = 2
#: The window for estimating the time left. With rich's 30 seconds, a longer step gives no estimate.
_SECONDS_TO_AVERAGE = 3600


@contextmanager
def progress_bar(
    label: str, total: int, *, start: int = 0, shown: bool = True
) -> Iterator[Callable[[int, str], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    columns = [
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
    ]
    live = shown and console.is_terminal
    began, due, last = time.monotonic(), 0.0, -1
    bar = progress.Progress(
        *columns, console=console, refresh_per_second=2, speed_estimate_period=_SECONDS_TO_AVERAGE
    )
    # Even a disabled bar may print as it ends, and rich exits if the log is closed.
    with bar if live else nullcontext():
        task = bar.add_task("", total=total, completed=start)

        def update(done: int, note: str) -> None:
            nonlocal due, last
            bar.update(task, completed=done, description=note)
            if shown and not live and (last < done == total or time.monotonic() >= due):
                due, last = time.monotonic() + _SECONDS_BETWEEN_LINES, done
                pace = (time.monotonic() - began) / max(1, done - start)
                left = timedelta(seconds=round(pace * (total - done)))
                ending = f"  {left} left" * (start < done < total)
                with suppress(OSError):  # A log that is full or closed must not end the work.
                    print(f"{label} {done}/{total}  {note}{ending}", file=sys.stderr, flush=True)

        yield update


@contextmanager
def byte_progress(label: str, *, shown: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Takes bytes done and bytes in all. It shows nothing for work that is soon over."""
    due = time.monotonic() + _SECONDS_WORTH_A_BAR
    bars: list[Callable[[int, str], None]] = []
    with ExitStack() as stack:

        def update(done: int, total: int) -> None:
            percent = 100 * done // max(total, 1)
            if shown and not bars and time.monotonic() >= due:
                bars.append(stack.enter_context(progress_bar(label, 100, start=percent)))
            for bar in bars:
                bar(percent, f"{format_size(done)} of {format_size(total)}")

        yield update
