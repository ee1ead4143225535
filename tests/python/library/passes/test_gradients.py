"""Reading gradients between backward and step, and means over the ranks."""

import pytest
import torch
from torch import nn

import overspill
from processes import on_ranks
from twins import Stack, Twins, assert_same_bits, relative_error, whole_state


def with_idle_parameters():
    model = Stack()
    model.blocks[1].bias.requires_grad_(False)
    model.blocks[2].weight = model.blocks[0].weight
    model.codes = nn.Parameter(torch.ones(5, dtype=torch.int8), requires_grad=False)
    return model


def uneven_loss(model, rank):
    """No rank uses the last block, and only rank 0 the one before it."""
    return model([0, 1, 2, 3] if rank == 0 else [0, 1, 2])


def assert_reads_match(twins):
    norms = twins.engine.grad_norms()
    expected = dict(twins.reference.named_parameters())
    assert norms.keys() == expected.keys()
    for name, parameter in twins.model.named_parameters():
        gradient = twins.engine.full_state(parameter, "grad")["grad"]
        assert (gradient.shape, gradient.dtype) == (parameter.shape, torch.float32)
        if expected[name].grad is None:
            assert not gradient.any() and norms[name] == 0, name
        else:
            assert relative_error([gradient], [expected[name].grad]) < 1e-4, name
            assert norms[name] == pytest.approx(float(expected[name].grad.norm()), rel=1e-4)


def trained(look, **settings):
    twins = Twins(with_idle_parameters(), **settings)
    for _ in range(2):
        for _ in range(2):
            twins.backward(uneven_loss)
            look(twins)
        assert twins.clip(0.05) > 0.05
        look(twins)
        twins.backward(uneven_loss)
        look(twins)
        twins.step()
    with twins.engine as engine:
        return whole_state(engine, twins.model)


def read_at_every_stage(nvme):
    for settings in ({"stage": 0}, {"stage": 1}, {"stage": 2, "gradients": "host"}, nvme):
        assert_same_bits(trained(assert_reads_match, **settings), trained(id, **settings))


def test_gradients_are_read_as_pytorch_has_them_and_no_bit_changes(ranks, nvme):
    on_ranks(ranks, read_at_every_stage, nvme)


def refuse_at_other_times():
    model = Stack()
    engine = overspill.offload(model, timeout=120)
    optimizer = overspill.AdamW(model.parameters())
    weight = model.blocks[0].weight

    def assert_refused(cause):
        for read in (engine.grad_norms, lambda: engine.full_state(weight, "grad")):
            with pytest.raises(overspill.UsageError, match=cause):
                read()

    assert_refused("after backward, and before step")
    for end in (optimizer.step, optimizer.zero_grad, lambda: optimizer.backward_and_step(model())):
        model().backward()
        assert min(engine.grad_norms().values()) > 0
        end()
        assert_refused("after backward, and before step")
    model().backward()
    optimizer.zero_grad(set_to_none=False)
    assert set(engine.grad_norms().values()) == {0}
    loss = model()
    with model.blocks[2].register_forward_hook(lambda *_: assert_refused("not from a module")):
        model()
    loss.backward()
    assert "grad" not in engine.full_state(weight)

    middle = (engine.world_size - 1) / 2
    assert engine.mean(engine.rank) == middle
    assert engine.mean(torch.tensor([float(engine.rank)], requires_grad=True)) == middle
    for value in (torch.ones(2), "1", None):
        with pytest.raises(overspill.ConfigError, match="one number"):
            engine.mean(value)
    engine.close()


def test_gradients_are_refused_at_other_times_and_means_are_not(ranks):
    on_ranks(ranks, refuse_at_other_times)
