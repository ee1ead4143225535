"""Tied, frozen, recomputed and unused weights, and buffers."""

import peft
import pytest
import torch
from torch import nn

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
        x = torch.randn(3, model.width).to(device_of(model)).requires_grad_()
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
