"""One bad batch does not cost `overspill train` the steps before it."""

import functools
import itertools
import math
import os
import signal

import pytest
import safetensors.torch

from commands.runs.test_keeping_runs import losses, steps_in
from commands.runs.test_train_command import job, metrics, run_as_ranks
from overspill._commands.steps import loop

CLIPPING = pytest.mark.parametrize("max_norm", [1, 0], ids=["clipped", "unclipped"])


def spoil(calls, how):
    """Changes the loss of these micro-batches, on the last rank."""
    count, usual = itertools.count(1), loop.summed_loss

    def spoiled(engine, model, **batch):
        if next(count) not in calls or engine.rank < engine.world_size - 1:
            return usual(engine, model, **batch)
        with how(model):
            return usual(engine, model, **batch)

    loop.summed_loss = spoiled


def spoil_after_the_trial(calls, how):
    def try_lockstep_on(engine, model, usual=loop.try_lockstep_on):
        usual(engine, model)
        spoil(calls, how)

    loop.try_lockstep_on = try_lockstep_on


def at(calls, how):
    return functools.partial(spoil_after_the_trial, calls, how)


def on_gradient(module, function):
    return module.register_forward_hook(lambda _, __, out: out.register_hook(function) and None)


def infinite_in_the_embedding(model):
    return on_gradient(model.model.embed_tokens, lambda gradient: gradient * math.inf)


def not_a_number(model):
    return model.lm_head.register_forward_hook(lambda _, __, logits: logits * math.nan)


def not_a_number_and_sighup(model):
    signal.raise_signal(signal.SIGHUP)
    return not_a_number(model)


def too_large(*_):
    raise MemoryError("The batch is too large.")


def raises_in_forward(model):
    return model.model.layers[1].mlp.register_forward_hook(too_large)


def raises_in_backward(model):
    return on_gradient(model.model.layers[0], too_large)


def weights(out):
    return safetensors.torch.load_file(out / "model/model.safetensors")


@CLIPPING
@pytest.mark.parametrize(
    ("step", "how", "ranks"), [(2, infinite_in_the_embedding, 2), (4, not_a_number, 1)]
)
def test_a_step_that_is_not_finite_is_skipped(step, how, ranks, max_norm, train, scratch):
    words = train("--steps", 4, "--max-grad-norm", max_norm, "--save-every", 9)
    assert "not finite" in run_as_ranks(ranks, words, scratch, 0, at([step], how))
    skipped = [row["step"] for row in metrics(scratch / "out") if row["grad_norm"] is None]
    assert skipped == [step] and steps_in(scratch / "out/checkpoints") == [4]
    assert all(weight.isfinite().all() for weight in weights(scratch / "out").values())
    if step == 4:
        run_as_ranks(1, train("--steps", 3, "--max-grad-norm", max_norm, out="three"), scratch)
        three, four = weights(scratch / "three"), weights(scratch / "out")
        assert all(three[name].equal(four[name]) for name in three)


@CLIPPING
def test_ten_bad_batches_in_a_row_or_no_good_one_end_the_run(max_norm, train, scratch):
    words = train("--max-grad-norm", max_norm, "--steps")
    assert "10 steps" in run_as_ranks(1, [*words, 99], scratch, 1, at(range(3, 99), not_a_number))
    assert steps_in(scratch / "out/suspect") == [12]
    assert "No step had" in run_as_ranks(1, [*words, 1], scratch, 1, at([1], not_a_number))
    assert not (scratch / "out/model").exists()


def test_a_stop_on_a_skipped_step_saves(train, scratch):
    run_as_ranks(1, train("--steps", 9), scratch, 129, at([3], not_a_number_and_sighup))
    assert steps_in(scratch / "out/checkpoints") == [3]


@pytest.mark.parametrize(
    ("how", "ranks", "flags"),
    [
        (raises_in_forward, 1, []),
        (raises_in_forward, 2, ["--stage", 3, "--max-grad-norm", 0]),
        (raises_in_forward, 2, ["--stage", 2]),
        (raises_in_backward, 2, ["--stage", 1]),
        (raises_in_backward, 2, ["--stage", 3]),
    ],
)
def test_a_batch_that_raises_leaves_a_checkpoint_of_the_step_before(
    how, ranks, flags, dropping, text, scratch
):
    whole, parts = (
        [*job(dropping, text, scratch / out), "--steps", 4, "--accumulate", 2, *flags]
        for out in "ab"
    )
    said = run_as_ranks(ranks, parts, scratch, 1, at([6], how))
    assert "step-00000002': add --resume" in said
    assert "MemoryError: The batch is too large." in (scratch / f"log{ranks - 1}").read_text()
    for words in (whole, [*parts, "--resume"]):
        run_as_ranks(ranks, words, scratch)
    assert losses(scratch / "a") == losses(scratch / "b")


def test_a_batch_that_raises_inside_the_update_leaves_a_checkpoint(train, scratch):
    words = train("--steps", 4, "--max-grad-norm", 0, "--stage", 3)
    run_as_ranks(1, words, scratch, 1, at([3], raises_in_backward))
    assert "step-00000002'" in run_as_ranks(1, [*words, "--resume"], scratch)


def fail_in_evaluation():
    def mean_loss(engine, model, batches, usual=loop.mean_loss):
        if engine.stats()["steps"] and os.environ["RANK"] == "1":
            raises_in_forward(model)
        return usual(engine, model, batches)

    loop.mean_loss = mean_loss


def test_an_evaluation_that_raises_leaves_a_checkpoint(train, text, scratch):
    words = train("--steps", 2, "--batch-size", 32, "--eval-data", text, "--stage", 3)
    assert "step-00000002': add --resume" in run_as_ranks(2, words, scratch, 1, fail_in_evaluation)
