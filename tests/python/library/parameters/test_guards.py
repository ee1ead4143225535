"""Uses of a weight other than a call of its module."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import overspill
from processes import on_ranks
from twins import (
    WIDTH,
    Stack,
    Twins,
    assert_same_bits,
    language_loss,
    llama,
    relative_error,
    stack_loss,
    tokens,
    whole_state,
)


class SavesWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.transposed = weight.T
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.transposed.T, gradient.T @ ctx.saved_tensors[0]


def use_from_outside(nvme):
    heads = [functional.linear, lambda x, weight: x @ weight.T, SavesWeight.apply]
    for index, head in enumerate(heads):

        def loss_of(model, rank, head=head):
            ids = tokens(model)
            assert model.lm_head.weight.shape == (257, 36)
            hidden = model.model(ids).last_hidden_state.flatten(0, 1)
            return functional.cross_entropy(head(hidden, model.lm_head.weight), ids.flatten())

        Twins(llama(tie_word_embeddings=index == 1), **nvme).train(loss_of)

    def with_a_penalty(model, rank):
        everything = torch.cat([parameter.flatten() for parameter in model.parameters()])
        return (
            model() + everything.square().sum() + (model.blocks[3].weight.detach() * model()).sum()
        )

    Twins(Stack(blocks=9), **nvme).train(with_a_penalty)


def test_weights_used_outside_their_module(ranks, nvme):
    on_ranks(ranks, use_from_outside, nvme)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scales = nn.ParameterList(torch.rand(12) for _ in range(3))
        self.table = nn.Embedding(257, 12)
        self.attention = nn.MultiheadAttention(12, 3, batch_first=True, bias=False)
        self.recurrent = nn.LSTM(12, 12, batch_first=True)
        self.towers = nn.ModuleDict(
            {"left": nn.utils.parametrizations.weight_norm(nn.Linear(12, 12))}
        )
        self.gate = nn.Parameter(torch.tensor(0.5))

    def forward(self):
        x = self.table(tokens(self))
        for scale in self.scales:
            x = x + self.attention(x * scale, x, x)[0]
        return (self.towers["left"](self.recurrent(x)[0]) * self.gate).square().mean()


def train_stock_layers(nvme):
    twins = Twins(Mixed(), reference=Mixed(), **nvme).train(stack_loss)
    with torch.inference_mode():
        twins.losses(lambda model, rank: model.eval()())


def test_stock_layers_that_reach_into_their_children(ranks, nvme):
    on_ranks(ranks, train_stock_layers, nvme)


def test_one_product_of_weights_from_three_units(nvme):
    class Product(nn.ModuleList):
        def forward(self):
            a, b, c = (layer.weight for layer in self)
            return (torch.addmm(a, b, c.T) * (c * a)).sum()

    torch.manual_seed(0)
    plain = Product(nn.Linear(70, 70, bias=False) for _ in range(3))
    model = copy.deepcopy(plain)
    with overspill.offload(model, list(model), **nvme) as engine:
        loss, expected = model(), plain.to(engine.device)()
        torch.testing.assert_close(loss, expected)
        loss.backward()
        expected.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        torch.testing.assert_close(engine.clip_grad_norm_(1), norm)


def test_a_side_output_brings_back_its_units_weights(nvme):
    """Hooks on a unit's outputs would miss this backward pass, which never goes through one."""

    def loss_of(model, rank):
        seen = []
        with model.model.layers[0].mlp.gate_proj.register_forward_hook(
            lambda *call: seen.append(call[2])
        ):
            language_loss(model)
        return seen[0].square().mean()

    Twins(llama(num_hidden_layers=7), **nvme).train(loss_of)


def test_autograd_grad_hooks_and_second_derivatives(nvme):
    twins = Twins(Stack(), **nvme)
    asked = [
        torch.autograd.grad(loss, model.blocks[1].weight)
        for loss, model in zip(
            twins.losses(stack_loss), (twins.model, twins.reference), strict=True
        )
    ]
    torch.testing.assert_close(*asked)
    assert all(parameter.grad is None for parameter in twins.model.parameters())

    def penalised(model, rank):
        loss = model()
        (gradient,) = torch.autograd.grad(loss, model.blocks[2].weight, create_graph=True)
        return loss + gradient.square().sum()

    for model in (twins.model, twins.reference):
        model.blocks[3].weight.register_hook(lambda gradient: gradient * 3)
    twins.train(penalised)


def edit(nvme):
    twins = Twins(Stack(), **nvme)
    saved = copy.deepcopy(twins.reference.state_dict())
    edits = [
        lambda model: model.blocks[1].weight.data[2:5].fill_(0.25),
        lambda model: nn.init.eye_(model.blocks[4].weight),
        lambda model: setattr(model.blocks[0].bias, "data", model.blocks[2].bias.detach() * 2),
        lambda model: torch._foreach_mul_([p.detach() for p in model.parameters()], 0.5),
        lambda model: model.load_state_dict(saved),
    ]
    for change in edits:
        twins.backward(stack_loss)
        twins.step()
        change(twins.model)
        change(twins.reference)
        twins.backward_and_step(stack_loss)
        twins.check()

    with pytest.raises(overspill.UsageError, match="before offload"):
        twins.model.bfloat16()
    twins.model.load_state_dict(saved, assign=True)
    with pytest.raises(overspill.UsageError, match=r"'blocks\.0\.weight' was replaced"):
        twins.optimizer.step()


def test_edits_reach_the_next_update_or_raise(ranks, nvme):
    on_ranks(ranks, edit, nvme)


def test_a_copy_of_an_offloaded_model_is_an_ordinary_one(nvme):
    twins = Twins(Stack(), **nvme)
    snapshot = copy.deepcopy(twins.model)
    twins.train(stack_loss)
    assert_same_bits(snapshot.cpu().state_dict(), Stack().state_dict())
    snapshot().backward()
    assert type(snapshot.blocks[0].weight.grad) is torch.Tensor


def edit_differently(nvme):
    twins = Twins(Stack(), **nvme)
    engine, (first, second) = twins.engine, twins.model.blocks[:2]
    before = whole_state(engine, twins.model)
    odd = float(engine.rank == engine.world_size - 1)
    edits = [
        lambda: first.weight[3, 5].fill_(odd),
        lambda: first.weight.add_(torch.rand(first.weight.shape, generator=by_rank).to(first.bias)),
        lambda: torch._foreach_add_([first.weight, second.bias], [1.0, odd]),
        lambda: functional.embedding(
            torch.tensor([engine.rank], device=engine.device), first.weight, max_norm=0.1
        ),
    ]
    by_rank = torch.Generator().manual_seed(engine.rank)
    for change in edits:
        with pytest.raises(overspill.UsageError, match="same edit on every rank"), torch.no_grad():
            change()
    assert_same_bits(whole_state(engine, twins.model), before)
    twins.train(stack_loss)


def test_an_edit_that_differs_between_ranks_is_refused_on_all_and_changes_nothing(nvme):
    on_ranks(3, edit_differently, nvme)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_result_of_another_size_is_not_written_over_a_weight():
    model = Stack()
    engine = overspill.offload(model)
    before = whole_state(engine, model)
    with pytest.raises(overspill.UsageError, match="would resize"):
        torch.neg(torch.ones(3, device=engine.device), out=model.blocks[0].bias.data)
    assert_same_bits(whole_state(engine, model), before)


@pytest.mark.parametrize("route", ["module", "outside"])
def test_a_gradient_of_another_dtype_is_converted(route, nvme):
    twins = Twins(Stack().bfloat16(), **nvme)
    x = torch.randn(4, WIDTH).to(twins.engine.device, torch.bfloat16)
    for model in (twins.model, twins.reference):
        layer = model.blocks[1]
        layer.weight.grad_dtype = torch.float32
        (layer(x) if route == "module" else x @ layer.weight.T).float().square().mean().backward()
    twins.optimizer.step()
    moment = twins.engine.full_state(twins.model.blocks[1].weight)["exp_avg"]
    assert relative_error([moment * 10], [twins.reference.blocks[1].weight.grad]) < 2e-3


def test_a_gradient_with_no_memory_of_its_own_is_converted_or_refused():
    class Replace(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, gradient):
            ctx.gradient = gradient
            return weight.sum()

        @staticmethod
        def backward(ctx, _):
            return ctx.gradient, None

    class Layer(nn.Linear):
        def forward(self, gradient):
            return Replace.apply(self.bias, gradient)

    model = Layer(4, 4)
    engine = overspill.offload(model)
    ones = torch.ones(4, device=engine.device)
    for gradient, norm in [
        (torch._efficientzerotensor(4, device=engine.device), 0),
        (ones[0].expand(4), 2),
        (ones.to_sparse(), 2),
    ]:
        model(gradient).backward()
        assert engine.clip_grad_norm_(10) == norm
        model.zero_grad()
    with pytest.raises(overspill.UsageError, match="'bias' is a TwoTensor"):
        model(TwoTensor(ones, ones)).backward()
