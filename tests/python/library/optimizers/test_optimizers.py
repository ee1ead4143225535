"""What belongs to an optimizer: its moments, and gradients that it zeroes."""

import pytest
import torch

import overspill
from processes import on_ranks
from twins import LR, Stack, Twins, stack_loss


def replace_optimizers(twins, part=lambda model: model):
    twins.optimizer = overspill.AdamW(part(twins.model).parameters(), lr=LR)
    twins.reference_optimizer = torch.optim.AdamW(part(twins.reference).parameters(), lr=LR)


def train_in_phases(settings):
    twins = Twins(Stack(), **settings)
    for scale in (1000, 1, 0.01):
        twins.train(lambda model, rank, scale=scale: model() * scale)
        replace_optimizers(twins)


def test_a_new_optimizer_starts_from_zero(ranks, nvme):
    on_ranks(ranks, train_in_phases, nvme)


def test_a_new_optimizer_starts_from_zero_where_the_weights_are_not_sharded():
    on_ranks(2, train_in_phases, {"stage": 1, "optimizer": "host"})


@pytest.mark.parametrize("moments", ["fp32", "bf16", "int8"])
def test_a_new_optimizer_gives_the_bits_of_a_new_engine_and_spares_other_tensors(moments):
    def step(model, optimizer):
        torch.manual_seed(0)
        model().backward()
        optimizer.step()

    used, fresh = Stack(), Stack()
    engines = [overspill.offload(model, moments=moments) for model in (used, fresh)]
    step(used, overspill.AdamW(used.parameters(), lr=0))
    bias = engines[0].full_state(used.blocks[1].bias)
    states = []
    for engine, model in zip(engines, (used, fresh), strict=True):
        step(model, overspill.AdamW([model.blocks[1].weight]))
        states.append(engine.full_state(model.blocks[1].weight))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert bias["step"] == engines[0].full_state(used.blocks[1].bias)["step"] == 1
    kept = engines[0].full_state(used.blocks[1].bias)["exp_avg"]
    torch.testing.assert_close(kept, bias["exp_avg"], rtol=0, atol=0)


def test_an_optimizer_that_never_steps_takes_no_moments():
    twins = Twins(Stack()).train(stack_loss)
    overspill.AdamW(twins.model.parameters()).zero_grad()
    twins.train(stack_loss)


def test_two_optimizers_may_not_take_turns_on_a_parameter():
    twins = Twins(Stack()).train(stack_loss)
    first = twins.optimizer
    replace_optimizers(twins, lambda model: model.blocks[3])
    twins.model().backward()
    twins.optimizer.step()
    before = twins.model.blocks[0].weight.clone()
    with pytest.raises(overspill.UsageError, match=r"Two optimizers.*'blocks\.3\."):
        first.step()
    assert twins.model.blocks[0].weight.equal(before)


def skip_blocks_after_zeroing(settings):
    twins = Twins(Stack(), **settings)
    pairs = ((twins.model, twins.optimizer), (twins.reference, twins.reference_optimizer))
    for step, path in enumerate(([0, 1, 2], [0], [3], [0], [1], [0])):
        ours, theirs = twins.losses(lambda model, rank, path=path: model(path))
        if step % 2:
            twins.optimizer.backward_and_step(ours)
        else:
            ours.backward()
            twins.optimizer.step()
        theirs.backward()
        twins.reference_optimizer.step()
        for model, optimizer in pairs:
            (model if step == 1 else optimizer).zero_grad(set_to_none=step == 3)
        twins.check()
    assert twins.engine.full_state(twins.model.blocks[2].bias)["step"] == 4


def test_zeroed_gradients_go_on_taking_steps(ranks, nvme):
    on_ranks(ranks, skip_blocks_after_zeroing, nvme)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_zeroed_gradients_go_on_taking_steps_at_lower_stages(stage):
    on_ranks(2, skip_blocks_after_zeroing, {"stage": stage})


@pytest.mark.parametrize("scale", [1e-13, 1e-15, 1e-18])
def test_the_least_eps_is_as_in_pytorch_and_a_smaller_one_is_refused(scale):
    twins = Twins(Stack(), groups=lambda model: [{"params": model.parameters(), "eps": 1e-15}])
    twins.backward(lambda model, rank: model() * scale)
    twins.optimizer.step()
    twins.reference_optimizer.step()
    for ours, theirs in zip(twins.model.parameters(), twins.reference.parameters(), strict=True):
        torch.testing.assert_close(ours.clone(), theirs.data, rtol=0, atol=LR / 100)
    twins.optimizer.param_groups[0]["eps"] = 1e-30
    with pytest.raises(overspill.ConfigError, match="eps"):
        twins.optimizer.step()
