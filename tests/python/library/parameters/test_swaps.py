"""Weights that are swapped out and back, as for an evaluation of their average."""

import copy

import pytest
import torch

import overspill
from processes import on_ranks
from twins import Stack, Twins, assert_same_bits, stack_loss, whole_state

VIEWS = {
    "state_dict": lambda model: list(model.state_dict().values()),
    "detach": lambda model: [weight.detach() for weight in model.parameters()],
    "data": lambda model: [weight.data for weight in model.parameters()],
    "view": lambda model: [weight.detach()[:] for weight in model.parameters()],
}


@pytest.mark.parametrize("views", VIEWS)
def test_views_from_before_an_assignment_keep_the_old_weights(views, nvme):
    twins = Twins(Stack(), **nvme).train(stack_loss)
    kept = VIEWS[views](twins.model)
    for weight in twins.model.parameters():
        weight.data = torch.zeros(weight.shape, device=weight.device)
    assert not any(weight.any() for weight in twins.model.parameters())
    for weight, old in zip(twins.model.parameters(), kept, strict=True):
        weight.data.copy_(old)
    twins.check()
    twins.train(stack_loss)


def exchange_data(weight, other):
    weight.data, other.data = other.data, weight.data


def exchange_with_set(weight, other):
    old = weight.data
    weight.set_(other.detach())
    other.data = old


@pytest.mark.parametrize("exchange", [exchange_data, exchange_with_set])
def test_weights_are_exchanged_with_those_of_an_ordinary_model(exchange):
    twins = Twins(Stack())
    average = copy.deepcopy(twins.model)
    twins.train(stack_loss)
    pairs = list(zip(twins.model.parameters(), average.parameters(), strict=True))
    with torch.no_grad():
        for weight, other in 2 * pairs:
            expected = other.clone(), weight.clone()
            exchange(weight, other)
            assert weight.equal(expected[0])
            assert other.equal(expected[1])
    twins.train(stack_loss)


def test_an_exchange_that_would_lose_the_trained_weight_is_refused():
    twins = Twins(Stack()).train(stack_loss)
    weight = next(twins.model.parameters())
    with pytest.raises(overspill.UsageError, match=r"Assign `data.clone"):
        exchange_data(torch.zeros(weight.shape, device=weight.device), weight)
    twins.check()


def test_training_is_refused_after_swap_tensors():
    overspill.offload(model := Stack())
    optimizer = overspill.AdamW(model.parameters())
    model().backward()
    weight = next(model.parameters())
    torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.detach().clone()))
    with pytest.raises(overspill.UsageError, match="was swapped"):
        model()
    with pytest.raises(overspill.UsageError, match="no engine holds"):
        optimizer.step()


def keep_a_view_on_rank_0():
    with overspill.offload(model := Stack()) as engine:
        weight = next(model.parameters())
        expected = weight.detach().clone()
        kept = weight.detach() if engine.rank == 0 else expected
        weight.data = torch.zeros_like(expected)
        assert kept.equal(expected)


def test_only_some_ranks_may_keep_a_view_through_a_swap():
    on_ranks(2, keep_a_view_on_rank_0)


def copy_in(model, values):
    for weight, value in zip(model.parameters(), values, strict=True):
        weight.data.copy_(value)


def assign(model, values):
    for weight, value in zip(model.parameters(), values, strict=True):
        weight.data = value.to(weight.dtype)


def train_with_swaps(settings):
    def run(swap):
        model = Stack().bfloat16()
        with overspill.offload(model, **settings) as engine:
            optimizer = overspill.AdamW(model.parameters(), lr=1e-5)
            for step in range(4):
                torch.manual_seed(step)
                model().backward()
                optimizer.step()
                trained = [weight.detach().clone() for weight in model.parameters()]
                for values in ([1.01 * w for w in trained], [0 * w for w in trained], trained):
                    swap(model, values)
                    with torch.no_grad():
                        model()
            return whole_state(engine, model)

    expected = run(lambda *_: None)
    assert_same_bits(run(copy_in), expected)
    assert_same_bits(run(assign), expected)


def test_a_bf16_run_keeps_its_masters_through_a_swap(ranks, nvme):
    on_ranks(ranks, train_with_swaps, nvme)


def test_a_bf16_run_keeps_its_masters_where_the_weights_are_not_sharded():
    on_ranks(2, train_with_swaps, {"stage": 1, "optimizer": "host"})
