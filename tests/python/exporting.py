"""Trains a little, exports, and compares what loads with the live model."""

import os

import peft
import safetensors.torch
import torch
import transformers

import overspill
from integrations.models.test_architectures import logits
from overspill._integrations.exports.export_checkpoint import export_checkpoint
from twins import assert_same_bits, language_loss

AUTO = transformers.AutoModelForCausalLM


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    return peft.get_peft_model(model, config).train()


def trained(model, loss=language_loss, **settings):
    engine = overspill.offload(model.train(), **settings)
    overspill.AdamW(model.parameters(), lr=0.02).backward_and_step(loss(model))
    return engine


def export_both_ways(engine, scratch):
    engine.export(scratch / "live")
    engine.save(scratch / "checkpoint")
    export_checkpoint(scratch / "checkpoint", scratch / "stored", None, lambda *_: None)
    assert sorted(os.listdir(scratch / "live")) == sorted(os.listdir(scratch / "stored"))
    for file in (scratch / "live").glob("*.safetensors"):
        assert_same_bits(*map(safetensors.torch.load_file, (file, scratch / "stored" / file.name)))
    return scratch / "stored"


def assert_reloads_as(directory, model, **tolerance):
    loaded, report = AUTO.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(loaded.to(model.device)), logits(model), **tolerance)
    return loaded
