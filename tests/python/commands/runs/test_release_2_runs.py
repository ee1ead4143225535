"""Runs that release 0.2.0 saved after two steps. went-on.json has its losses up to the ninth.

They had --seq-len 128 --lr 0.02 --weight-decay 0.5, and one of them --lora-rank 2.
"""

import json
import shutil
from pathlib import Path

import pytest

import overspill
from commands.runs.test_train_command import metrics
from overspill._commands.runs.old_runs import complete_position
from overspill._commands.runs.resume import Resumption
from overspill._library.checkpoints.save_and_load import read_shared
from places import ROOT
from processes import succeed

FIXTURES = ROOT / "tests/fixtures"
WENT_ON = json.loads((FIXTURES / "runs-0.2.0/went-on.json").read_text())


def release_of(out):
    return Resumption(out, resume=True).position.release


@pytest.mark.parametrize("kind", WENT_ON)
def test_a_run_goes_on_to_the_same_losses(kind, scratch):
    folder = shutil.copytree(FIXTURES / "runs-0.2.0", scratch / "runs")
    out = folder / f"{kind}-run"
    words = ["train", "--model", folder / "base", "--data", folder / "chats.jsonl", "--out", out]
    for steps in (5, 9):
        succeed(*words, "--resume", "--device", "cpu", "--steps", steps)
    assert [row["loss"] for row in metrics(out)] == pytest.approx(WENT_ON[kind], rel=1e-5)
    assert release_of(out) == "0.2.0"


@pytest.mark.parametrize(
    ("run", "data", "decays"),
    [
        ("runs-0.1.0/text-run", "text", [0.25]),
        ("runs-0.2.0/whole-run", "chats.jsonl", [0.25]),
        ("runs-0.2.0/new-run", "chats.jsonl", [0.25, 0]),
    ],
)
def test_a_run_keeps_the_groups_that_it_began_with(run, data, decays, scratch):
    folder = shutil.copytree((FIXTURES / run).parent, scratch / "runs")
    out = folder / Path(run).name
    words = ["train", "--model", folder / "base", "--data", folder / data, "--out", out, "--resume"]
    words += ["--device", "cpu", "--save-every", 9, "--weight-decay", 0.25]
    for steps in (3, 4):
        succeed(*words, "--steps", steps)
        latest = overspill.latest_checkpoint(out / "checkpoints")
        groups = read_shared(overspill._core.Checkpoint(latest), latest)["groups"]
        assert [group["settings"]["weight_decay"] for group in groups] == decays
        assert "model.norm.weight" in groups[-1]["params"]


def test_the_release_that_began_a_run_is_known(scratch):
    assert release_of(FIXTURES / "runs-0.1.0/text-run") == "0.1.0"
    assert complete_position({"began_in_release_1": True}, {})["release"] == "0.1.0"
    assert release_of(scratch) not in ("0.1.0", "0.2.0")
