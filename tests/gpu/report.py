"""The report, and the exit status that goes with it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from suites import Suite
from verdicts import Outcome, Verdict

FINE, FAULTY, INCOMPLETE = 0, 1, 3


@dataclass
class Entry:
    part: str
    suite: Suite
    log: Path
    outcome: Outcome = field(default_factory=Outcome)

    @property
    def title(self) -> str:
        return f"{self.part}: {self.suite.name}"

    @property
    def incomplete(self) -> bool:
        return not self.outcome.started or self.outcome.count(Verdict.NOT_STARTED) > 0


def status(entries: list[Entry]) -> int:
    if any(entry.outcome.faults for entry in entries):
        return FAULTY
    return INCOMPLETE if not entries or any(entry.incomplete for entry in entries) else FINE


def _table(rows: list[dict[str, object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        return f"| {' | '.join(map(str, cells))} |"

    names = list(dict.fromkeys(name for row in rows for name in row))
    body = (line(row.get(name, "") for name in names) for row in rows)
    return "\n".join([line(names), line(["---"] * len(names)), *body])


def _row(entry: Entry) -> dict[str, object]:
    outcome = entry.outcome
    return {
        "suite": entry.title,
        "verdict": outcome.verdict.value,
        "passed": outcome.count(Verdict.PASSED),
        "faults": len(outcome.faults),
        "skipped": outcome.count(Verdict.SKIPPED),
        "not started": outcome.count(Verdict.NOT_STARTED) if outcome.started else "all",
        "seconds": round(outcome.seconds),
    }


def _conclusion(entries: list[Entry]) -> str:
    count = sum(len(entry.outcome.faults) for entry in entries)
    faults = f"{count} fault{'s' * (count != 1)}"
    if parts := dict.fromkeys(entry.part for entry in entries if entry.incomplete):
        return (
            f"INCOMPLETE: {faults} so far, and some tests were not started. Run them with "
            f"`--only {' '.join(parts)}`, or give more `--minutes`."
        )
    return f"{faults}." if entries else "INCOMPLETE: there was nothing to run."


def text(introduction: str, entries: list[Entry]) -> str:
    sections = ["# GPU check", introduction, _table([_row(entry) for entry in entries])]
    faults = [
        f"- {verdict.value}: `{name}`, in {entry.title}. See {entry.log}"
        for entry in entries
        for name, verdict in entry.outcome.faults.items()
    ]
    tables: dict[str, list[dict[str, object]]] = {}
    for entry in entries:
        for name, row in entry.outcome.figures:
            if row not in tables.setdefault(name, []):
                tables[name].append(dict(row))
    for name, rows in tables.items():
        sections += [f"## {name}", _table(rows)]
    tests = (test for entry in entries for test in entry.outcome.tests.items())
    if skipped := sorted({name for name, verdict in tests if verdict is Verdict.SKIPPED}):
        sections += ["## Skipped", ", ".join(f"`{name}`" for name in skipped)]
    if faults:
        sections += ["## Faults", "\n".join(faults)]
    return "\n\n".join([*sections, _conclusion(entries)]) + "\n"
