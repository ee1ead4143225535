"""`overspill train` with lockstep."""

import functools
import json
import re

import pytest
import transformers

import overspill
from commands.runs.test_bad_batches import (
    at,
    infinite_in_the_embedding,
    raises_in_backward,
    raises_in_forward,
)
from commands.runs.test_keeping_runs import losses
from commands.runs.test_resume_command import outcome
from commands.runs.test_train_command import job, metrics, run_as_ranks
from integrations.models.test_architectures import build
from library.passes.test_lockstep import Group
from overspill._commands.steps import loop
from overspill._commands.steps.loss import add_router_loss, summed_loss
from overspill._library.checkpoints.save_and_load import read_shared
from twins import assert_same_bits, tokens

ON_HOST = ["--stage", 3, "--weights", "host", "--gradients", "host", "--optimizer", "host"]


def saved_lockstep(out):
    latest = overspill.latest_checkpoint(out / "checkpoints")
    return read_shared(overspill._core.Checkpoint(latest), latest)["lockstep"]


def figures(out):
    return [
        row[key] for row in metrics(out) for key in ("loss", "grad_norm", "eval_loss") if key in row
    ]


def count_fetches(path):
    """Writes those of the last step and of the last evaluation."""
    counts = {}

    def counting(name, usual, engine, *args):
        before = engine.stats()["fetches"]
        result = usual(engine, *args)
        counts[name] = engine.stats()["fetches"] - before
        if engine.rank == 0:
            path.write_text(json.dumps(counts))
        return result

    for name in ("take_step", "mean_loss"):
        setattr(loop, name, functools.partial(counting, name, getattr(loop, name)))


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, ["--max-grad-norm", 0]), (2, ["--lora-rank", 2])],
    ids=["whole", "lora"],
)
def test_it_has_the_same_losses_with_fewer_fetches(ranks, flags, deep, text, scratch):
    held_out = scratch / "held-out.txt"
    held_out.write_text(text.read_text()[: 32 * 4 * ranks])

    def run(lockstep):
        words = ["--steps", 2, "--accumulate", 4, "--lr", 0.01, "--eval-data", held_out, *flags]
        words = [
            *job(deep, text, scratch / str(lockstep)),
            *words,
            *ON_HOST,
            "--lockstep",
            lockstep,
        ]
        counting = functools.partial(count_fetches, scratch / "fetches")
        assert "trial" not in run_as_ranks(ranks, words, scratch, 0, counting)
        return figures(scratch / str(lockstep)), json.loads((scratch / "fetches").read_text())

    (expected, many), (got, few) = run(1), run(4)
    assert got == pytest.approx(expected, rel=1e-4)
    assert all(2 * few[name] < many[name] for name in many), (few, many)


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "MixtralForCausalLM"])
def test_the_loss_in_chunks_shares_its_fetches(name):
    loop.prepare(model := build(name))
    group = Group(model, None, stage=3, weights="host", gradients="host", optimizer="host")
    if "Mixtral" in name:
        for each in (model, group.reference):
            add_router_loss(group.engine, each, 0.5)

    def loss_of(model, rank, index):
        inputs, targets = (tokens(model, 2, 9 + index) for _ in range(2))
        chunk = 257 * (5 if model is group.model else 100)
        return summed_loss(group.engine, model, inputs, targets, chunk) / 46

    group.loss_of = loss_of
    group.train()
    keys = "fetches", "from_device_bytes"
    moved, group.count = list(map(group.traffic, keys)), 1
    assert moved == list(map(group.traffic, keys))


def hide_state():
    stock, notes = transformers.LlamaModel.forward, {}

    def forward(self, input_ids, **more):
        notes["scale"] = 1 + input_ids[0, 0] / 100
        outputs = stock(self, input_ids, **more)
        outputs.last_hidden_state = outputs.last_hidden_state * notes["scale"]
        return outputs

    transformers.LlamaModel.forward = forward


def test_a_model_that_hides_state_runs_in_order(train, scratch):
    for lockstep in (1, 2):
        words = train("--steps", 2, "--accumulate", 2, "--lockstep", lockstep, out=str(lockstep))
        said = run_as_ranks(1, [*words, *ON_HOST], scratch, 0, hide_state)
        assert bool(re.search("one after another.* differs", said)) == (lockstep == 2)
    assert figures(scratch / "2") == figures(scratch / "1")


@pytest.mark.parametrize(
    ("how", "ranks", "max_norm"), [(raises_in_forward, 1, 0), (raises_in_backward, 2, 1)]
)
def test_a_run_with_dropout_saves_after_a_bad_batch_and_resumes_to_the_same_bits(
    how, ranks, max_norm, dropping, text, scratch
):
    flags = ["--steps", 4, "--accumulate", 5, "--save-every", 9, "--max-grad-norm", max_norm]
    whole, parts = ([*job(dropping, text, scratch / out), *flags, *ON_HOST] for out in "ab")
    spoiled = at([12], how)
    said = run_as_ranks(ranks, [*parts, "--lockstep", 3], scratch, 1, spoiled)
    assert "step-00000002': add --resume" in said
    for words in ([*whole, "--lockstep", 3], [*parts, "--resume"]):
        run_as_ranks(ranks, words, scratch)
    assert saved_lockstep(scratch / "b") == 3
    assert losses(scratch / "a") == losses(scratch / "b")
    if ranks == 1:
        assert_same_bits(outcome(scratch / "b"), outcome(scratch / "a"))


def test_a_step_inside_backward_that_is_not_finite_is_skipped(train, scratch):
    words = train("--steps", 3, "--accumulate", 2, "--lockstep", 2, "--max-grad-norm", 0, *ON_HOST)
    spoiled = at([3], infinite_in_the_embedding)
    assert "not finite" in run_as_ranks(1, words, scratch, 0, spoiled)
    assert [row["grad_norm"] is None for row in metrics(scratch / "out")] == [False, True, False]
