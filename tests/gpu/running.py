"""Runs a suite, and goes on after a test that hangs or crashes."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from suites import Native, Suite
from verdicts import Outcome, Verdict

_ANNOUNCEMENT = re.compile(r"\[ +(LISTED|RUN|OK|FAILED|SKIPPED|FIGURES) +\] (.+)")
_ENDINGS = {"OK": Verdict.PASSED, "FAILED": Verdict.FAILED, "SKIPPED": Verdict.SKIPPED}
_OUTSIDE = "(outside any test)"
_GRACE_SECONDS = 3


@dataclass
class Limits:
    #: For one test, in seconds.
    patience: float
    #: On the monotonic clock. No test starts after it.
    last_start: float


class _Follower:
    """Reads one process's announcements from the log into the outcome."""

    def __init__(self, suite: Suite, log: BinaryIO, outcome: Outcome) -> None:
        self._native, self._log, self._outcome = isinstance(suite, Native), log, outcome
        self._unfinished_line = b""
        self.running: str | None = None
        self.began = time.monotonic()
        self.ended: list[Verdict] = []

    def catch_up(self) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + self._log.read()).split(b"\n")
        for line in lines:
            if found := _ANNOUNCEMENT.search(line.decode(errors="replace")):
                self._note(*found.groups())

    def _note(self, word: str, text: str) -> None:
        tests = self._outcome.tests
        name = text.split()[0].rstrip(",") if self._native else text
        if word == "FIGURES":
            self._outcome.figures.append(tuple(json.loads(text)))
        elif word == "LISTED":
            tests.setdefault(name, Verdict.NOT_STARTED)
        elif word == "RUN":
            self.running, self.began = name, time.monotonic()
        elif name == self.running or not self._native:  # Google Test repeats names at its end.
            tests[name] = _ENDINGS[word]
            self.ended.append(tests[name])
            self.running, self.began = None, time.monotonic()


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it started, which would otherwise stay on the GPUs."""
    family = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
        process.wait(_GRACE_SECONDS)


def _watch(process: subprocess.Popen[bytes], follower: _Follower, limits: Limits) -> Verdict | None:
    """Returns why the process has to be ended, or None if it has ended by itself."""
    while True:
        exited = process.poll() is not None
        follower.catch_up()
        if exited:
            return None
        if time.monotonic() > follower.began + limits.patience:
            return Verdict.HUNG
        if follower.running and follower.began > limits.last_start:
            return Verdict.NOT_STARTED
        time.sleep(0.05)


def _run_once(suite: Suite, outcome: Outcome, log: Path, scratch: Path, limits: Limits) -> bool:
    """Returns whether a test has hung or crashed, so that a new process must take the rest."""
    done = [name for name, verdict in outcome.tests.items() if verdict is not Verdict.NOT_STARTED]
    words, variables = suite.command(done)
    variables |= {"OVERSPILL_TEST_DIR": str(scratch)}
    variables |= {"OVERSPILL_CHECK_PATIENCE": str(limits.patience)}
    with log.open("a", buffering=1) as writer, log.open("rb") as reader:
        settings = [f"{name}={value}" for name, value in variables.items()]
        print("$", shlex.join([*settings, *words]), file=writer)
        reader.seek(0, os.SEEK_END)
        follower = _Follower(suite, reader, outcome)
        try:
            process = subprocess.Popen(
                words,
                cwd=scratch,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                start_new_session=True,
            )
        except OSError as error:
            print(f"gpu-check: {error}", file=writer)
            outcome.tests[_OUTSIDE] = Verdict.FAILED
            return False
        try:
            cause = _watch(process, follower, limits)
        except BaseException:
            outcome.tests[follower.running or _OUTSIDE] = Verdict.INTERRUPTED
            raise
        finally:
            _end(process)
        status = process.returncode
        # pytest exits with 5 when it has no tests, which makes its own verdict.
        explained = status in (0, 5) or (status == 1 and Verdict.FAILED in follower.ended)
        if cause is None and (follower.running or not explained):
            cause = Verdict.CRASHED
        if cause is not None:
            name = follower.running or _OUTSIDE
            outcome.tests[name] = cause
            print(f"\ngpu-check: {name}: {cause.value}, exit status {status}", file=writer)
    return follower.running is not None and cause is not Verdict.NOT_STARTED


def run_suite(suite: Suite, outcome: Outcome, log: Path, scratch: Path, limits: Limits) -> None:
    """Fills in the outcome as it goes, so that it is true after an interruption too."""
    start = time.monotonic()
    if start > limits.last_start:
        return
    outcome.tests = dict.fromkeys(suite.listed(), Verdict.NOT_STARTED)
    outcome.tests |= {f"(install {name})": Verdict.LIBRARY_MISSING for name in suite.missing()}
    outcome.started = True
    try:
        while _run_once(suite, outcome, log, scratch, limits):
            if not outcome.count(Verdict.NOT_STARTED) or time.monotonic() > limits.last_start:
                break
    finally:
        outcome.seconds = time.monotonic() - start
