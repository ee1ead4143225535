"""A parameter's `.grad`, between backward and step."""

import pytest
import torch
from torch.nn import utils

import overspill
from processes import on_ranks
from twins import Stack, Twins, stack_loss

MOVED = "nvme_read_bytes", "nvme_written_bytes", "to_device_bytes", "from_device_bytes"


def assign(model):
    first, second = model.blocks[:2]
    first.weight.grad = second.weight.grad.T * 2
    second.bias.grad /= 3
    second.weight.grad = None
    model.blocks[4].bias.grad = torch.ones_like(first.bias)


EDITS = [
    lambda model: utils.clip_grad_norm_(model.parameters(), 0.01),
    lambda model: utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True),
    lambda model: utils.clip_grad_norm_([model.blocks[1].bias, model.blocks[2].weight], 1e-3),
    lambda model: utils.clip_grad_norm_(model.parameters(), 1e-3, norm_type=torch.inf),
    lambda model: utils.clip_grad_value_(model.parameters(), 1e-3),
    lambda model: utils.clip_grad_value_(model.parameters(), 1e-3, foreach=True),
    lambda model: model.blocks[0].weight.grad[3:9].zero_().sum(),
    lambda model: model.blocks[2].weight.grad.data.add_(model.blocks[2].weight.data, alpha=0.1)[0],
    assign,
]


def edit_gradients(settings):
    twins = Twins(Stack(), **settings)
    models = twins.model, twins.reference

    def check():
        for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-7)

    for number, edit in enumerate(EDITS):
        check()
        # The last block gets no gradient, and another gets one on rank 0 alone.
        twins.backward(lambda model, rank: model([0, 1, 2] if rank else [0, 1, 2, 3]))
        check()
        torch.testing.assert_close(*map(edit, models), rtol=1e-3, atol=1e-7)
        if number % 2:
            twins.backward(stack_loss)
        check()
        twins.step()
        twins.model.zero_grad()
    twins.check()


def test_reads_edits_and_clipping_are_as_in_pytorch(ranks, nvme):
    on_ranks(ranks, edit_gradients, nvme)


@pytest.mark.parametrize("stage", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_they_are_as_in_pytorch_where_two_ranks_each_hold_all_gradients(stage):
    on_ranks(2, edit_gradients, {"stage": stage})


def count_bytes(nvme):
    def moved(clip):
        model = Stack()
        with overspill.offload(model, **nvme) as engine:
            optimizer = engine.adopt(torch.optim.AdamW(model.parameters()))
            model().backward()
            assert clip(engine, model) > 0.01
            optimizer.step()
            engine.synchronize()
            return [engine.stats()[name] for name in (*MOVED, "collective_bytes")]

    stock = moved(lambda engine, model: utils.clip_grad_norm_(model.parameters(), 0.01))
    assert stock == moved(lambda engine, model: engine.clip_grad_norm_(0.01))


def test_pytorchs_clipping_moves_no_more_bytes_than_the_engines(ranks, nvme):
    on_ranks(ranks, count_bytes, nvme)


def test_a_gradient_scaler_unscales():
    twins = Twins(Stack())
    scaler = torch.amp.GradScaler(twins.engine.device.type)
    ours, theirs = twins.losses(stack_loss)
    scaler.scale(ours).backward()
    scaler.step(twins.engine.adopt(torch.optim.AdamW(twins.model.parameters(), fused=True)))
    theirs.backward()
    twins.reference_optimizer.step()
    twins.check()


def test_a_gradient_that_is_gone_raises():
    twins = Twins(Stack())
    twins.backward(stack_loss)
    kept = twins.model.blocks[0].weight.grad
    twins.step()
    with pytest.raises(overspill.UsageError, match="consumed"):
        kept.sum()
    twins.model.zero_grad()
    twins.backward(stack_loss)
    with pytest.raises(overspill.UsageError, match="clone it"):
        kept.sum()


def edit_differently():
    twins = Twins(Stack())
    twins.backward(stack_loss)
    with pytest.raises(overspill.UsageError, match="same edit on every rank"):
        twins.model.blocks[0].bias.grad.add_(twins.engine.rank)
    twins.step()
    twins.check()


def test_an_edit_that_differs_between_two_ranks_is_refused():
    on_ranks(2, edit_differently)
