"""Things that models do with their weights."""

import copy
import math
import weakref

import peft
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import overspill
from processes import on_ranks
from twins import (
    Stack,
    Twins,
    assert_same_bits,
    checkpointed,
    device_of,
    language_loss,
    llama,
    stack_loss,
    tokens,
    whole_state,
)


def shared_everywhere():
    model = llama(tie_word_embeddings=True, num_hidden_layers=5)
    layers = model.model.layers
    layers[3].mlp.up_proj.weight = layers[0].mlp.up_proj.weight
    layers[4] = layers[1]
    return model


def train_tied(nvme):
    for reentrant in (None, False, True):
        model = shared_everywhere()
        if reentrant is not None:
            checkpointed(model, reentrant=reentrant)
        count = sum(parameter.numel() for parameter in model.parameters())
        twins = Twins(model, **nvme).train()
        assert twins.engine.plan.parameters == count
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert twins.engine.stats()["updates_in_backward"] > 0


def test_tied_weights_have_one_state(ranks, nvme):
    on_ranks(ranks, train_tied, nvme)


def lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    )


def train_lora(nvme):
    model = lora(llama().bfloat16())
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    twins = Twins(model, **nvme)
    plan, loaded = twins.engine.plan, twins.engine.stats()["nvme_written_bytes"]
    assert loaded == plan.weight_bytes["nvme"]
    assert (
        plan.optimizer_bytes["nvme"] == 4 * 2048 * 8
    )  # One padded shard for each block's adapters.
    # A third rounds differently in bf16, so the reference averages in fp32, as the ranks do.
    ranks = twins.engine.world_size
    for adapter in filter(lambda p: p.requires_grad, twins.reference.parameters()):
        adapter.register_hook(lambda gradient: gradient / ranks)

    def loss_of(model, rank):
        loss = language_loss(model)
        return loss + (loss - loss.detach()) * (ranks - 1) * (model is twins.reference)

    twins.backward_and_step(loss_of)
    twins.check()
    twins.engine.synchronize()
    assert twins.engine.stats()["nvme_written_bytes"] - loaded == 4 * 2048 * 12
    twins.backward(loss_of)
    twins.clip(0.01)
    twins.step()
    twins.check()

    model.get_input_embeddings().requires_grad_()
    language_loss(model).backward()
    with pytest.raises(overspill.UsageError, match=r"embed_tokens\.weight' was frozen at offload"):
        twins.optimizer.step()


def test_fp32_adapters_on_a_frozen_bf16_base(ranks, nvme):
    on_ranks(ranks, train_lora, nvme)


def test_a_weight_can_be_frozen_for_a_while(nvme):
    twins = Twins(Stack(), **nvme)
    for trainable in (False, True):
        for model in (twins.model, twins.reference):
            model.blocks[1].weight.requires_grad_(trainable)
        twins.train(stack_loss)


def recompute(nvme):
    for frozen in (False, True):
        fetches = []
        for reentrant in (None, False, True):
            model = llama(num_hidden_layers=7)
            model.model.layers[1:5].requires_grad_(not frozen)
            if reentrant is not None:
                checkpointed(model, reentrant=reentrant)
            stats = Twins(model, **nvme).train().engine.stats()
            fetches.append(stats["fetches"])
            assert reentrant or stats["updates_in_backward"] == 2 * (6 if frozen else 10)
        assert fetches == [fetches[0]] * 3

    def around_whole_calls(model, rank):
        x = torch.randn(3, 13).to(device_of(model)).requires_grad_()
        for block in [*model.blocks, model.blocks[1]]:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=True)
        return x.square().mean()

    assert (
        Twins(Stack(), **nvme).train(around_whole_calls).engine.stats()["updates_in_backward"] == 10
    )


def test_checkpointing_shares_backwards_fetch(ranks, nvme):
    on_ranks(ranks, recompute, nvme)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Stack()

    def forward(self, chosen):
        return self.experts(chosen)


def route(nvme):
    for units in (None, [Experts]):
        for settings in (nvme, {"stage": 1}):
            twins = Twins(nn.Sequential(Experts()) if units else Stack(), units=units, **settings)

            def loss_of(model, rank, twins=twins, units=units):
                chosen = (
                    [0]
                    + [1] * (rank == 0)
                    + [2] * (twins.optimizer.grad_norm is not None and twins.calls % 2)
                )
                return (model[0] if units else model)(chosen)

            twins.train(loss_of)
            assert twins.engine.full_state(list(twins.model.parameters())[-1])["step"] == 0


def test_unused_experts_get_no_decay_and_no_step(ranks, nvme):
    on_ranks(ranks, route, nvme)


def diverge(nvme):
    for settings in (nvme, {"stage": 2}, {"stage": 0}):
        twins = Twins(Stack(blocks=8), **settings)
        twins.train(lambda model, rank: model([0, 1] + [2, 3, 4] * rank + [5, 6, 7]))
        twins.train(lambda model, rank: sum(model([call, 7]) for call in range(rank + 1)))

    twins = Twins(llama(), **nvme)
    prompt, count = tokens(twins.model, rows=1), 3 + 6 * (twins.engine.rank % 2)
    texts = [
        m.generate(prompt, min_new_tokens=count, max_new_tokens=count)
        for m in (twins.model, twins.reference)
    ]
    assert torch.equal(*texts)
    twins.train()


def test_ranks_may_run_different_units(ranks, nvme):
    on_ranks(ranks, diverge, nvme)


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


class WholeGradients(TorchDispatchMode):
    """Counts the matrices of this shape that are alive at once."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.alive, self.most = shape, [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.mm.default and result.shape == self.shape:
            self.alive = [ref for ref in self.alive if ref() is not None]
            self.alive.append(weakref.ref(result.untyped_storage()))
            self.most = max(self.most, len(self.alive))
        return result


def run_several_forwards(nvme):
    twins = Twins(Stack(blocks=12), **nvme).train(lambda model, rank: model() * model())
    first, second = twins.losses(stack_loss), twins.losses(stack_loss)
    for loss in (*second, *first):
        loss.backward()
    twins.step()
    twins.check()
    for model, fewest, most in ((twins.model, 1, 2), (twins.reference, 12, 24)):
        loss = model() * model()
        with WholeGradients((13, 13)) as seen:
            loss.backward()
        assert fewest <= seen.most <= most


def test_several_forwards_never_hold_the_whole_gradient(ranks, nvme):
    on_ranks(ranks, run_several_forwards, nvme)


def prefer(nvme):
    for closes_first in (0, 1):
        frozen = llama().requires_grad_(False)
        frozen_engine = overspill.offload(frozen, **nvme)
        twins = Twins(llama(), **nvme)
        plain_frozen = llama().requires_grad_(False).to(twins.engine.device)

        def loss_of(model, rank, frozen=frozen, twins=twins, plain_frozen=plain_frozen):
            other = frozen if model is twins.model else plain_frozen
            chosen, rejected = (
                (model(x, labels=x).loss - other(x, labels=x).loss)
                for x in (tokens(model), tokens(model))
            )
            return -functional.logsigmoid(rejected - chosen)

        assert twins.losses(loss_of)[0].item() == pytest.approx(math.log(2), abs=1e-6)
        twins.train(loss_of)
        assert sum(frozen_engine.plan.optimizer_bytes.values()) == 0
        models = (frozen, twins.model)
        (frozen_engine, twins.engine)[closes_first].close()
        assert language_loss(models[1 - closes_first]).isfinite()
        with pytest.raises(overspill.UsageError, match="closed"):
            language_loss(models[closes_first])


def test_a_second_frozen_model_beside_the_first(ranks, nvme):
    on_ranks(ranks, prefer, nvme)


def evaluate(nvme):
    states = []
    for curious in (False, True):
        twins = Twins(llama(), **nvme)

        def look(twins=twins, curious=curious):
            calls = twins.calls
            for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad) if curious else ():
                with mode():
                    twins.losses(language_loss)
                    prompt = tokens(twins.model)
                    assert torch.equal(
                        *(
                            m.generate(prompt, max_new_tokens=2)
                            for m in (twins.model, twins.reference)
                        )
                    )
            twins.calls = calls

        for _ in range(2):
            look()
            twins.backward()
            look()
            twins.backward()
            twins.step()
        states.append(whole_state(twins.engine, twins.model))
    assert_same_bits(*states)


def test_evaluation_sees_the_newest_weights_and_changes_nothing(ranks, nvme):
    on_ranks(ranks, evaluate, nvme)


class Buffered(nn.Module):
    def __init__(self, rank):
        super().__init__()
        torch.manual_seed(rank)
        self.layer = nn.Linear(4, 4).bfloat16()
        self.router = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("order", torch.randperm(4))
        self.register_buffer("angles", torch.rand(4), persistent=False)

    def forward(self):
        x = torch.arange(12.0, device=device_of(self)).view(3, 4)[:, self.order] * self.angles
        return self.norm(self.router(self.layer(x.bfloat16()).float())).sin().mean()


def keep_buffers(nvme):
    rank = overspill._core.World.from_environment().rank
    with torch.device("meta" if rank == 2 else "cpu"):
        model = Buffered(rank)
    engine = overspill.offload(model, **nvme)
    expected = Buffered(0).to(engine.device)
    assert model() == expected()
    assert_same_bits(dict(model.named_buffers()), dict(expected.named_buffers()))
    assert [p.dtype for p in model.parameters()] == [p.dtype for p in expected.parameters()]
    overspill.AdamW(model.parameters()).backward_and_step(model())
    assert model.norm.num_batches_tracked == 2


def test_rank_zeros_buffers_and_weights_win_with_their_dtypes(ranks, nvme):
    on_ranks(ranks, keep_buffers, nvme)


def test_a_copy_of_an_offloaded_model_is_an_ordinary_one(nvme):
    twins = Twins(Stack(), **nvme)
    snapshot = copy.deepcopy(twins.model)
    twins.train(stack_loss)
    assert_same_bits(snapshot.cpu().state_dict(), Stack().state_dict())
    snapshot().backward()
    assert type(snapshot.blocks[0].weight.grad) is torch.Tensor


def test_a_kernel_gets_an_address_inside_a_pass(nvme):
    import ctypes

    model = Stack()
    expected, seen = model.blocks[1].weight[0, 0].item(), []

    def peek(module, args):
        seen.append(ctypes.c_float.from_address(module.weight.data_ptr()).value)

    model.blocks[1].register_forward_pre_hook(peek)
    overspill.offload(model, device="cpu", **nvme)
    model()
    assert seen == [expected]
    with pytest.raises(overspill.UsageError, match=r"blocks\.1\.weight"):
        model.blocks[1].weight.data_ptr()


def sharing_memory():
    model = Stack()
    model.blocks[1].weight.data = model.blocks[0].weight.data
    return model


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (lambda: Stack().half(), {}, r"blocks\.0\.weight' is torch\.float16.*bfloat16"),
        (lambda: Stack().to("meta"), {}, "has no value"),
        (lambda: nn.LazyLinear(3), {}, "no shape yet"),
        (sharing_memory, {}, "share memory"),
        (nn.ReLU, {}, "no parameters"),
        (Stack, {"units": [nn.Conv1d]}, "Conv1d"),
        (Stack, {"optimiser": "host"}, "Did you mean 'optimizer'"),
        (Stack, {"weights": "nvme"}, "nvme_dirs"),
        (Stack, {"nvme_dirs": ["/proc/scratch"]}, "/proc/scratch"),
        (Stack, {"device_memory": "1kB"}, r"needs .* and has 1 kB.*device_memory=\d+"),
    ],
)
def test_what_cannot_be_offloaded_is_named_and_left_as_it_was(build, settings, message):
    model = build()
    with pytest.raises((overspill.ConfigError, overspill.CapacityError), match=message):
        overspill.offload(model, **settings)
    assert all(type(p) in (nn.Parameter, nn.UninitializedParameter) for p in model.parameters())


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_cuda_without_a_gpu_says_why():
    with pytest.raises(
        overspill.ConfigError, match=r"device=cuda cannot be used: PyTorch .*device=cpu"
    ):
        overspill.offload(Stack(), device="cuda")
