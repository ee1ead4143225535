"""Puts off SIGTERM, SIGHUP and Ctrl-C until the run can end without losing anything."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field


@dataclass
class Signals:
    received: list[int] = field(default_factory=list)
    #: What is printed when the first signal arrives.
    answer: str = "Stopping after this step, with a checkpoint."


def stop_signals() -> list[signal.Signals]:
    """SIGHUP comes when the terminal closes. Under nohup it stays ignored."""
    hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN)
    return [signal.SIGINT, signal.SIGTERM, *hangup]


@contextmanager
def noting_signals(*, announce: bool) -> Iterator[Signals]:
    """A second Ctrl-C raises."""
    signals = Signals()

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in signals.received:
            raise KeyboardInterrupt
        signals.received.append(number)
        if announce and len(signals.received) == 1:
            with suppress(OSError):  # The same signal may have ended the reader of a pipe.
                os.write(sys.stderr.fileno(), f"overspill: {signals.answer}\n".encode())

    before = {number: signal.signal(number, note) for number in stop_signals()}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
