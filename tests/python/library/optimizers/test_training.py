"""Recipes: accumulation, clipping, groups, and steps that go wrong."""

import itertools

import pytest
import safetensors.torch
import torch
from torch import nn

import overspill
from processes import on_ranks
from twins import (
    DEVICES,
    WIDTH,
    Stack,
    Twins,
    assert_same_bits,
    device_of,
    language_loss,
    llama,
    stack_loss,
    tokens,
    whole_state,
)


def every_stage(scratch):
    for stage, tier in itertools.product(range(4), ["device", "host", "nvme"]):
        sharded = ["optimizer", "gradients", "weights"][:stage]
        if sharded or tier == "device":
            yield {"stage": stage, "nvme_dirs": [scratch]} | dict.fromkeys(sharded, tier)


def train_at_every_stage(scratch):
    for settings in every_stage(scratch):
        twins = Twins(llama(num_hidden_layers=2, tie_word_embeddings=True), **settings).train()
        assert twins.engine.plan.stage == settings["stage"]
        twins.engine.close()


@pytest.mark.parametrize("ranks", [1, 2, 3], ids="{}ranks".format)
def test_every_stage_and_tier_matches(ranks, scratch):
    on_ranks(ranks, train_at_every_stage, scratch)


def test_the_comparison_fails_on_one_percent_of_scale():
    twins = Twins(llama())
    loss, expected = twins.losses(language_loss)
    (loss * 1.01).backward()
    expected.backward()
    twins.optimizer.step()
    twins.reference_optimizer.step()
    with pytest.raises(AssertionError, match="exp_avg"):
        twins.check()


def test_the_comparison_fails_on_one_percent_in_one_small_tensor():
    twins = Twins(llama())
    twins.model.model.layers[2].self_attn.k_proj.weight.register_hook(lambda g: g * 1.01)
    twins.backward()
    twins.step()
    with pytest.raises(AssertionError, match=r"exp_avg of model\.layers\.2\.self_attn\.k_proj"):
        twins.check()


def save_a_stack(path):
    overspill.offload(Stack(), stage=3).save(path)


@pytest.mark.parametrize("ranks", [2, 3], ids="{}ranks".format)
def test_every_rank_holds_real_elements_of_every_block_of_a_stack(ranks, scratch):
    on_ranks(ranks, save_a_stack, scratch)
    files = [safetensors.torch.load_file(file) for file in scratch.glob("*.safetensors")]
    assert len(files) == ranks
    for pieces, block in itertools.product(files, range(5)):
        assert any(v.numel() for k, v in pieces.items() if k.endswith(f"blocks.{block}.weight"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_placement_and_timing_gives_the_same_bits(dtype, device, scratch):
    first = None
    for *tiers, in_backward in itertools.product(*[["device", "host", "nvme"]] * 3, [False, True]):
        model = llama(num_hidden_layers=1, tie_word_embeddings=True).to(dtype)
        if device == "cuda":
            model.set_attn_implementation("eager")  # The fused kernels add in no fixed order.
        settings = dict(zip(["weights", "gradients", "optimizer"], tiers, strict=True))
        with overspill.offload(model, device=device, nvme_dirs=scratch, **settings) as engine:
            optimizer = overspill.AdamW(model.parameters())
            for _ in range(2):
                if in_backward:
                    optimizer.backward_and_step(language_loss(model))
                else:
                    language_loss(model).backward()
                    optimizer.step()
            state = whole_state(engine, model)
            assert engine.stats()["updates_in_backward"] == 6 * in_backward
        first = first or state
        assert_same_bits(state, first)


def accumulate(nvme):
    twins = Twins(llama(), **nvme)
    ids = tokens(twins.model, rows=12)
    labels = ids.masked_fill(torch.arange(9, device=ids.device) > ids[:, :1] % 8 + 1, -100)

    def part(rows):
        def loss_of(model, rank):
            batch = {"input_ids": ids.roll(rank, 1)[rows], "labels": labels[rows]}
            return model(**batch, num_items_in_batch=int((labels[:, 1:] >= 0).sum())).loss

        return loss_of

    for size in (12, 4, 1, 5):
        twins.backward()
        (twins.model if size % 2 else twins.optimizer).zero_grad()
        twins.reference.zero_grad()
        for first in range(0, 12, size):
            twins.backward(part(slice(first, first + size)))
        twins.step()
        twins.check()


def test_accumulation_and_dropped_gradients(ranks, nvme):
    on_ranks(ranks, accumulate, nvme)


def test_zeroed_gradients_still_count_as_in_pytorch(nvme):
    twins = Twins(Stack(), **nvme)
    twins.backward(stack_loss)
    for model in (twins.model, twins.reference):
        model.blocks[0].zero_grad(set_to_none=False)
        model.blocks[1].bias.grad = None
    assert twins.model.blocks[1].bias.grad is None
    assert twins.model.blocks[1].weight.grad.shape == (WIDTH, WIDTH)
    twins.step()
    twins.check()


def test_small_bf16_gradients_all_count_in_fp32():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    engine = overspill.offload(model, gradient_dtype="fp32")
    for value in [1024.0] + [1.0] * 256:
        model(torch.tensor([value]).to(engine.device, torch.bfloat16)).backward()
    assert engine.clip_grad_norm_(1) == 1280


def clip(nvme):
    twins = Twins(Stack(), **nvme)

    def spike(model, rank):
        return model() + 1000 * (rank == twins.engine.world_size - 1) * model([0])

    for loss_of, clipped in [(stack_loss, False), (spike, True), (stack_loss, False)]:
        twins.backward(loss_of)
        norm = twins.clip(50)
        assert (norm > 50) == clipped
        assert twins.engine._core.mean(norm) == pytest.approx(norm, rel=1e-15)
        twins.step()
        twins.check()


def test_clipping_above_and_below_the_threshold(ranks, nvme):
    on_ranks(ranks, clip, nvme)


def four_groups(model):
    blocks = model.blocks
    return [
        {"params": [blocks[0].weight, blocks[1].bias], "betas": (0.3, 0.9), "weight_decay": 5},
        {"params": []},
        {"params": [blocks[0].bias, blocks[1].weight], "lr": 0},
        {"params": blocks[2:].parameters(), "lr": 5e-3, "eps": 1e-3, "weight_decay": 0},
    ]


def follow_a_schedule(nvme):
    twins = Twins(Stack(), groups=four_groups, **nvme)
    optimizers = (twins.optimizer, twins.reference_optimizer)
    schedulers = [torch.optim.lr_scheduler.MultiStepLR(o, [1, 2], gamma=4) for o in optimizers]
    for in_backward in (True, False, False, True):
        if in_backward:
            twins.backward_and_step(stack_loss)
        else:
            twins.backward(stack_loss)
            twins.step()
        for scheduler in schedulers:
            scheduler.step()
    twins.check()


@pytest.mark.filterwarnings("error::UserWarning")
def test_groups_and_schedulers_at_both_timings(ranks, nvme):
    on_ranks(ranks, follow_a_schedule, nvme)


def overflow(nvme):
    twins = Twins(Stack(), **nvme).train(stack_loss)
    model, engine, optimizer = twins.model, twins.engine, twins.optimizer
    before = whole_state(engine, model)
    scale = torch.inf if engine.rank == engine.world_size - 1 else 1
    for bad in (1, 2):
        for micro_batch in range(3):
            (model() + model([0]) * (scale if micro_batch == bad else 1)).backward()
        assert not engine.clip_grad_norm_(1).isfinite()
        optimizer.step()
        assert optimizer.step_was_skipped
        assert_same_bits(whole_state(engine, model), before)
    twins.train(stack_loss)
    assert not optimizer.step_was_skipped
    assert engine.stats()["skipped_steps"] == 2

    with pytest.raises(overspill.NonFiniteError, match="partial"):
        optimizer.backward_and_step(model() + model([0]) * scale)
    assert all(
        t.isfinite().all() for state in whole_state(engine, model).values() for t in state.values()
    )


def test_an_infinity_on_one_rank_skips_the_step_on_all(ranks, nvme):
    on_ranks(ranks, overflow, nvme)


def step_past_an_infinity_in_one_shard(sizes, scratch):
    """The last element is in rank 1's shard, and the first in rank 0's."""
    model = Part(sizes)
    engine = overspill.offload(model, stage=3)
    optimizer = overspill.AdamW(model.parameters())
    optimizer.backward_and_step(model())
    scales = torch.ones(sum(sizes), device=engine.device)
    scales[-1] = torch.inf

    def counts():
        return [int(state["step"]) for state in whole_state(engine, model).values()]

    with pytest.raises(overspill.NonFiniteError, match="partial"):
        optimizer.backward_and_step(model(scales))
    expected = [2, 1][: len(sizes)]
    assert counts() == expected
    engine.save(scratch)
    optimizer.backward_and_step(model())
    assert counts() == [count + 1 for count in expected]
    assert all(state["weight"].isfinite().all() for state in whole_state(engine, model).values())


@pytest.mark.parametrize("sizes", [[2048, 2048], [4096]], ids=["a tensor each", "one tensor"])
def test_a_partial_step_leaves_no_wrong_step_count(sizes, scratch):
    on_ranks(2, step_past_an_infinity_in_one_shard, sizes, scratch)


def step_after_a_step_that_one_shard_skipped(moments, scratch):
    model = Part([4096])
    engine = overspill.offload(model, stage=3, moments=moments)
    optimizer = overspill.AdamW(model.parameters(), lr=1e-2, weight_decay=0)
    (weight,) = model.parameters()
    scales = torch.ones(4096, device=engine.device)
    scales[-1] = torch.inf
    with pytest.raises(overspill.NonFiniteError):
        optimizer.backward_and_step(model(scales))
    engine.save(scratch)
    before, states = weight.detach().clone(), []
    for _ in range(2):
        optimizer.backward_and_step(model(torch.ones_like(scales)))
        # With a constant gradient and the right count, Adam moves a weight by one learning rate.
        moved = (before - weight.detach()).abs() / 1e-2
        torch.testing.assert_close(moved, torch.ones_like(moved), rtol=0, atol=0.1)
        states.append(whole_state(engine, model))
        engine.load(scratch)
    assert_same_bits(*states)


@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_each_of_two_ranks_counts_its_own_steps_also_after_a_load(moments, scratch):
    on_ranks(2, step_after_a_step_that_one_shard_skipped, moments, scratch)


def take_small_steps(nvme):
    model = nn.Linear(3, 1, bias=False)
    nn.init.ones_(model.weight)
    engine = overspill.offload(model.bfloat16(), **nvme)
    optimizer = overspill.AdamW(model.parameters(), lr=1e-6)
    expected = nn.Parameter(torch.ones(1, 3))
    reference = torch.optim.AdamW([expected], lr=1e-6)
    for _ in range(100):
        optimizer.backward_and_step(model(torch.ones(3).to(device_of(model), torch.bfloat16)))
        expected.grad = torch.ones(1, 3)
        reference.step()
    master = engine.full_state(model.weight, ["weight"])["weight"]
    torch.testing.assert_close(1 - master, 1 - expected.detach(), rtol=1e-3, atol=0)


def test_small_steps_move_the_master_as_in_fp32(ranks, nvme):
    on_ranks(ranks, take_small_steps, nvme)


def failing_loss(model):
    def fail(gradient):
        raise ZeroDivisionError

    def arm(module, args, output):
        output.register_hook(fail)

    with model.blocks[2].register_forward_hook(arm):
        return model()


def fail_in_backward(nvme):
    twins = Twins(Stack(), **nvme)
    with pytest.raises(ZeroDivisionError):
        failing_loss(twins.model).backward()
    with pytest.raises(overspill.UsageError, match="zero_grad"):
        twins.optimizer.step()
    twins.optimizer.zero_grad()
    twins.train(stack_loss)

    with pytest.raises(ZeroDivisionError):
        twins.optimizer.backward_and_step(failing_loss(twins.model))
    twins.optimizer.zero_grad()
    twins.engine.save(nvme["nvme_dirs"][0] / "saved")
    twins.optimizer.backward_and_step(twins.model())
    counts = [int(twins.engine.full_state(block.bias)["step"]) for block in twins.model.blocks]
    assert counts == [5, 5, 5, 6, 6]


def test_after_an_exception_in_backward_the_run_can_be_saved_and_go_on(ranks, nvme):
    on_ranks(ranks, fail_in_backward, nvme)


def test_a_backward_pass_from_before_a_step_is_refused():
    model = Stack()
    overspill.offload(model)
    stale = model()
    overspill.AdamW(model.parameters()).backward_and_step(model())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


class Sizes(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = [[0, 1, 511, 513, 4097], [2], [1 + i % 3 for i in range(300)], [600_001]]
        self.parts = nn.ModuleList(Part(lengths) for lengths in sizes)

    def forward(self):
        return sum(part() for part in self.parts)


class Part(nn.Module):
    def __init__(self, lengths):
        super().__init__()
        self.values = nn.ParameterList(torch.randn(length) for length in lengths)

    def forward(self, scales=None):
        if scales is not None:
            return (torch.cat(list(self.values)) * scales).sum()
        return (torch.cat(list(self.values)) * torch.rand(())).sin().mean()


def train_odd_sizes(nvme, ranks, device):
    in_memory, on_drives = {"stage": 3}, nvme | {"host_memory": 600_000 * ranks}
    if device == "cuda":  # It needs room to stage for a GPU.
        on_drives = nvme
    states = []
    for settings in (in_memory, on_drives):
        twins = Twins(Sizes(), device=device, **settings)
        twins.backward_and_step(stack_loss)
        twins.check()
        states.append(whole_state(twins.engine, twins.model))
    assert_same_bits(*states)


@pytest.mark.parametrize("device", DEVICES)
def test_odd_sizes_give_the_same_bits_as_in_memory(ranks, device, nvme):
    on_ranks(ranks, train_odd_sizes, nvme, ranks, device)


def test_a_long_read_of_the_weights_shows_its_progress(nvme, monkeypatch, capfd):
    monkeypatch.setattr("overspill._support.progress._SECONDS_WORTH_A_BAR", 0)
    monkeypatch.setattr("overspill._support.progress._SECONDS_BETWEEN_LINES", 0)
    overspill.offload(Stack(), **nvme).close()
    lines = [line for line in capfd.readouterr().err.splitlines() if "reading weights" in line]
    percents = [int(line.split()[2].partition("/")[0]) for line in lines]
    assert percents == sorted(percents) and {0, 20, 80, 100} <= set(percents)
