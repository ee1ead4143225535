"""What can become of a test, and what that makes of its suite."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum


class Verdict(Enum):
    """From worst to best."""

    HUNG = "HUNG"
    CRASHED = "CRASHED"
    FAILED = "FAILED"
    INTERRUPTED = "INTERRUPTED"
    LIBRARY_MISSING = "LIBRARY MISSING"
    EMPTY = "NOTHING RAN"
    NOT_STARTED = "NOT STARTED"
    PASSED = "passed"
    SKIPPED = "skipped"

    @property
    def is_fault(self) -> bool:
        return self not in (Verdict.NOT_STARTED, Verdict.PASSED, Verdict.SKIPPED)


@dataclass
class Outcome:
    """Of one suite."""

    tests: dict[str, Verdict] = field(default_factory=dict)
    #: Rows of the report's tables, by the tables' names.
    figures: list[tuple[str, dict[str, str]]] = field(default_factory=list)
    started: bool = False
    seconds: float = 0

    @property
    def verdict(self) -> Verdict:
        if not self.started:
            return Verdict.NOT_STARTED
        worst = min(self.tests.values(), key=list(Verdict).index, default=Verdict.SKIPPED)
        return Verdict.EMPTY if worst is Verdict.SKIPPED else worst

    @property
    def faults(self) -> dict[str, Verdict]:
        if self.verdict is Verdict.EMPTY:
            return {"(the whole suite)": Verdict.EMPTY}
        return {name: verdict for name, verdict in self.tests.items() if verdict.is_fault}

    def count(self, verdict: Verdict) -> int:
        return list(self.tests.values()).count(verdict)
