"""The trainers with lockstep, beside the stock ones."""

import copy
import logging
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import overspill
from integrations.trainers.test_trainer import (
    AUTO,
    SENTENCES,
    arguments,
    assert_same_history,
    launched,
    plain_job,
)
from library.passes.test_lockstep import ON_HOST
from overspill._library.api.trainers import group_size
from overspill._library.checkpoints import save_and_load as checkpoints
from overspill.transformers import Trainer, TrainerMixin
from processes import GPUS
from twins import assert_same_bits, whole_state

LOCKSTEP = ON_HOST | {"lockstep": 3}


def fetches_of(trainer, call):
    before = trainer.engine.stats()["fetches"]
    call()
    return trainer.engine.stats()["fetches"] - before


def assert_same_metrics(ours, stock):
    """Those that a trainer gathers from its micro-batches, which a trial must not add to."""
    assert_same_history(ours, stock)
    for entry, expected in zip(ours.state.log_history, stock.state.log_history, strict=True):
        for key in entry:
            if not any(word in key for word in ("time", "second", "flos")):
                assert entry[key] == pytest.approx(expected[key], rel=2e-3, abs=1e-4), key


def compare_with_stock(tiny, out):
    job = plain_job(tiny)
    job["eval_dataset"] = job["train_dataset"][:15]
    args = arguments(out, per_device_eval_batch_size=2)
    stock = transformers.Trainer(AUTO.from_pretrained(tiny), args, **job)
    stock.train()
    ours = Trainer(overspill.from_pretrained(tiny), args, **job, offload=LOCKSTEP)
    ours.train()
    assert_same_metrics(ours, stock)
    got, expected = (each.predict(job["eval_dataset"]).predictions for each in (ours, stock))
    np.testing.assert_allclose(got, expected, atol=2e-3)

    args = arguments(out, per_device_eval_batch_size=1, max_steps=2, eval_strategy="no")
    ours.args = args
    alone = Trainer(
        overspill.from_pretrained(tiny), args, **job, offload=LOCKSTEP | {"lockstep": 1}
    )
    for name in ("train", "evaluate"):
        few, many = (fetches_of(each, getattr(each, name)) for each in (ours, alone))
        assert 1.5 * few < many, (name, few, many)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_trainer_has_the_stock_results_with_fewer_fetches(ranks, deep, scratch):
    launched(ranks, compare_with_stock, deep, scratch)


def compare_trl(names, tiny, out):
    import datasets
    import trl

    pairs = [{"prompt": s[:9], "chosen": s[9:], "rejected": s[:8:-1]} for s in SENTENCES]
    rows = {
        "SFT": [{"text": sentence} for sentence in SENTENCES],
        "DPO": pairs,
        "KTO": pairs,
        "GRPO": [{"prompt": sentence[:9]} for sentence in SENTENCES],
    }
    for name in names:
        data, changes = datasets.Dataset.from_list(rows[name]), {"per_device_eval_batch_size": 2}
        job = {"train_dataset": data, "eval_dataset": data.select(range(8))}
        if name == "GRPO":
            changes |= {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}
            changes |= {"eval_strategy": "no", "num_iterations": 2}
            job = {"train_dataset": data, "reward_funcs": reward}
        base, kind = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
        stock = base(str(tiny), args=arguments(out, kind, **changes), **job)
        stock.train()
        ours = type("Ours", (TrainerMixin, base), {})(
            str(tiny), args=arguments(out, kind, **changes), **job, offload=LOCKSTEP
        )
        ours.train()
        assert group_size(ours.engine) == 3, name
        assert_same_metrics(ours, stock)


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


@pytest.mark.parametrize(
    ("ranks", "names"),
    [
        (1, ["SFT", "GRPO"]),
        (2, ["DPO"]),
        pytest.param(1, ["DPO", "KTO"], marks=pytest.mark.slow),
        pytest.param(2, ["SFT", "KTO", "GRPO"], marks=pytest.mark.slow),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else f"{value}ranks",
)
def test_trl_has_the_stock_metrics(ranks, names, tiny, scratch):
    pytest.importorskip("trl")
    launched(ranks, compare_trl, names, tiny, scratch)


class Weighing:
    """Keeps each batch's weight where the next micro-batch overwrites it."""

    def compute_loss(self, model, inputs, **more):
        self.weight = float(inputs["input_ids"].sum() % 7 + 1)
        return super().compute_loss(model, inputs, **more) * self.weight


def hide_state(tiny, out):
    args = arguments(out, eval_strategy="no")
    stock = type("Stock", (Weighing, transformers.Trainer), {})(
        AUTO.from_pretrained(tiny), args, **plain_job(tiny)
    )
    stock.train()
    ours = type("Ours", (Weighing, Trainer), {})(
        overspill.from_pretrained(tiny), args, **plain_job(tiny), offload=LOCKSTEP
    )
    with mock.patch.object(logging.getLogger("overspill"), "warning") as warning:
        ours.train()
    assert ["one after another" in call.args[0] for call in warning.call_args_list] == [True]
    assert_same_history(ours, stock)


def test_a_trainer_that_hides_state_runs_in_order(tiny, scratch):
    launched(1, hide_state, tiny, scratch)


def step_inside(tiny, out):
    def state(lockstep, always):
        class Stepping(Trainer):
            def training_step(self, model, *args):
                loss = super().training_step(model, *args)
                if always or self.accelerator.sync_gradients:
                    self.optimizer.optimizer.step()
                    self.optimizer.optimizer.zero_grad()
                    super().training_step(model, *args)
                return loss

        args = arguments(out, eval_strategy="no", max_steps=2, warmup_steps=0)
        args.gradient_accumulation_steps = 2
        settings = ON_HOST | {"lockstep": lockstep}
        ours = Stepping(overspill.from_pretrained(tiny), args, **plain_job(tiny), offload=settings)
        ours.train()
        assert group_size(ours.engine) == (1 if always else lockstep)
        return whole_state(ours.engine, ours.model)

    for always in (True, False):
        torch.testing.assert_close(state(2, always), state(1, always), rtol=0, atol=1e-4)


def test_a_trial_takes_no_step_for_a_trainer_that_takes_its_own(tiny, scratch):
    launched(1, step_inside, tiny, scratch)


def resume(tiny, out):
    def trainer(**settings):
        model = overspill.from_pretrained(tiny, attention_dropout=0.2)
        args = arguments(out, save_strategy="steps", save_steps=3, gradient_checkpointing=True)
        return Trainer(model, args, **plain_job(tiny), offload=ON_HOST | settings)

    def pack_as_release_0_2(value, name, pack=checkpoints.pack):
        return pack({key: item for key, item in value.items() if key != "lockstep"}, name)

    for lockstep, pack in ((2, checkpoints.pack), (1, pack_as_release_0_2)):
        whole = trainer(lockstep=lockstep)
        with mock.patch.object(checkpoints, "pack", pack):
            whole.train()
        resumed = trainer()
        resumed.train(resume_from_checkpoint=str(out / "checkpoint-3"))
        assert (resumed.engine.plan.lockstep, resumed.engine.stats()["steps"]) == (lockstep, 3)
        assert_same_bits(*(whole_state(each.engine, each.model) for each in (resumed, whole)))


def test_a_resumed_trainer_keeps_its_lockstep_and_its_dropout(tiny, scratch):
    launched(1, resume, tiny, scratch)


def accelerate_loop(tiny):
    from overspill.accelerate import Accelerator

    accelerator = Accelerator(cpu=not GPUS, gradient_accumulation_steps=3, offload=LOCKSTEP)
    plain = AUTO.from_pretrained(tiny).to(accelerator.device)
    model = copy.deepcopy(plain)
    model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    ranks = range(accelerator.num_processes)

    def loss_of(model, rank, index):
        ids = torch.arange(rank, 5 + 2 * index, device=accelerator.device)[None]
        return model(ids, labels=ids).loss

    def run(index):
        loss = loss_of(model, accelerator.process_index, index)
        accelerator.backward(loss)
        return accelerator.gather(loss.detach()[None])

    losses = torch.stack(accelerator.engine.accumulate(run, range(3)))
    expected = torch.stack([torch.stack([loss_of(plain, r, i) for r in ranks]) for i in range(3)])
    expected.mean().backward()
    torch.testing.assert_close(losses, expected)
    norms = {name: float(parameter.grad.norm()) for name, parameter in plain.named_parameters()}
    assert accelerator.engine.grad_norms() == pytest.approx(norms, rel=1e-4)


def test_accelerates_loop_on_two_ranks(tiny):
    launched(2, accelerate_loop, tiny)
