"""Overspill works without pyarrow and matplotlib, and what needs them names the extra at once."""

import subprocess
import sys
import tomllib

import pytest

from places import ROOT

PROGRAM = """
import os, sys
from contextlib import redirect_stderr
sys.modules["pyarrow"] = sys.modules["matplotlib"] = None  # Importing them now fails.
import torch, overspill
from overspill._commands.cli import main

model = torch.nn.Linear(2, 2)
with overspill.offload(model, device="cpu"):
    optimizer = overspill.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
with redirect_stderr(sys.stdout):
    for words in sys.argv[1:]:
        assert main([*words.split(), "--model", "./nowhere", "--out", "out"]) == 2
sys.stdout.flush()
os._exit(0)
"""


def test_a_missing_extra_is_named_before_the_model_is_opened(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("text.txt", "data/a.txt", "data/b.parquet"):
        (tmp_path / name).write_text("some text")
    expected = {
        "train --data data/b.parquet": "pip install 'overspill[parquet]'",
        "train --data text.txt --eval-data data": "pip install 'overspill[parquet]'",
        "compare": "pip install 'overspill[chart]'",
        "train --data text.txt": "no model at './nowhere'",
    }
    words = [sys.executable, "-c", PROGRAM, *expected]
    lines = subprocess.check_output(words, cwd=tmp_path, text=True, timeout=240).splitlines()
    for line, phrase in zip(lines, expected.values(), strict=True):
        assert phrase in line


@pytest.mark.parametrize(("extra", "package"), [("parquet", "pyarrow"), ("chart", "matplotlib")])
def test_only_extras_install_them(extra, package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"][extra]
    assert requirement.startswith(package)
    assert requirement in project["optional-dependencies"]["dev"]
    assert not any(each.startswith(package) for each in project["dependencies"])
