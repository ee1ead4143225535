"""An engine that nothing refers to gives back its memory, threads and files."""

import gc
import weakref

import psutil
import pytest
import torch

import overspill
from integrations.trainers.test_trainer import arguments, launched, plain_job
from overspill.transformers import Trainer
from processes import in_processes
from twins import Stack, checkpointed, language_loss, llama, stack_loss


def in_use():
    gc.collect()
    gc.collect()
    process = psutil.Process()
    return process.num_threads(), process.num_fds()


def require_no_leak(trial):
    trial()
    before = in_use()
    models = [weakref.ref(trial()) for _ in range(2)]
    assert in_use() == before
    assert [model() for model in models] == [None, None]


class KeepsItsLoss(Stack):
    def forward(self):
        self.loss = super().forward()
        return self.loss


MODELS = {
    "plain": (Stack, stack_loss),
    "keeps its loss": (KeepsItsLoss, stack_loss),
    "checkpointed": (lambda: checkpointed(llama(), reentrant=False), language_loss),
}


def drop_engines(kind, nvme):
    make, loss_of = MODELS[kind]

    def trial():
        overspill.offload(model := make(), tokens=18, activations="nvme", **nvme)
        optimizer = overspill.AdamW(model.parameters())
        optimizer.backward_and_step(loss_of(model))
        loss_of(model).backward()
        optimizer.step()
        loss_of(model)
        return model

    require_no_leak(trial)


@pytest.mark.parametrize("kind", MODELS)
def test_a_dropped_engine_is_freed(kind, nvme):
    in_processes(1, drop_engines, kind, nvme)


def drop_without_collecting(nvme):
    gc.disable()
    engines = [weakref.ref(overspill.offload(Stack(), **nvme)) for _ in range(2)]
    model = Stack()
    overspill.offload(model, **nvme)
    assert [engine() for engine in engines] == [None, None]
    held = psutil.Process().num_fds()
    assert in_use()[1] == held


def test_offload_frees_the_engines_that_were_dropped_before_it(nvme):
    in_processes(1, drop_without_collecting, nvme)


def test_a_model_keeps_its_engine_alive(nvme):
    overspill.offload(model := Stack(), **nvme)
    in_use()
    overspill.AdamW(model.parameters()).backward_and_step(model())
    assert not model.blocks[0].weight.cpu().equal(Stack().blocks[0].weight)


def drop_trainers(tiny, nvme, out):
    def with_the_trainer():
        args = arguments(out, max_steps=1)
        trainer = Trainer(overspill.from_pretrained(tiny), args, **plain_job(tiny), offload=nvme)
        trainer.train()
        return trainer.model

    def with_accelerate():
        accelerator = overspill.accelerate.Accelerator(
            cpu=not torch.cuda.is_available(), offload=nvme
        )
        model = Stack()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        accelerator.backward(model())
        optimizer.step()
        return model

    require_no_leak(with_the_trainer)
    require_no_leak(with_accelerate)


def test_a_dropped_trainer_frees_its_engine(tiny, nvme, scratch):
    launched(1, drop_trainers, tiny, nvme, scratch)
