"""Whole architectures, with default units and everything on NVMe."""

import pytest
import torch
import transformers
from torch import nn

import overspill
from processes import on_ranks
from twins import Twins, device_of, tokens

ENCODER = {
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
}
DECODER = ENCODER | {"vocab_size": 257, "num_key_value_heads": 1, "head_dim": 12}
ZOO = {
    "LlamaForCausalLM": DECODER,
    "Qwen2ForCausalLM": DECODER,
    "Qwen3MoeForCausalLM": DECODER
    | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20},
    "Gemma2ForCausalLM": DECODER | {"final_logit_softcapping": 0.1},
    "Gemma3ForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER | {"intermediate_size": 52, "output_router_logits": True},
    "GPT2LMHeadModel": {
        "vocab_size": 257,
        "n_embd": 36,
        "n_layer": 3,
        "n_head": 3,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "BertForMaskedLM": ENCODER | {"vocab_size": 257},
    "T5ForConditionalGeneration": {
        "vocab_size": 257,
        "d_model": 36,
        "d_kv": 7,
        "d_ff": 53,
        "num_layers": 2,
        "num_heads": 3,
        "decoder_start_token_id": 0,
    },
    "ViTForImageClassification": ENCODER | {"image_size": 12, "patch_size": 4},
    "ResNetForImageClassification": {
        "embedding_size": 7,
        "hidden_sizes": [7, 13],
        "depths": [2, 1],
        "layer_type": "basic",
    },
}


def build(name):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**ZOO[name], architectures=[name]))


def run(model):
    if model.main_input_name == "pixel_values":
        images = torch.randn(4, 3, 12, 12).to(device_of(model))
        return model(images, labels=tokens(model, 4)[:, 0] % 2)
    ids = tokens(model)
    return model(input_ids=ids, labels=ids)


def logits(model):
    torch.manual_seed(1)
    with torch.no_grad():
        return run(model.eval()).logits


def train(name, nvme):
    twins = Twins(build(name), **nvme).train(lambda model, rank: run(model).loss)
    assert twins.engine.stats()["updates_in_backward"] >= 6
    return twins


@pytest.mark.parametrize("name", ZOO)
def test_matches_pytorch_and_exports_what_transformers_loads(name, nvme, scratch):
    twins = train(name, nvme)
    torch.testing.assert_close(
        dict(twins.model.named_buffers()),
        dict(twins.reference.named_buffers()),
        rtol=1e-3,
        atol=1e-5,
    )
    twins.engine.export(scratch / "out")
    loaded, report = type(twins.model).from_pretrained(scratch / "out", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(loaded.to(twins.engine.device)), logits(twins.model))


def train_all(nvme):
    for name in ZOO:
        train(name, nvme).engine.close()


def test_all_match_on_two_ranks(nvme):
    on_ranks(2, train_all, nvme)


@pytest.mark.parametrize("name", ZOO)
def test_loads_with_the_logits_of_a_normal_load(name, nvme, scratch):
    build(name).save_pretrained(scratch / "saved", max_shard_size="50KB")
    model = overspill.from_pretrained(scratch / "saved")
    assert all(type(parameter) is not nn.Parameter for parameter in model.parameters())
    engine = overspill.offload(model, **nvme)
    expected = getattr(transformers, name).from_pretrained(scratch / "saved").to(engine.device)
    torch.testing.assert_close(logits(model), logits(expected))


@pytest.mark.parametrize("name", ZOO)
def test_random_weights_are_drawn_as_transformers_draws_them(name):
    expected = build(name)
    model = overspill.from_config(expected.config)
    assert all(type(parameter) is not nn.Parameter for parameter in model.parameters())
    engine = overspill.offload(model, device="cpu")
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))
    for (key, parameter), twin in zip(model.named_parameters(), expected.parameters(), strict=True):
        weight, twin = engine.full_state(parameter)["weight"], twin.detach()
        if twin.min() == twin.max():
            assert torch.equal(weight, twin), key
        elif twin.numel() > 30:
            assert float(weight.std() / twin.std()) == pytest.approx(
                1, abs=5 / twin.numel() ** 0.5
            ), key
