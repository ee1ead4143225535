"""The checker behind `scripts/gpu-check`, on suites that go wrong."""

import math
import re
import sys
import time
from pathlib import Path

import psutil
import pytest

from places import ROOT

sys.path.append(str(ROOT / "tests/gpu"))
from check import check
from parts import LIKELIEST, NAMES, SAVINGS, parts
from running import Limits
from suites import Native, Python

#: Talks as a program of Google Test's does. Each test does what its name says.
NATIVE = """
import fnmatch, os, sys, time
assert os.environ["CUDA_MODULE_LOADING"] == "EAGER"
wanted, unwanted = (p.split(":") for p in sys.argv[1].partition("=")[2].split("-"))
names = ["Passes", "Fails", "Hangs", "Crashes", "Skips", "ComesLast"]
def among(name, patterns):
    return any(fnmatch.fnmatch(f"On/Toy.{name}/Gpu", pattern) for pattern in patterns)
names = [name for name in names if among(name, wanted) and not among(name, unwanted)]
if "--gtest_list_tests" in sys.argv:
    print("Running main()", "On/Toy.", *(f"  {n}/Gpu  # GetParam() = 2" for n in names), sep="\\n")
    sys.exit()
for name in names:
    print(f"[ RUN      ] On/Toy.{name}/Gpu", flush=True)
    if name == "Hangs":
        time.sleep(600)
    if name == "Crashes":
        os.kill(os.getpid(), 9)
    end = {"Fails": "[  FAILED  ] %s, where GetParam() = 2", "Skips": "[  SKIPPED ] %s"}
    print(end.get(name, "[       OK ] %s") % f"On/Toy.{name}/Gpu", "(0 ms)", flush=True)
print("[  FAILED  ] 1 test, listed below:" * ("Fails" in names))
sys.exit("Fails" in names)
"""

PYTHON = """
import atexit, os, subprocess, time
import pytest

def test_passes(record_property):
    record_property("Speeds", {"lane": "disk"})

@pytest.mark.parametrize("case", ["in two words"])
def test_fails(case):
    print("the first words", "and more " * 9000)
    assert 6 * 7 == 41

def test_hangs():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("child", child.pid)
    time.sleep(600)

def test_crashes():
    os.kill(os.getpid(), 9)

def test_leaves_quietly():
    os._exit(0)

def test_skips():
    pytest.skip()

def test_comes_last():
    pass

def test_spoils_the_exit():
    atexit.register(os._exit, 139)

def test_takes_until_the_deadline():
    time.sleep(max(0, float(os.environ["DEADLINE"]) - time.monotonic()) + 0.2)

def test_is_too_late():
    time.sleep(600)
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "test_toy.py").write_text(PYTHON)

    def suite(choice, **variables):
        variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return Python("toy", [tmp_path / "test_toy.py"], choice, variables)

    return suite


@pytest.fixture
def native(tmp_path):
    (tmp_path / "toy").write_text(f"#!{sys.executable}{NATIVE}")
    (tmp_path / "toy").chmod(0o755)
    return lambda *patterns: Native("toy", tmp_path / "toy", patterns)


@pytest.fixture
def run(tmp_path):
    def running(patience=120, last_start=math.inf, **suites):
        places = {"logs": tmp_path, "report_file": tmp_path / "report.md", "scratch": tmp_path}
        chosen = {part: [suite] for part, suite in suites.items()}
        status = check(chosen, "", Limits(patience, last_start), **places)
        return status, (tmp_path / "report.md").read_text()

    return running


def faults(report):
    lines = [line.split("`") for line in report.splitlines() if line.startswith("- ")]
    return {name.split("::")[-1]: verdict.strip("-: ") for verdict, name, _ in lines}


def test_suites_that_pass_give_0_and_their_figures(run, python, native):
    status, report = run(a=python("passes or skips"), b=native("*Passes*", "*Skips*"))
    assert (status, report.splitlines()[-1]) == (0, "0 faults.")
    assert report.count("toy | passed | 1 | 0 | 1 | 0 |") == 2
    assert "## Skipped\n\n`On/Toy.Skips/Gpu`, `" in report
    assert "## Speeds\n\n| lane |\n| --- |\n| disk |" in report


def test_each_python_test_that_goes_wrong_is_named_and_the_rest_still_run(run, python, tmp_path):
    status, report = run(10, a=python("not (spoils or deadline or late)"))
    assert status == 1 and "| a: toy | HUNG | 2 | 4 | 1 | 0 |" in report
    assert faults(report) == {
        "test_fails[in two words]": "FAILED",
        "test_hangs": "HUNG",
        "test_crashes": "CRASHED",
        "test_leaves_quietly": "CRASHED",
    }
    log = (tmp_path / "a-toy.log").read_text()
    assert all(part in log for part in ("the first words", "== 41", "in test_hangs"))
    child = int(log.split("\nchild ")[1].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"


def test_each_native_test_that_goes_wrong_is_named_and_the_rest_still_run(run, native):
    status, report = run(3, a=native("*"))
    assert status == 1 and "| a: toy | HUNG | 2 | 3 | 1 | 0 |" in report
    assert faults(report) == {
        "On/Toy.Fails/Gpu": "FAILED",
        "On/Toy.Hangs/Gpu": "HUNG",
        "On/Toy.Crashes/Gpu": "CRASHED",
    }


def test_a_suite_that_shows_nothing_or_ends_badly_is_no_pass(run, python, native, tmp_path):
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    status, report = run(
        a=python("skips"),
        b=python("nothing_of_this_name"),
        c=native("Nothing"),
        d=python("spoils"),
        e=Python("toy", [tmp_path / "test_broken.py"]),
        f=Native("toy", tmp_path / "missing", ["*"]),
    )
    verdicts = [line.split(" | ")[1] for line in report.splitlines() if ": toy |" in line]
    assert (status, verdicts) == (1, [*["NOTHING RAN"] * 3, "CRASHED", "FAILED", "FAILED"])
    assert "test_broken.py`" in report


def test_a_suite_that_lacks_its_library_says_so_and_is_no_pass(run, python):
    suite = python("passes or skips")
    suite.needs = ["json", "no_such_module"]
    status, report = run(a=suite)
    assert (status, faults(report)) == (1, {"(install no_such_module)": "LIBRARY MISSING"})
    assert "| a: toy | LIBRARY MISSING | 1 | 1 | 1 | 0 |" in report


def test_what_time_did_not_allow_is_not_started_and_not_a_pass(run, python):
    deadline = time.monotonic() + 2
    late = python("deadline or late", DEADLINE=str(deadline))
    status, report = run(last_start=deadline, a=late, b=python("passes"))
    assert (status, faults(report)) == (3, {})
    assert "| a: toy | NOT STARTED |" in report
    assert "| b: toy | NOT STARTED | 0 | 0 | 0 | all |" in report
    assert report.splitlines()[-1].startswith("INCOMPLETE") and "`--only a b`" in report


@pytest.mark.parametrize("gpus", [1, 8])
def test_on_gpus_nothing_is_sampled_and_both_sides_are_delayed(gpus):
    every = parts(Path("program"), [], gpus)
    assert tuple(every) == NAMES and bool(every["ranks"]) == (gpus > 1)
    suites = [suite for part in every.values() for suite in part]
    for suite in suites:
        assert isinstance(suite, Native) or (
            not suite.sample and all(map(Path.exists, suite.files))
        )
    for delay in ("OVERSPILL_STREAM_DELAY_US", "OVERSPILL_TEST_TRAINER_DELAY_US"):
        assert {type(suite) for suite in suites if [*suite.variables] == [delay]} == {
            Native,
            Python,
        }


def test_the_first_part_names_tests_that_exist():
    (_, suite, *_) = parts(Path("program"), [], 1)["first"]
    source = "".join(file.read_text() for file in suite.files)
    assert [word for word in LIKELIEST if not re.search(rf"def test_\w*{word}", source)] == []


def test_the_memory_part_names_suites_that_exist_and_only_it_runs_qlora():
    source = "".join(file.read_text() for file in (ROOT / "tests").glob("cpp/*.cpp"))
    for group, *_ in SAVINGS.values():
        assert re.search(rf"INSTANTIATE_TEST_SUITE_P\(\w+, {group}\w*, kEveryKind", source), group
    suites = [suite for part in parts(Path("program"), [], 2).values() for suite in part]
    (qlora,) = (s for s in suites if "test_quantized.py" in str(getattr(s, "files", "")))
    assert "bitsandbytes" in qlora.needs
