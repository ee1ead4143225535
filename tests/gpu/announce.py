"""A plugin that makes pytest announce each test as Google Test does, as soon as it starts or ends.

A process that hangs or crashes never writes its summary, so the log is all there is to go by.
"""

from __future__ import annotations

import faulthandler
import json
import os
import signal
from collections.abc import Generator

import pytest

#: The tests to leave out, as JSON, and whether to take only the first of each file.
DONE, SAMPLE = "OVERSPILL_CHECK_DONE", "OVERSPILL_CHECK_SAMPLE"

_log = os.fdopen(os.dup(1), "w")
_outcomes: set[str] = set()


def _say(word: str, text: object) -> None:
    print(f"\n[ {word} ] {text}", file=_log, flush=True)


def pytest_configure() -> None:
    faulthandler.register(signal.SIGTERM, _log, chain=True)  # Shows where a test hangs.


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> Generator[None, None, None]:
    yield
    if os.environ.get(SAMPLE):
        firsts = {item.path: item for item in reversed(items)}
        items[:] = [item for item in items if item is firsts[item.path]]
    done = json.loads(os.environ.get(DONE, "[]"))
    items[:] = [item for item in items if item.nodeid not in done]
    for item in items:
        _say("LISTED", item.nodeid)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        print(report.longreprtext, file=_log)
        _say(report.outcome.upper(), report.nodeid)


def pytest_runtest_logstart(nodeid: str) -> None:
    _outcomes.clear()
    _say("RUN", nodeid)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _outcomes.add(report.outcome)
    if not report.passed:
        print(report.longreprtext, file=_log)
    if report.when == "teardown":
        for table, row in report.user_properties:
            _say("FIGURES", json.dumps([table, row]))
        worst = [word.upper() for word in ("failed", "skipped") if word in _outcomes]
        _say(worst[0] if worst else "OK", report.nodeid)
