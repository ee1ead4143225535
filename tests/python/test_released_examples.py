"""The examples of release 0.1.0 run unchanged. tests/cpp/check_package has the one in C++."""

import hashlib
from pathlib import Path

import pytest

import test_examples

RELEASED = Path(__file__).parents[1] / "fixtures/examples-0.1.0"


def run_released(name, *words):
    test_examples.EXAMPLES = RELEASED
    test_examples.run_example(name, *words)


def test_the_copies_are_as_released():
    files = b"".join(file.read_bytes() for file in sorted(RELEASED.glob("*.*")))
    assert hashlib.sha256(files).hexdigest().startswith("e5965afaaa5616e3")


@pytest.mark.parametrize("name", sorted(file.name for file in RELEASED.glob("*.py")))
def test_a_released_example_is_still_the_current_one_or_runs(name, tiny, scratch, monkeypatch):
    test = test_examples.test_the_example_learns_and_saves
    current = test_examples.EXAMPLES / name
    if current.exists() and current.read_bytes() == (RELEASED / name).read_bytes():
        (cases,) = (mark.args[1] for mark in test.pytestmark if mark.name == "parametrize")
        assert name in cases, "Nothing runs this example."
    else:
        monkeypatch.setattr(test_examples, "run_example", run_released)
        test(name, tiny, scratch)
