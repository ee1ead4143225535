"""The check of the C++ layers fails when it should."""

import subprocess
import sys

import pytest

from places import ROOT

CHECK = ROOT / "scripts/check_layers.py"


def check(folder, files):
    for name, header in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"#include {header}\n")
    return subprocess.run(
        [sys.executable, CHECK, *files], cwd=folder, capture_output=True, text=True, check=False
    )


def test_includes_that_point_down_pass(tmp_path):
    files = {"src/engine/a.h": '"src/graph/b.h"', "src/graph/b.h": '"overspill/tier.h"'}
    assert check(tmp_path, files).returncode == 0


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"src/graph/a.h": '"src/schedule/b.h"'}, "may not include src/schedule/b.h"),
        ({"src/graph/a.h": "<src/schedule/b.h>"}, "may not include src/schedule/b.h"),
        ({"src/graph/a.h": '"src/graph/../plan/b.h"'}, "may not include"),
        ({"src/checkpoint/a.h": '"src/schedule/b.h"'}, "may not include src/schedule/b.h"),
        ({"src/schedule/a.h": '"src/calls/b.h"'}, "may not include src/calls/b.h"),
        ({"src/files/a.h": '"src/checkpoint/b.h"'}, "may not include src/checkpoint/b.h"),
        ({"src/weights/a.h": '"src/checkpoint/b.h"'}, "may not include src/checkpoint/b.h"),
        ({"src/plan/a.h": '"src/plan/b.h"', "src/plan/b.cpp": '"src/plan/a.h"'}, "circle"),
        ({"src/plan/a.h": "<nccl.h>"}, "belongs in src/comm/nccl"),
        ({"src/new/a.h": "<vector>"}, "no layer"),
    ],
)
def test_a_planted_violation_fails(files, fault, tmp_path):
    result = check(tmp_path, files)
    assert result.returncode == 1
    assert fault in result.stderr
