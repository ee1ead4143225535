"""Runs that release 0.1.0 saved after two steps. went-on.json has what it did in the next seven."""

import json
import shutil
from pathlib import Path

import pytest
import transformers

from commands.runs.test_train_command import metrics
from overspill._commands.cli import main
from overspill._commands.data.layouts import IGNORED
from overspill._commands.steps import loop
from places import ROOT
from processes import command, succeed

FIXTURE = ROOT / "tests/fixtures/runs-0.1.0"
WENT_ON = json.loads((FIXTURE / "went-on.json").read_text())


@pytest.fixture
def resume(scratch):
    folder = shutil.copytree(FIXTURE, scratch / "runs")

    def words(data, *flags):
        out = folder / f"{Path(data).stem}-run"
        places = ["--model", folder / "base", "--data", folder / data, "--out", out]
        return [str(word) for word in ("train", *places, "--resume", "--device", "cpu", *flags)]

    return words


def test_a_run_on_text_goes_on_to_the_same_losses(resume, scratch):
    said = succeed(*resume("text", "--steps", 5)).err
    assert "'c.csv'" in said and "corrected" not in said and "differs" not in said
    succeed(*resume("text", "--steps", 9))
    losses = [row["loss"] for row in metrics(scratch / "runs/text-run")]
    assert losses == pytest.approx(WENT_ON["text losses"], rel=1e-5)
    assert "had --packing joined" in command(*resume("text", "--packing", "whole")).err
    (scratch / "runs/text/a.txt").write_text("Other text.")
    assert "other data" in command(*resume("text")).err


def test_a_run_on_chats_keeps_its_sequences_with_the_mask_corrected(resume, monkeypatch, capsys):
    seen, take_step = [], loop.take_step
    monkeypatch.setattr(
        loop, "take_step", lambda *given: seen.extend(given[3]) or take_step(*given)
    )
    for steps in (4, 9):
        assert main(resume("chats.jsonl", "--steps", steps)) == 0
        assert "2 of the rows learn other tokens from here on" in capsys.readouterr().err
    decode = transformers.AutoTokenizer.from_pretrained(FIXTURE / "base").decode
    assert [decode(row) for batch in seen for row in batch.inputs] == WENT_ON["chat sequences"]
    learned = "".join(decode(batch.targets[batch.targets != IGNORED]) for batch in seen)
    assert "O" in learned and "W" not in learned  # The call's Oslo, and the reply "Wrong."
