"""The folders of `save_state` and of the Trainer, after a kill at any moment and after damage."""

import contextlib
import shutil
import sys

import pytest
import torch
import transformers
from torch import nn

import overspill
from integrations.trainers.test_trainer import (
    AUTO,
    arguments,
    assert_same_history,
    launched,
    plain_job,
)
from library.checkpoints.test_checkpoints import flip_a_bit
from overspill.transformers import Trainer
from places import ROOT
from processes import GPUS, command
from twins import Stack, assert_same_bits, whole_state

pytest.importorskip("accelerate")
FIXTURES = ROOT / "tests/fixtures"


@contextlib.contextmanager
def kills(folder, place):
    """Copies the folder before each change that Python makes to it: a kill would leave that."""
    copies, active = [], True

    def copy(event, details):
        nonlocal active
        is_write = event == "open" and "w" in str(details[1])
        if active and (is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")):
            active = False
            copies.append(shutil.copytree(folder, place / str(len(copies))))
            active = True

    sys.addaudithook(copy)
    yield copies
    active = False


class Job:
    """Two engines, a scheduler and a registered object, each of which shows the step."""

    def __init__(self, models=None):
        self.accelerator = overspill.accelerate.Accelerator(cpu=not GPUS)
        self.models = models or [Stack(1, 4), Stack(1, 4)]
        optimizers = [torch.optim.AdamW(model.parameters()) for model in self.models]
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [9])
        *_, first, second, self.scheduler = self.accelerator.prepare(
            *self.models, *optimizers, scheduler
        )
        self.optimizers, self.count = [first, second], nn.BatchNorm1d(1)
        if not models:
            self.accelerator.register_for_checkpointing(self.count)

    def step(self):
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            self.accelerator.backward(model())
            optimizer.step()
            optimizer.zero_grad()
        self.scheduler.scheduler.step()
        self.count.num_batches_tracked += 1
        return self

    def steps(self):
        pairs = zip(self.accelerator.engines, self.models, strict=True)
        steps = [engine.full_state(next(model.parameters()))["step"] for engine, model in pairs]
        steps += [self.scheduler.scheduler.last_epoch, self.count.num_batches_tracked]
        return set(map(int, steps))


def kill_save_state(scratch):
    job, folder = Job().step(), scratch / "state"
    job.accelerator.save_state(folder)
    (folder / "notes.txt").write_text("mine")
    names = len([*folder.rglob("*")])
    with kills(folder, scratch / "kills") as copies:
        job.step().accelerator.save_state(folder)
    seen = []
    for copy in [*copies, folder]:
        job.accelerator.load_state(copy)
        seen += job.steps()
        job.accelerator.save_state(copy)
        assert len([*copy.rglob("*")]) == names and (copy / "notes.txt").read_text() == "mine"
    assert len(seen) == len(copies) + 1 and seen == sorted(seen)
    assert seen.count(1) > 3 < seen.count(2)


def test_a_kill_in_save_state_leaves_one_whole_save_or_the_other(scratch):
    launched(1, kill_save_state, scratch)


def fail_to_load_state(scratch):
    job = Job().step()
    job.accelerator.save_state(scratch)
    job.step().accelerator.save_state(scratch)
    job.step()
    patterns = "scheduler.bin", "custom_*", "random_*", "state-*", "engines/1/state-*"
    for file in (max(scratch.glob(pattern)) for pattern in patterns):
        for is_damaged in (True, False):
            job.accelerator.wait_for_everyone()
            if job.accelerator.is_main_process:
                flip_a_bit(file)
            job.accelerator.wait_for_everyone()
            if is_damaged:
                with pytest.raises(overspill.CheckpointError):
                    job.accelerator.load_state(scratch)
        assert job.steps() == {3}
    job.accelerator.load_state(scratch)
    assert job.steps() == {2}
    job.step().accelerator.register_for_checkpointing(nn.ReLU())
    with pytest.raises(overspill.CheckpointError, match="1 registered objects"):
        job.accelerator.load_state(scratch)
    assert job.steps() == {3}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_load_state_that_fails_changes_nothing(ranks, scratch):
    launched(ranks, fail_to_load_state, scratch)
    flip_a_bit(file := max(scratch.glob("engines/1/state-*")))
    assert file.name in command("verify", scratch).err


class Scaled(nn.Linear):
    scale = None

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def load_the_state_of_release_0_2(scratch):
    job = Job([Scaled(3, 3), nn.Linear(3, 3)])
    folder = shutil.copytree(FIXTURES / "state-0.2.0", scratch / "state")
    for _ in range(2):
        job.accelerator.load_state(folder)
        job.count.num_batches_tracked.fill_(1)
        assert job.steps() == {1} and job.models[0].scale == 5
        assert [optimizer.param_groups[0]["lr"] for optimizer in job.optimizers] == [0.05, 0.5]
        job.accelerator.save_state(folder)


def test_a_save_state_of_release_0_2_loads_and_can_be_saved_over(scratch):
    launched(1, load_the_state_of_release_0_2, scratch)


def saving_trainer(tiny, out, **changes):
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "no"}
    model = overspill.from_pretrained(tiny)
    return Trainer(model, arguments(out, **options | changes), **plain_job(tiny))


class OnlyResume(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        raise InterruptedError


def kill_the_trainer(tiny, scratch):
    out, states = scratch / "out", []
    for rate in (1e-3, 1e-2):
        trainer = saving_trainer(tiny, out, learning_rate=rate, save_total_limit=1)
        with kills(out, scratch / str(rate)) as copies:
            trainer.train()
        states.append(trainer.engine.full_state(trainer.model.lm_head.weight)["weight"])
    seen = []
    trainer.add_callback(OnlyResume)
    for copy in [*copies[::3], out]:
        trainer.args.output_dir = str(copy)
        with pytest.raises(InterruptedError):
            trainer.train(resume_from_checkpoint=True)
        weight = trainer.engine.full_state(trainer.model.lm_head.weight)["weight"]
        seen += [number for number, state in enumerate(states) if torch.equal(state, weight)]
        assert torch.equal(AUTO.from_pretrained(copy / "checkpoint-2").lm_head.weight, weight)
        assert trainer.state.log_history[1]["learning_rate"] == (5e-4, 5e-3)[seen[-1]]
    assert len(seen) == len(copies[::3]) + 1 and seen == sorted(seen)
    assert seen.count(0) > 2 < seen.count(1)


def test_a_kill_while_the_trainer_saves_over_a_checkpoint_leaves_one_or_the_other(tiny, scratch):
    launched(1, kill_the_trainer, tiny, scratch)


def train_twice_from_the_best(tiny, out):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 2}
    options = best | {"save_strategy": "steps", "save_steps": 3}
    stock = transformers.Trainer(
        AUTO.from_pretrained(tiny), arguments(out / "stock", **options), **plain_job(tiny)
    )
    ours = Trainer(
        overspill.from_pretrained(tiny), arguments(out / "ours", **options), **plain_job(tiny)
    )
    for _ in range(2):
        stock.train()
        ours.train()
        for entry in (*stock.state.log_history, *ours.state.log_history):
            entry.pop("eval_model_preparation_time", None)
        assert_same_history(ours, stock)
        assert ours.state.best_model_checkpoint == str(out / "ours/checkpoint-3")
    live = whole_state(ours.engine, ours.model)
    saved = AUTO.from_pretrained(out / "ours/checkpoint-3").named_parameters()
    assert_same_bits({name: state["weight"] for name, state in live.items()}, dict(saved))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_best_model_comes_without_its_moments_as_in_the_stock_trainer(ranks, tiny, scratch):
    launched(ranks, train_twice_from_the_best, tiny, scratch)
