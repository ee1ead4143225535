"""`overspill train` when it is killed, stopped and resumed."""

import glob
import json
import random
import re
import shutil
import signal
import time

import pytest
import safetensors.torch

import overspill
from commands.runs.test_train_command import job, metrics, run_as_ranks
from processes import DEADLINE, GPUS, command, started_command, succeed
from twins import assert_same_bits


def outcome(out):
    (file,) = overspill.latest_checkpoint(out / "checkpoints").glob("*.safetensors")
    state = {k: v for k, v in safetensors.torch.load_file(file).items() if "extra" not in k}
    return state, [[row[key] for key in ("step", "loss", "lr")] for row in metrics(out)]


def wait_for(condition, process):
    deadline = time.monotonic() + DEADLINE
    while not condition() and process.is_alive():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def state_files(out):
    """Path.glob raises if the run removes a checkpoint meanwhile."""
    return {out / name for name in glob.glob("checkpoints/*/state-*", root_dir=out)}


def unfinished_saves(out):
    states = {file.parent for file in state_files(out)}
    return {place for place in states if not (place / "manifest.json").exists()}


@pytest.mark.parametrize("kills", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_a_run_that_is_killed_at_random_resumes_to_the_same_bits(kills, dropping, text, scratch):
    flags = ["--steps", 4 * kills, "--lr", 3e-3, "--warmup-steps", 9, "--schedule", "cosine"]
    flags += ["--save-every", 2, "--resume", "--optimizer", "nvme", "--nvme-dirs", scratch]
    succeed(*job(dropping, text, scratch / "whole"), *flags, "--save-every", 1000)
    out, draw, inside = scratch / "torn", random.Random(0), 0
    for kill in range(kills):
        before = state_files(out)
        with started_command(*job(dropping, text, out), *flags) as (process, finish):
            wait_for(lambda: state_files(out) - before, process)  # noqa: B023
            time.sleep(draw.uniform(0, 0.004 if kill % 2 else 0.08))
            process.kill()
            assert finish().status == -signal.SIGKILL
        inside += bool(unfinished_saves(out))
    print(f"{inside} of {kills} kills were inside a save")
    succeed(*job(dropping, text, out), *flags)
    assert_same_bits(outcome(out), outcome(scratch / "whole"))
    assert len(list((out / "checkpoints").iterdir())) == 2
    assert inside > 0


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_the_run_goes_on_without_the_first_weights(
    number, ranks, dropping, text, scratch
):
    if 0 < GPUS < ranks:
        pytest.skip("two ranks need two GPUs")
    words = job(dropping, text, scratch)
    flags = ["--steps", 9999, "--lr", 0.004, "--nproc", ranks]
    with started_command(*words, *flags) as (process, finish):
        log = scratch / "metrics.jsonl"
        wait_for(lambda: log.exists() and log.read_text().count("\n") >= 2, process)
        process._popen._send_signal(number)
        result = finish()
    assert (result.status, result.out.count("add --resume")) == (128 + number, 1), result.err
    steps = len(metrics(scratch))
    assert overspill.latest_checkpoint(scratch / "checkpoints").name == f"step-{steps:08}"

    assert "Add --resume" in command(*words).err
    assert "other data" in command(*words, "--resume", "--seed", 1).err
    (dropping / "model.safetensors").unlink()
    succeed(*words, "--resume", "--steps", steps + 2)
    assert [(row["step"], row["lr"]) for row in metrics(scratch)] == [
        (step + 1, 0.004) for step in range(steps + 2)
    ]
    succeed("export", scratch, scratch / "exported")
    assert (scratch / "exported/tokenizer.json").exists()


def test_a_resumed_run_keeps_its_moments_unless_told_otherwise(dropping, text, scratch):
    def train(out, steps, *flags):
        words = [*job(dropping, text, scratch / out), "--save-every", 9, "--resume"]
        said = succeed(*words, "--steps", steps, *flags).err
        latest = overspill.latest_checkpoint(scratch / out / "checkpoints")
        return overspill._core.Checkpoint(latest).moments, "converted" in said

    assert train("whole", 4, "--moments", "int8") == ("int8", False)
    train("parts", 2, "--moments", "int8")
    (scratch / "settings.json").write_text(json.dumps({"nvme_dirs": [str(scratch)]}))
    flags = ["--config", scratch / "settings.json"]
    assert train("parts", 4, *flags, "--activations", "nvme") == ("int8", False)
    assert_same_bits(outcome(scratch / "parts"), outcome(scratch / "whole"))
    (scratch / "settings.json").write_text(json.dumps({"moments": "fp32"}))
    assert train("parts", 5, *flags) == ("fp32", True)
    assert train("parts", 6, *flags, "--moments", "bf16") == ("bf16", True)


def test_a_resumed_run_keeps_its_stage_on_three_ranks_while_it_can(tiny, text, scratch):
    def train(out, steps, *flags):
        words = [*job(tiny, text, scratch / out), "--save-every", 9, "--resume", "--steps", steps]
        said = run_as_ranks(3, [*words, *flags], scratch)
        return int(re.search(r"stage (\d), 3 ranks", said)[1]), "no longer fits" in said

    assert train("whole", 2, "--stage", 1) == train("parts", 1, "--stage", 1) == (1, False)
    hints = ["--tokens", 99999, "--update", "host", "--write-moments", "backward"]
    assert train("parts", 2, *hints) == (1, False)
    weights = [
        (scratch / out / "model/model.safetensors").read_bytes() for out in ("whole", "parts")
    ]
    assert weights[0] == weights[1]
    assert train("parts", 3, "--weights", "host") == (3, True)


@pytest.mark.parametrize("setting", ["gradient_dtype", "reduce_dtype"])
def test_a_resumed_run_keeps_the_precision_of_its_sums(setting, train, scratch):
    def state(out, steps, *flags):
        words = train("--dtype", "bf16", "--accumulate", 3, "--stage", 2, "--resume", out=out)
        run_as_ranks(ranks, [*words, "--save-every", 9, "--steps", steps, *flags], scratch)
        files = overspill.latest_checkpoint(scratch / out / "checkpoints").glob("*.safetensors")
        return {
            k: v for k, v in safetensors.torch.load_file(min(files)).items() if "extra" not in k
        }

    ranks = 3 if setting == "reduce_dtype" else 1
    (file := scratch / "settings.json").write_text(json.dumps({setting: "fp32"}))
    whole = state("whole", 2, "--config", file)
    state("parts", 1, "--config", file)
    shutil.copytree(scratch / "parts", scratch / "changed")
    assert_same_bits(state("parts", 2), whole)
    with pytest.raises(AssertionError):
        assert_same_bits(state("changed", 2, f"--{setting.replace('_', '-')}", "same"), whole)


def test_a_step_keeps_its_sequences_on_another_number_of_ranks(train, scratch):
    flags = ["--lr", 0.01, "--save-every", 9, "--resume"]
    succeed(*train("--steps", 3, "--batch-size", 4, *flags, out="whole"))
    succeed(*train("--steps", 1, "--batch-size", 4, *flags))
    for ranks, steps in ((2, 2), (1, 3)):
        assert "now takes" not in run_as_ranks(ranks, train("--steps", steps, *flags), scratch)
    whole, parts = ([row["loss"] for row in metrics(scratch / out)] for out in ("whole", "out"))
    assert parts == pytest.approx(whole, rel=1e-5)
    assert "now takes 2 sequences" in succeed(*train("--steps", 4, "--accumulate", 1, *flags)).err
