"""How to start the two kinds of suite, leaving out the tests that have been run."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).parent

Command = tuple[list[str], dict[str, str]]


def _before(variable: str, paths: Sequence[Path]) -> dict[str, str]:
    return {variable: ":".join(filter(None, [*map(str, paths), os.environ.get(variable)]))}


@dataclass
class Native:
    """Google Test's."""

    name: str
    program: Path
    patterns: Sequence[str]
    libraries: Sequence[Path] = ()
    variables: Mapping[str, str] = field(default_factory=dict)

    def command(self, done: Collection[str]) -> Command:
        choice = f"--gtest_filter={':'.join(self.patterns)}-{':'.join([*done, '*DISABLED_*'])}"
        variables = _before("LD_LIBRARY_PATH", [self.program.parent, *self.libraries])
        # Ranks are threads here. Loading a kernel lazily would wait for a peer's spinning one.
        variables["CUDA_MODULE_LOADING"] = "EAGER"
        words = [str(self.program), choice, "--gtest_color=no", "--gtest_brief=0"]
        return words, variables | dict(self.variables)

    def missing(self) -> list[str]:
        return []

    def listed(self) -> list[str]:
        words, variables = self.command([])
        try:
            text = subprocess.check_output(
                [*words, "--gtest_list_tests"], env=os.environ | variables, text=True, timeout=60
            )
        except (OSError, subprocess.SubprocessError):
            return []  # Running it will fail too, and log why.
        names, group = [], ""
        for line in filter(str.strip, text.splitlines()):
            if line.startswith(" "):
                names.append(group + line.split()[0])
            else:
                group = line.split()[0]
        return names


@dataclass
class Python:
    """pytest's."""

    name: str
    files: Sequence[Path]
    choice: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    #: Whether to run only the first test of each file.
    sample: bool = False
    marks: str = "not slow"
    #: Modules without which its tests would skip, and the rest of them would pass for it.
    needs: Sequence[str] = ()

    def command(self, done: Collection[str]) -> Command:
        words = [sys.executable, "-m", "pytest", "-q", "--capture=no", "--tb=short", "-rN"]
        words += ["-p", "no:cacheprovider", "-p", "announce", "--continue-on-collection-errors"]
        words += ["--basetemp=pytest", "-k", self.choice, "-m", self.marks, *map(str, self.files)]
        variables = _before("PYTHONPATH", [HERE, HERE.parent / "python", HERE.parents[1] / "bench"])
        variables |= {"PYTHONUNBUFFERED": "1", "PYTEST_ADDOPTS": ""}
        variables["OVERSPILL_CHECK_DONE"] = json.dumps(list(done))
        variables["OVERSPILL_CHECK_SAMPLE"] = "1" * self.sample
        return words, variables | dict(self.variables)

    def missing(self) -> list[str]:
        return [module for module in self.needs if importlib.util.find_spec(module) is None]

    def listed(self) -> list[str]:
        """Collecting takes seconds, so the run itself lists them."""
        return []


Suite = Native | Python
