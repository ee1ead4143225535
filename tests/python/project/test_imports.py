"""The commands start without importing what they do not use."""

import json
import subprocess
import sys

from places import ROOT

#: By `plan`. It does need PyTorch and transformers' models, to build the model without weights.
UNUSED = [
    "bitsandbytes",
    "datasets",
    "matplotlib",
    "overspill._commands.data.sources",
    "overspill._library.engine.engine",
    "overspill._commands.runs.run",
    "overspill.transformers",
    "pandas",
    "peft",
    "tensorboard",
    "transformers.trainer",
    "trl",
    "wandb",
]

PROGRAM = """
import json, os, sys
from overspill._commands.cli import main
try:
    status = main(sys.argv[1:])
except SystemExit as end:
    status = end.code
print(json.dumps([status, list(sys.modules)]), flush=True)
os._exit(0)
"""


def status_and_imports(*words):
    """In a new interpreter, since the fork server has imported everything."""
    command = [sys.executable, "-c", PROGRAM, *map(str, words)]
    output = subprocess.check_output(command, text=True, timeout=240)
    return json.loads(output.splitlines()[-1])


def test_plan_imports_only_what_it_uses():
    job = ["--model", ROOT / "models/llama-382m", "--machine", ROOT / "machines/8xh100.json"]
    status, imported = status_and_imports("plan", *job)
    assert status == 0 and "transformers.models.llama.modeling_llama" in imported
    assert [name for name in UNUSED if name in imported] == []


def test_help_and_a_mistyped_flag_need_no_pytorch():
    for words, expected in ((["--help"], 0), (["--model", "x", "--seq-lne", 1], 2)):
        status, imported = status_and_imports("plan", *words)
        assert status == expected and "torch" not in imported
