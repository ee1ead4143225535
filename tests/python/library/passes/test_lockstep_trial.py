"""The trial that finds state which lockstep cannot keep apart."""

import random

import pytest
import torch
from torch import nn

import overspill
from library.passes.test_lockstep import ON_HOST, Remembering
from overspill._library.api.trainers import group_size, try_lockstep
from processes import on_ranks
from twins import WIDTH, Stack, assert_same_bits, device_of, whole_state


class Hiding(Stack):
    """Its first block leaves something for the last one, where no attribute is assigned."""

    def __init__(self, what):
        super().__init__()
        self.what, self.notes, self.calls = what, {}, 0

    def forward(self, scale):
        x = torch.randn(3, WIDTH).to(device_of(self))
        self.notes["scale"] = scale
        self.calls += self.what == "count"
        for block in self.blocks:
            x = x + block(x).tanh()
        if self.what == "slope":  # Only the gradient shows it.
            x = x.detach() + self.notes["scale"] * (x - x.detach())
        if self.what == "popped":
            x = x * self.notes.pop("scale")
        return x.square().mean() * (self.notes["scale"] if self.what == "loss" else 1)


def tried(model, engine):
    def run(index):
        loss = model(1 + index * (engine.rank == engine.world_size - 1))
        loss.backward()
        random.random()
        return loss

    try_lockstep(engine, run, trains=True)
    return run


@pytest.mark.parametrize(
    ("what", "reason"),
    [
        ("loss", "differs"),
        ("slope", "the gradient of 'blocks."),
        ("popped", "it raises KeyError"),
        ("count", "the attribute 'calls'"),
    ],
)
def test_hidden_state_turns_lockstep_off_and_says_why(what, reason, caplog):
    def state(lockstep):
        model = Hiding(what)
        with overspill.offload(model, lockstep=lockstep, **ON_HOST) as engine:
            engine.accumulate(tried(model, engine), range(3))
            overspill.AdamW(model.parameters()).step()
            return whole_state(engine, model), model.calls

    assert_same_bits(state(3), state(1))
    assert caplog.text.count("one after another") == 1 and reason in caplog.text


def differ_on_the_last_rank():
    model = Hiding("slope")
    with overspill.offload(model, lockstep=2, **ON_HOST) as engine:
        tried(model, engine)
        assert group_size(engine) == 1


def test_all_ranks_run_in_order_if_one_must():
    on_ranks(2, differ_on_the_last_rank)


def test_a_trial_that_passes_leaves_no_trace(caplog):
    model = Remembering()
    model.norm = nn.Sequential(model.norm, nn.Dropout())

    def state():
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        return buffers, torch.get_rng_state(), random.getstate()[1]

    with overspill.offload(model, lockstep=2, **ON_HOST) as engine:
        before = state()
        tried(model, engine)
        assert group_size(engine) == 2 and not caplog.text
        assert_same_bits(state(), before)
        with pytest.raises(overspill.UsageError, match="no gradients"):
            engine.grad_norms()
