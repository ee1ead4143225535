"""Shows on standard error how far some work is."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 5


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
    due = 0.0
    with progress.Progress(
        *columns, console=console, disable=not live, refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=total, completed=start)

        def update(done: int, note: str) -> None:
            nonlocal due
            bar.update(task, completed=done, description=note)
            if shown and not live and (done == total or time.monotonic() >= due):
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
                print(f"{label} {done}/{total}  {note}", file=sys.stderr, flush=True)

        yield update
