"""PEFT's and PyTorch's own rewrites of weights, and transforms over a model's inputs."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import overspill
from overspill._library.modules.compiling import compile_blocks
from processes import on_ranks
from twins import (
    WIDTH,
    Stack,
    Twins,
    assert_same_bits,
    checkpointed,
    device_of,
    language_loss,
    llama,
    llama_config,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=3, init_lora_weights=False, **options))


def adapted_experts():
    sizes = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    experts = {"moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(num_attention_heads=4, **sizes, **experts)
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    model = transformers.Qwen3MoeForCausalLM(config)
    return adapted(model, target_modules=["q_proj"], target_parameters=targets)


def train_experts(nvme, variant):
    model, reference = adapted_experts(), adapted_experts()
    if variant == "recomputed":
        checkpointed(model, reentrant=False)
    if variant == "thawed":
        for each in (model, reference):
            each.requires_grad_(True)
    twins = Twins(model, reference=reference, **nvme)
    if variant == "compiled":
        torch.compiler.reset()
        compile_blocks(model, backend="eager")
    twins.train()
    assert set(model.state_dict(keep_vars=True)) == set(reference.state_dict())
    if variant != "thawed":
        twins.engine.synchronize()
        written = twins.engine.stats()["nvme_written_bytes"]
        with torch.no_grad():
            twins.losses(language_loss)
        twins.engine.synchronize()
        assert twins.engine.stats()["nvme_written_bytes"] == written
    twins.model, twins.reference = model.merge_and_unload(), reference.merge_and_unload()
    twins.losses(language_loss)


@pytest.mark.parametrize(
    "variant", ["recomputed", "thawed", pytest.param("compiled", marks=pytest.mark.slow)]
)
def test_lora_on_fused_experts(variant, nvme):
    train_experts(nvme, variant)


def tied_adapters():
    model = llama(tie_word_embeddings=True, num_hidden_layers=1)
    return adapted(model, target_modules=["embed_tokens", "q_proj"], ensure_weight_tying=True)


def train_tied_adapters(nvme):
    twins = Twins(tied_adapters(), reference=tied_adapters(), **nvme).train()
    of_table = twins.model.get_input_embeddings().lora_embedding_A["default"]
    of_head = twins.model.get_output_embeddings().lora_B["default"].weight

    def require_tied():
        first, second = (twins.engine.full_state(p)["weight"] for p in (of_table, of_head))
        assert_same_bits(first, second.T)

    require_tied()
    of_head.data[3].fill_(2)
    require_tied()


def test_an_edit_of_tied_adapters_after_a_failed_step_stands():
    twins = Twins(tied_adapters(), reference=tied_adapters())
    with pytest.raises(RuntimeError, match="scalar outputs"):
        twins.optimizer.backward_and_step(language_loss(twins.model).expand(2))
    for model in (twins.model, twins.reference):
        model.get_input_embeddings().lora_embedding_A["default"].data.mul_(2)
    twins.train()


def test_adapters_that_are_tied_as_transposes(nvme):
    train_tied_adapters(nvme)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": list(range(100))},
    ],
)
def test_other_adapters_on_tied_embeddings_train_and_merge(options, nvme):
    model, reference = (
        adapted(llama(tie_word_embeddings=True, num_hidden_layers=1), **copy.deepcopy(options))
        for _ in range(2)
    )
    twins = Twins(model, reference=reference, **nvme).train()
    twins.model, twins.reference = model.merge_and_unload(), reference.merge_and_unload()
    twins.losses(language_loss)


def test_other_parameters_that_share_memory_are_refused():
    model = nn.ParameterList([torch.ones(2, 3, 4)])
    model.append(model[0].detach().permute(2, 0, 1))
    with pytest.raises(overspill.ConfigError, match="share memory"):
        overspill.offload(model)


class Twice(nn.Module):
    def forward(self, weight):
        return 2 * weight

    def right_inverse(self, weight):
        return weight / 2


def rewritten():
    model = Stack(blocks=0)
    rewrites = [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.4),
        lambda layer: prune.l1_unstructured(prune.random_unstructured(layer, "bias", 9), "bias", 9),
        parametrizations.spectral_norm,
        lambda layer: parametrize.register_parametrization(layer, "weight", Twice()),
    ]
    for rewrite in rewrites:  # As a unit, and within one.
        model.blocks.append(rewrite(nn.Linear(WIDTH, WIDTH)))
        model.blocks.append(nn.Sequential(rewrite(nn.Linear(WIDTH, WIDTH))))
    return model


def loss_of_rewritten(model, rank=0):
    x = torch.randn(3, WIDTH).to(device_of(model))
    for block in model.blocks:
        x = x + block(x).tanh()
    return x.square().mean()


def train_rewritten(nvme):
    model, reference = rewritten(), rewritten()
    twins = Twins(model, reference=reference, units=list(model.blocks), **nvme)
    if twins.engine.world_size > 1:  # The reference would run a power iteration for each rank.
        model.eval(), reference.eval()
    twins.train(loss_of_rewritten)
    for each in (model, reference):
        each.blocks[10].weight = torch.eye(WIDTH, device=twins.engine.device)
    twins.train(loss_of_rewritten)
    for each in (model, reference):
        prune.remove(each.blocks[4], "weight")
        parametrize.remove_parametrizations(each.blocks[10], "weight")
    twins.losses(loss_of_rewritten)


def test_weight_norm_pruning_and_parametrizations(nvme):
    train_rewritten(nvme)


def test_pruning_after_offload_is_refused_at_the_step():
    twins = Twins(Stack())
    prune.l1_unstructured(twins.model.blocks[0], "weight", 0.5)
    twins.model().backward()
    with pytest.raises(overspill.UsageError, match=r"pruning.*before offload"):
        twins.optimizer.step()


def test_a_view_that_a_module_keeps_is_still_refused():
    layer = nn.Linear(2, 2)
    layer.register_forward_pre_hook(lambda *_: None)
    layer.transposed = layer.weight.T
    with pytest.raises(overspill.ConfigError, match="still used by a view"):
        overspill.offload(layer)


class Field(Stack):
    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x


TRANSFORMS = [
    lambda model, x: torch.func.vmap(model)(x),
    lambda model, x: sum(torch.func.jvp(model, (x,), (x,))),
    lambda model, x: torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x),
    lambda model, x: torch.func.jacrev(model)(x[0]),
    lambda model, x: torch.func.jacfwd(model)(x[0]),
    lambda model, x: torch.func.hessian(lambda row: model(row).sum())(x[0]),
]


def train_through_transforms(nvme):
    twins = Twins(Field(blocks=3), **nvme)
    for transform in TRANSFORMS:

        def loss_of(model, rank, transform=transform):
            x = torch.randn(2, WIDTH).to(device_of(model))
            return transform(model, x).square().sum() + model(x).square().mean()

        twins.backward(loss_of)
        twins.step()
        twins.backward_and_step(loss_of)
        twins.check()


def test_transforms_over_the_inputs(nvme):
    train_through_transforms(nvme)


def train_all(nvme):
    train_experts(nvme, "recomputed")
    train_tied_adapters(nvme)
    train_rewritten(nvme)
    train_through_transforms(nvme)


def test_all_of_them_on_two_ranks(nvme):
    on_ranks(2, train_all, nvme)


def test_weights_convert_before_offload(scratch):
    llama().save_pretrained(scratch)
    weight, expected = overspill.from_pretrained(scratch).lm_head.weight, llama().lm_head.weight
    assert weight.tolist() == weight.detach().numpy().tolist() == expected.tolist()
    assert weight.detach().cpu().float().numpy().tolist() == expected.tolist()
    assert weight.numpy(force=True).tolist() == weight.detach().__array__().tolist()
    assert weight[3, 4].item() == expected[3, 4].item()
    drawn = overspill.from_config(llama_config()).lm_head.weight.detach()
    assert drawn.tolist() == drawn.numpy().tolist()


def test_reading_a_gradient_after_the_step_says_what_is_wrong():
    config = peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9, target_modules=["q_proj"])
    model = peft.get_peft_model(llama(num_hidden_layers=1), config)
    overspill.offload(model)
    optimizer = overspill.AdamW(model.parameters())
    language_loss(model).backward()
    optimizer.step()
    with pytest.raises(overspill.UsageError, match=r"lora_A.*the step has consumed it"):
        model.base_model.update_and_allocate(1)
    model.zero_grad()
    assert all(parameter.grad is None for parameter in model.parameters())
