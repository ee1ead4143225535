"""The ways in which `overspill train` could lose a run."""

import collections
import gc
import glob
import io
import itertools
import json
import math
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import overspill
from commands.runs.test_resume_command import wait_for
from commands.runs.test_train_command import AUTO, job, metrics, run_as_ranks
from overspill._commands.cli import main
from overspill._commands.cli.arguments import parse
from overspill._commands.jobs.building import stored_model
from overspill._commands.jobs.job import read_job
from overspill._commands.jobs.lora import with_adapters
from overspill._commands.runs import free_space
from overspill._commands.steps import loop
from overspill._integrations.exports.description import UNUSED
from overspill._library.engine.engine import Engine
from processes import command, in_processes, started_command, succeed
from training_data import chats, write_rows


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.iterdir())


def losses(out):
    return [row["loss"] for row in metrics(out)]


def test_a_second_job_is_refused_until_the_first_is_dead(train, scratch):
    with started_command(*train("--steps", 10**6)) as (process, finish):
        wait_for((scratch / "out/metrics.jsonl").exists, process)
        for ranks in (1, 2):
            result = command(*train("--nproc", ranks))
            assert result.status == 2 and "Another job is using" in result.err
        process.kill()
        finish()
    succeed(*train("--steps", 1))


@pytest.mark.parametrize("flags", [[], ["--lora-rank", 2]], ids=["model", "adapter"])
def test_a_finished_model_is_replaced_only_with_overwrite(flags, train, scratch):
    def contents():
        files = [*(scratch / "out/model").iterdir(), scratch / "out/metrics.jsonl"]
        return {file: file.read_bytes() for file in files}

    succeed(*train("--steps", 2, *flags))
    finished = contents()
    for more in ([], ["--resume"]):  # Without a checkpoint, that starts a new run too.
        result = command(*train("--steps", 1, *more))
        assert result.status == 2 and "add --overwrite" in result.err
    assert contents() == finished
    succeed(*train("--steps", 1, "--overwrite", "--save-every", 1, *flags))
    assert contents() != finished and len(metrics(scratch / "out")) == 1
    assert "holds an earlier run" in command(*train("--overwrite")).err
    succeed(*train("--steps", 2, "--resume"))


def run_and_look_for_what_is_left(words):
    def held():
        files = [os.path.realpath(file) for file in glob.glob("/proc/self/fd/*")]
        mapped = Path("/proc/self/maps").read_text().splitlines()
        return [name for name in files + mapped if "scratch é" in name]

    assert main([str(word) for word in words]) == 0
    assert not held() and not multiprocessing.active_children()
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Engine]


def test_a_run_that_has_ended_holds_no_engine_file_or_worker(train, text, scratch):
    text.write_text(text.read_text() * 60)
    flags = ["--steps", 1, "--packing", "whole", "--optimizer", "nvme", "--nvme-dirs", scratch]
    in_processes(1, run_and_look_for_what_is_left, train(*flags))


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--dtype", "bf16", "--moments", "int8"],
        ["--lora-rank", 8],
        ["--lora-rank", 8, "--merge"],
    ],
)
def test_the_room_that_is_asked_for_is_what_is_written(flags, train, scratch):
    words = train("--steps", 1, "--save-every", 1, *flags)
    succeed(*words)
    described = read_job(parse([str(word) for word in words]), 1)
    estimates = free_space.sizes_of(described, with_adapters(described, stored_model(described)))
    for estimate, pattern in zip(
        estimates, ("checkpoints/*/state*", "model/*tensors"), strict=True
    ):
        (path,) = (scratch / "out").glob(pattern)
        with safetensors.safe_open(path, "pt") as file:
            keys = [key for key in file.keys() if "extra" not in key]  # noqa: SIM118
            assert estimate == pytest.approx(sum(file.get_tensor(k).nbytes for k in keys), rel=0.01)


def nearly_full():
    shutil.disk_usage = lambda _: collections.namedtuple("Usage", "free")(1_000_000)


def small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def tiny_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


@pytest.mark.parametrize(
    ("change", "status", "phrases"),
    [
        (nearly_full, 2, ["has 1 MB free", "--keep-checkpoints"]),
        (small_files, 2, ["only 100 kB", "ulimit"]),
        (tiny_files, 1, ["Cannot write", "/tokens'", "Free some space"]),
    ],
)
def test_a_lack_of_room_is_found_before_the_first_step(change, status, phrases, train, scratch):
    (line,) = run_as_ranks(
        1, train("--steps", 9, "--save-every", 2), scratch, status, change
    ).splitlines()
    assert all(phrase in line for phrase in phrases), line
    assert not (scratch / "out/metrics.jsonl").exists()


def sigterm_in_the_export():
    export = Engine.export
    Engine.export = lambda *a, **k: (os.kill(os.getpid(), signal.SIGTERM), export(*a, **k))


def test_sigterm_during_the_export_leaves_the_model(train, scratch):
    assert "once the model is" in run_as_ranks(
        1, train("--steps", 1), scratch, 0, sigterm_in_the_export
    )
    assert not AUTO.from_pretrained(scratch / "out/model", output_loading_info=True)[1][
        "missing_keys"
    ]


def test_an_export_that_fails_leaves_a_checkpoint(train, scratch):
    (scratch / "out").mkdir()
    (scratch / "out/model").touch()
    result = command(*train("--steps", 2))
    assert result.status and "step-00000002': add --resume" in result.err, result.err
    (scratch / "out/model").unlink()
    assert "0 steps" in succeed(*train("--resume")).out
    assert (scratch / "out/model/model.safetensors").exists()


@pytest.mark.parametrize(("steps", "ranks"), [(5, 1), (9, 2), (999, 1)])
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(steps, ranks, train, scratch):
    succeed(*train("--steps", 4, "--save-every", 1, "--keep-checkpoints", 1))
    finished = (scratch / "out/model/model.safetensors").read_bytes()
    words = train("--resume", "--steps", steps, "--lr", 1e38)
    assert "step-00000004': add --resume" in run_as_ranks(ranks, words, scratch, 1)
    assert len(metrics(scratch / "out")) == min(steps, 15)
    assert (steps_in(scratch / "out/checkpoints"), steps_in(scratch / "out/suspect")) == ([4], [5])
    assert (scratch / "out/model/model.safetensors").read_bytes() == finished
    succeed(*train("--resume", "--steps", 6))
    assert all(map(math.isfinite, losses(scratch / "out")))


def signal_at_call(number, function):
    calls = itertools.count(1)

    def signalling(*args, **kwargs):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGTERM)
        return function(*args, **kwargs)

    return signalling


def stop_in_the_first_step_with_the_log_closed():
    reader, writer = os.pipe()
    os.close(reader)
    sys.stderr = io.TextIOWrapper(io.FileIO(writer, "w"), write_through=True)
    loop.take_step = signal_at_call(1, loop.take_step)


def test_a_stop_saves_without_a_log_and_ruined_weights_are_not_resumed(train, scratch):
    succeed(*train("--steps", 2, "--save-every", 2))
    words = train("--resume", "--steps", 9, "--lr", 1e38)
    run_as_ranks(1, words, scratch, 143, stop_in_the_first_step_with_the_log_closed)
    assert steps_in(scratch / "out/checkpoints") == [2, 3]
    said = succeed(*train("--resume", "--steps", 4, "--lr", 1e-5)).err
    assert "step-00000003' give no finite gradient" in said
    assert all(map(math.isfinite, losses(scratch / "out")))


def killed_in_the_last_evaluation():
    def mean_loss(engine, model, batches, usual=loop.mean_loss):
        if engine.stats()["steps"]:
            os.kill(os.getpid(), signal.SIGTERM)
            next(iter(batches))
            os._exit(0)
        return usual(engine, model, batches)

    loop.mean_loss = mean_loss


def test_a_signal_in_the_last_evaluation_saves_at_once(train, text, scratch):
    words = train("--steps", 2, "--batch-size", 64, "--eval-data", text, "--resume")
    run_as_ranks(1, words, scratch, 0, killed_in_the_last_evaluation)
    assert steps_in(scratch / "out/checkpoints") == [2]
    succeed(*words)
    assert ["eval_loss" in row for row in metrics(scratch / "out")] == [False, True]


def test_out_may_lie_among_the_data(tiny, text, scratch):
    for steps in (1, 2):
        said = succeed(*job(tiny, scratch, scratch / "out"), "--steps", steps, "--overwrite").err
        assert "1 row of text" in said and "'out'" in said


def test_out_may_be_the_folder_of_the_data_and_evaluating_on_it_is_named(tiny, text, scratch):
    words = [*job(tiny, scratch, scratch), "--eval-data", text, "--save-every", 1, "--resume"]
    for steps in (1, 2):
        said = succeed(*words, "--batch-size", 64, "--steps", steps).err
        assert "1 row of text" in said and "is in --data too" in said
    assert "had --dtype fp32" in command(*words, "--dtype", "bf16").err


def test_a_new_model_gets_no_part_of_the_earlier_ones_tokenizer(train, tiny, text, scratch):
    succeed(*train("--steps", 1))
    base = shutil.copytree(tiny, scratch / "base")
    (base / "chat_template.jinja").unlink()
    succeed(*job(base, text, scratch / "out"), "--steps", 1, "--overwrite")
    assert transformers.AutoTokenizer.from_pretrained(scratch / "out/model").chat_template is None
    (base / "adapter_config.json").write_text("{}")
    result = command(*job(base, text, scratch / "other"))
    assert result.status == 2 and "an adapter beside a model" in result.err


def test_damage_is_set_aside_on_the_drive_that_the_checkpoints_link_to(train, scratch):
    for name in ("out", "drive"):
        (scratch / name).mkdir()
    (scratch / "out/checkpoints").symlink_to(scratch / "drive")
    succeed(*train("--steps", 2, "--save-every", 1))
    flip_a_bit(scratch / "drive/step-00000002")
    succeed(*train("--resume"))
    assert steps_in(scratch / "drive/damaged") == [2]
    assert "step-00000002'" in succeed(*train("--resume", "--steps", 3)).err


def flip_a_bit(checkpoint):
    file = max(checkpoint.glob("*.safetensors"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def test_verify_finds_a_changed_byte_in_the_tokenizer(train, scratch):
    succeed(*train("--steps", 2, "--save-every", 2))
    (file,) = scratch.glob("out/checkpoints/*/tokenizer/chat_template.jinja")
    file.write_text(file.read_text().replace("assistant", "assistent"))
    result = command("verify", scratch / "out")
    assert result.status == 2 and "chat_template.jinja' is damaged" in result.err


def test_resume_falls_back_past_damage_to_the_same_losses(tiny, scratch):
    data = write_rows(scratch / "chats.jsonl", chats(9))
    words = [*job(tiny, data, out := scratch / "out"), "--seq-len", 160, "--lr", 0.01]
    succeed(*words, "--epochs", 2, "--save-every", 2, "--keep-checkpoints", 3)
    expected = losses(out)
    first, second, third = sorted((out / "checkpoints").iterdir())
    flip_a_bit(second)
    os.truncate(next(third.glob("*.safetensors")), 1000)
    said = succeed(*words, "--resume").err
    assert f"Resuming from '{first}'" in said and said.count("It is passed over") == 2
    assert losses(out) == expected and len(steps_in(out / "damaged")) == 2
    for checkpoint in (out / "checkpoints").iterdir():
        flip_a_bit(checkpoint)
    result = command(*words, "--resume")
    assert result.status == 2 and "No checkpoint in" in result.err
    assert len(steps_in(out / "checkpoints")) == 3


def test_resume_keeps_the_attention_that_the_config_asks_for(tiny, text, scratch):
    base = shutil.copytree(tiny, scratch / "base")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"attn_implementation": "eager"}))
    for out, steps in (("a", 3), ("b", 1), ("b", 3)):
        succeed(*job(base, text, scratch / out), "--resume", "--save-every", 1, "--steps", steps)
    whole, parts = ((scratch / out / "model/model.safetensors").read_bytes() for out in "ab")
    assert whole == parts


def test_resume_keeps_the_config_and_needs_no_base_weights(tiny, text, scratch):
    base = shutil.copytree(tiny, scratch / "base")
    whole, parts = ([*job(base, text, scratch / out), "--resume", "--lr", 0.01] for out in "ab")
    succeed(*whole, "--steps", 3)
    assert "differs" not in succeed(*parts, "--steps", 1, "--save-every", 1).err
    assert "differs" not in succeed(*parts, "--steps", 2).err
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"model_type": "mistral"}))
    assert "another type of model" in command(*parts).err
    (base / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    os.truncate(base / "model.safetensors", 5000)
    assert "in hidden_act. The checkpoint's is used" in succeed(*parts, "--steps", 3).err
    assert losses(scratch / "b") == losses(scratch / "a")
    assert AUTO.from_pretrained(scratch / "b/model").config.hidden_act == "silu"
    assert overspill.latest_checkpoint(scratch / "b/checkpoints").name == "step-00000003"


def test_resume_exports_the_tokenizer_that_the_run_had(tiny, text, scratch):
    """No token of text depends on the template, so the data's fingerprint cannot show a change."""
    base, out = shutil.copytree(tiny, scratch / "base"), scratch / "out"
    words = [*job(base, text, out), "--resume", "--save-every", 1, "--steps"]
    template = (base / "chat_template.jinja").read_text()
    succeed(*words, 1)
    assert "tokenizer of" not in succeed(*words, 2).err
    (base / "chat_template.jinja").write_text("Another.")
    (out / "checkpoints/step-00000002/tokenizer/chat_template.jinja").write_text(template.upper())
    said = succeed(*words, 3).err
    assert "has changed. The checkpoint's is used" in said and "copy of the tokenizer is" in said
    assert f"Resuming from '{out}/checkpoints/step-00000002'" in said
    assert (out / "model/chat_template.jinja").read_text() == template

    for file in [*base.glob("token*"), *out.glob("checkpoints/*/tokenizer/tokenizer_config.json")]:
        file.unlink()
    result = command(*words, 4)
    assert result.status == 2 and "Cannot open the tokenizer" in result.err


def test_resume_falls_back_past_damage_to_the_bases_unused_tensors(tiny, text, scratch):
    base, out = shutil.copytree(tiny, scratch / "base"), scratch / "out"
    tensors = safetensors.torch.load_file(base / "model.safetensors") | {"mtp.w": torch.ones(999)}
    safetensors.torch.save_file(tensors, base / "model.safetensors", {"format": "pt"})
    succeed(*job(base, text, out), "--save-every", 1, "--steps", 2)
    os.truncate(out / "checkpoints/step-00000002" / UNUSED, 2000)
    assert "It is passed over" in succeed(*job(base, text, out), "--resume").err
    assert safetensors.torch.load_file(out / "model/model.safetensors")["mtp.w"].sum() == 999
