import math
import re
import runpy
import sys

import pytest

from integrations.trainers.test_trainer import launched
from places import ROOT

EXAMPLES = ROOT / "examples"


def run_example(name, *words):
    sys.argv = [name, *map(str, words)]
    with open(words[1] / "log", "a", buffering=1) as sys.stdout:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    sys.stdout = sys.__stdout__


@pytest.mark.parametrize("name", sorted(file.name for file in EXAMPLES.glob("*.py")))
def test_the_example_learns_and_saves(name, tiny, scratch):
    launched(
        2 if name.endswith("loop.py") else 1, run_example, name, tiny, scratch, scratch / "out"
    )
    losses = [
        float(x) for x in re.findall(r"[ ']loss'?:? '?([\d.]+)", (scratch / "log").read_text())
    ]
    assert len(losses) == 8
    assert sum(losses[4:]) < sum(losses[:4])
    assert name != "dpo.py" or losses[0] == pytest.approx(math.log(2), abs=1e-4)
    weights = "adapter_model.safetensors" if name == "lora.py" else "model.safetensors"
    assert (scratch / "out" / weights).exists()
