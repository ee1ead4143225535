"""Modules that run a slice of their tokens at a time, and those that must not."""

import copy
import functools

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import overspill
from integrations.trainers.test_trainer import AUTO, arguments, assert_same_history, plain_job
from library.passes.test_compiling import Graphs
from library.passes.test_lockstep import Group
from overspill._library.modules.compiling import compile_blocks
from overspill.transformers import Trainer
from peaks import Products, peak_bytes
from processes import on_ranks
from twins import VOCABULARY, Twins, checkpointed, device_of, language_loss, llama, relative_error

SLICE = 5
WIDTH, WIDE = 12, 31


def sliced_modules(model):
    """The names of the modules that have passed a trial."""
    forwards = {name: vars(m).get("forward_in_slices") for name, m in model.named_modules()}
    return {
        name for name, forward in forwards.items() if forward and any(forward.verdicts.values())
    }


def kinds_sliced(model):
    return {name.rpartition(".")[2] for name in sliced_modules(model)}


def ragged_loss(model, rank=0):
    """Rank 1's batch is too short to be sliced."""
    ids = torch.randint(VOCABULARY, (1, 4) if rank == 1 else (2, 9)).to(device_of(model))
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def train_llama(settings, reentrant):
    model = llama(num_hidden_layers=2)
    if reentrant is not None:
        checkpointed(model, reentrant=reentrant)
    twins = Twins(model, slice_tokens=SLICE, **settings).train(ragged_loss)
    expected = {"mlp", "input_layernorm", "post_attention_layernorm", "norm"}
    assert kinds_sliced(model) == (set() if twins.engine.rank == 1 else expected)
    twin = copy.deepcopy(model.model.layers[0].mlp) if twins.engine.world_size == 1 else None
    twins.engine.close()
    assert twin is None or twin(torch.ones(9, 36, device=device_of(twin))).shape == (9, 36)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_slices_train_as_plain_pytorch_with_moved_activations(reentrant, nvme):
    train_llama(nvme | {"activations": "nvme", "tokens": 18}, reentrant)


def test_ranks_need_not_agree_on_slicing(nvme):
    on_ranks(2, train_llama, nvme, False)


def test_micro_batches_in_lockstep_are_sliced_on_one_fetch(nvme):
    model = checkpointed(llama(num_hidden_layers=2, attention_dropout=0.3), reentrant=False)
    group = Group(model, slice_tokens=SLICE, activations="nvme", tokens=32, **nvme).train()
    fetches, group.count = group.traffic(), 1
    assert "mlp" in kinds_sliced(model) and fetches == group.traffic()
    assert group.engine.plan.kept_activation_bytes["nvme"]


def test_no_product_of_an_mlp_exceeds_a_slice_and_a_checkpointed_one_runs_twice():
    model = checkpointed(llama(num_hidden_layers=1), reentrant=False)
    with overspill.offload(model, slice_tokens=SLICE):
        language_loss(model).backward()
        with Products() as products:
            language_loss(model).backward()
    rows = [a[0] for a, b in products.shapes if b == (36, 53)]
    # Two projections run in forward and again in backward, and the third has an input's gradient.
    assert max(rows) == SLICE and sum(rows) == 5 * 18


def with_experts(experts):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        moe_intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts=4,
        num_experts_per_tok=2,
        output_router_logits=True,
        router_aux_loss_coef=0.5,
        experts_implementation=experts,
    )
    return checkpointed(transformers.Qwen3MoeForCausalLM(config), reentrant=False)


def test_experts_with_adapters_train_as_in_pytorch():
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=stacks, init_lora_weights=False
    )
    model = peft.get_peft_model(with_experts("grouped_mm"), config)
    with Twins(model, slice_tokens=SLICE).train().engine:
        assert not [name for name in sliced_modules(model) if "mlp" in name]


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_experts_are_sliced_and_their_routers_loss_sees_every_token(experts):
    model = with_experts(experts)
    with Twins(model, slice_tokens=SLICE).train().engine:
        assert "experts" in kinds_sliced(model) and "mlp" not in kinds_sliced(model)


def test_adapters_are_sliced_and_recomputed_with_the_one_that_forward_used():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(llama(num_hidden_layers=2), config)

    def loss_of(model, rank):
        loss = language_loss(model)
        model.base_model.set_adapter([])
        model.requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("lora_" in name)
        return loss

    twins = Twins(model, slice_tokens=SLICE)
    twins.backward(loss_of)
    twins.step()
    twins.check()
    assert "mlp" in kinds_sliced(model)


@pytest.mark.parametrize("whole", [False, True])
def test_the_slices_of_a_compiled_block_are_compiled(whole):
    graphs, model = Graphs(), checkpointed(llama(num_hidden_layers=2), reentrant=False)
    twins = Twins(model, slice_tokens=6)
    if whole:
        model.compile(backend=graphs)
    else:
        compile_blocks(model, backend=graphs, fullgraph=True)
    twins.train()
    assert 3 in graphs and 7 not in graphs
    if not whole:
        del graphs[:]
        twins.backward(lambda model, rank: ragged_loss(model, 1))
        graphs.require(7)


class Mlp(nn.Module):
    """`extra` changes its hidden layer."""

    def __init__(self, extra=lambda self, x: x):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDE), nn.Linear(WIDE, WIDTH)
        self.gate, self.table = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(999, WIDE))
        self.norm, self.extra = nn.BatchNorm1d(WIDE), extra
        self.losses, self.calls = [], 0

    def forward(self, x):
        return self.down(self.extra(self, self.up(x).tanh()).sin())


class Blocks(nn.Module):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(make() for _ in range(2))

    def forward(self, x=None):
        x = torch.randn(2, 9, WIDTH).to(device_of(self)) if x is None else x
        for block in self.blocks:
            x = x + block(x)
        extra = [block.losses.pop() for block in self.blocks for _ in list(block.losses)]
        return x.float().square().mean() + sum(each.square().mean() for each in extra)


def keep_for_the_loss(self, x):
    self.losses.append(x)
    return x


def count_calls(self, x):
    self.calls += 1
    return x * self.calls


def limit_capacity(self, x):
    chosen = nn.functional.one_hot(x.argmax(-1), WIDE)
    return x * (chosen.flatten(0, 1).cumsum(0).view_as(x) <= 300)


def set_the_gate_once(self, x):
    if not self.calls:
        self.calls = 1
        self.gate.data.copy_(x.detach()[0, 1, 0])
    return x * self.gate


def parametrize_for_a_call(self, x):
    parametrize.register_parametrization(self.down, "weight", nn.Tanh())
    x = x * self.down.weight.mean()
    parametrize.remove_parametrizations(self.down, "weight", leave_parametrized=False)
    return x


UNSLICEABLE = {
    "a parametrization": parametrize_for_a_call,
    "a mean behind a gate of zero": lambda self, x: x + self.gate * x.mean(1, keepdim=True),
    "a faint shift": lambda self, x: x + 1e-9 * x.roll(1, 1),
    "other rows": lambda self, x: x + x.flip(0),
    "positions that start at zero": lambda self, x: x + self.table[: x.shape[1]],
    "the length": lambda self, x: x * x.shape[1] ** 0.1,
    "batch norm": lambda self, x: self.norm(x.flatten(0, 1)).view_as(x),
    "a rare rescaling": lambda self, x: x / 2 if x.abs().max() > 5 else x,
    "a rare skip": lambda self, x: x * (torch.rand(()) > 1e-4),
    "a side output": keep_for_the_loss,
    "a counter": count_calls,
    "a capacity": limit_capacity,
    "an edit": set_the_gate_once,
}


@pytest.mark.parametrize("extra", UNSLICEABLE.values(), ids=UNSLICEABLE)
def test_a_module_that_slices_would_change_is_left_whole(extra):
    twins = Twins(Blocks(functools.partial(Mlp, extra)), slice_tokens=SLICE)
    for _ in range(2):
        twins.backward(lambda model, rank: model())
        twins.step()
    twins.check()
    assert not {"blocks.0", "blocks.1"} & sliced_modules(twins.model)
    buffers = [dict(model.named_buffers()) for model in (twins.model, twins.reference)]
    torch.testing.assert_close(*buffers)


def test_a_hook_within_a_module_keeps_it_whole_and_its_own_hook_sees_all_tokens():
    model, seen = Blocks(Mlp), []
    with overspill.offload(model, slice_tokens=SLICE):
        for module in (model.blocks[0].up, model.blocks[1]):
            module.register_forward_hook(lambda module, inputs, out: seen.append(out.shape[:2]))
        model().backward()
        assert seen == [(2, 9)] * 2 and sliced_modules(model) == {"blocks.1"}


@pytest.mark.parametrize("checkpoints", [False, True])
def test_backward_has_the_dropout_masks_of_forward(checkpoints):
    model = Blocks(lambda: Mlp(lambda self, x: nn.functional.dropout(x, 0.5, self.training)))
    with overspill.offload(model, slice_tokens=SLICE) as engine:
        x, direction = torch.randn(2, 2, 9, WIDTH).to(engine.device)

        def loss_at(x):
            torch.manual_seed(1)
            return checkpoint(model, x, use_reentrant=False) if checkpoints else model(x)

        slope = (loss_at(x + 0.01 * direction) - loss_at(x - 0.01 * direction)) / 0.02
        loss = loss_at(x.requires_grad_())
        model.train(checkpoints)
        loss.backward()
        torch.testing.assert_close((x.grad * direction).sum(), slope, rtol=2e-3, atol=0)
        assert sliced_modules(model) == {"blocks.0", "blocks.1"}


def test_a_second_derivative_goes_through_slices():
    def loss_of(model, rank):
        x = torch.randn(2, 9, WIDTH).to(device_of(model)).requires_grad_()
        return torch.autograd.grad(model(x), x, create_graph=True)[0].square().sum()

    twins = Twins(Blocks(Mlp), slice_tokens=SLICE)
    twins.backward(loss_of)
    twins.step()
    twins.check()
    assert sliced_modules(twins.model)


def test_a_step_between_forward_and_backward_is_refused():
    model = Blocks(Mlp)
    with overspill.offload(model, slice_tokens=SLICE):
        optimizer, stale = overspill.AdamW(model.parameters()), model()
        optimizer.backward_and_step(model())
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            stale.backward()


def test_the_trainer_has_the_stock_losses_in_slices(tiny, scratch):
    args, job = arguments(scratch), plain_job(tiny)
    stock = transformers.Trainer(AUTO.from_pretrained(tiny), args, **job)
    ours = Trainer(overspill.from_pretrained(tiny), args, **job, offload={"slice_tokens": SLICE})
    for trainer in (stock, ours):
        trainer.train()
    assert_same_history(ours, stock)
    assert "mlp" in kinds_sliced(ours.model)


def test_bf16_gradients_of_many_slices_are_summed_in_fp32():
    model = Blocks(Mlp).bfloat16()
    exact, x = copy.deepcopy(model).float(), (torch.randn(1, 1024, WIDTH) + 1).bfloat16()
    exact(x.float()).backward()
    with overspill.offload(model, slice_tokens=4) as engine:
        model(x.to(engine.device)).backward()
        got = engine.full_state(model.blocks[1].down.bias, "grad")["grad"]
    assert relative_error([got], [exact.blocks[1].down.bias.grad]) < 5e-3


def test_slices_of_a_wide_mlp_take_a_fraction_of_the_memory():
    def peak(**settings):
        model = llama(hidden_size=24, intermediate_size=512, num_hidden_layers=1, vocab_size=8)
        ids = torch.zeros(64, 128, dtype=torch.long)
        with overspill.offload(checkpointed(model, reentrant=False), device="cpu", **settings):
            return peak_bytes(lambda: model(input_ids=ids, labels=ids).loss.backward())

    assert peak(slice_tokens=512) < 0.3 * peak()
