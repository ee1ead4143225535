"""The default units: blocks, also inside stages, and split where the device is too small."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import overspill
from commands.planning.test_planning_commands import H100
from exporting import AUTO, assert_reloads_as, export_both_ways
from integrations.models.test_architectures import DECODER, build
from library.parameters.test_models import lora
from overspill._integrations.models.arithmetic import Arithmetic, Usage
from overspill._integrations.models.division import units_for
from overspill._library.parameters.units import divide
from overspill._library.settings import config_of
from processes import on_ranks, succeed
from twins import Twins, assert_same_bits, checkpointed, language_loss, llama, whole_state


def names(units):
    return [unit.name for unit in units if unit.parameters]


def test_blocks_are_found_inside_stages():
    config = transformers.ConvNextConfig(depths=[1, 1, 3, 1], hidden_sizes=[4, 4, 8, 4])
    found = names(divide(transformers.ConvNextModel(config), None))
    assert {"encoder.stages.1", *(f"encoder.stages.2.layers.{i}" for i in range(3))} < set(found)


def test_a_blocks_own_lists_do_not_make_it_a_stage():
    def block(name, count):
        mlps = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(count))
        module = nn.Linear(4, 4)
        module.add_module(name, nn.ModuleList(mlps))
        return module

    assert names(divide(nn.Sequential(block("experts", 8), block("mlp", 1)), None)) == ["0", "1"]
    assert "encoder.block.1" in names(divide(build("T5ForConditionalGeneration"), None))
    assert "base_model.model.model.layers.1" in names(divide(lora(llama()), None))


def train_in_parts(scratch, nvme):
    def wide():
        return checkpointed(
            llama(hidden_size=384, intermediate_size=512, num_hidden_layers=1), reentrant=False
        )

    block = [transformers.models.llama.modeling_llama.LlamaDecoderLayer]
    twins = Twins(wide(), units=block, **nvme)
    twins.backward_and_step()
    twins.engine.save(scratch / "checkpoint")
    small = nvme | {"device_memory": {1: "10MB", 2: "16MB"}[twins.engine.world_size]}
    with pytest.raises(overspill.CapacityError):
        overspill.offload(wide(), block, **small)
    with overspill.offload(model := wide(), **small) as engine:
        engine.load(scratch / "checkpoint")
        assert_same_bits(whole_state(engine, model), whole_state(twins.engine, twins.model))
    Twins(wide(), **small).train()


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
def test_a_block_that_is_too_large_is_split_and_loads_the_whole_blocks_state(ranks, scratch, nvme):
    on_ranks(ranks, train_in_parts, scratch, nvme)


def experts():
    """With more experts than a batch chooses, so that some groups are idle."""
    sizes = {"hidden_size": 96, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.Qwen3MoeConfig(**DECODER | sizes, num_experts=37, num_experts_per_tok=2)
    torch.manual_seed(0)
    return AUTO.from_config(config)


def train_in_groups(scratch, nvme):
    model, reference = overspill.from_pretrained(scratch / "base"), experts()
    ours = overspill.AdamW, torch.optim.AdamW
    with overspill.offload(model, device_memory="5MB", **nvme) as engine:
        assert len(model.model.layers[0].mlp.experts.groups) == 16
        pairs = [
            (m, kind(m.parameters())) for m, kind in zip((model, reference), ours, strict=True)
        ]
        reference.to(engine.device)
        for step in range(3):
            losses = []
            for each, optimizer in pairs:
                torch.manual_seed(step)
                losses.append(language_loss(each.train()))
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
        assert all(engine.full_state(p, "step")["step"] == 3 for p in model.parameters())
        out = scratch / "live"
        engine.export(out) if engine.world_size > 1 else export_both_ways(engine, scratch)
        loaded = assert_reloads_as(out, model)
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), rtol=0, atol=5e-4)
    stored = (safetensors.torch.load_file(d / "model.safetensors") for d in (scratch / "base", out))
    assert next(stored).keys() == next(stored).keys()


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
def test_a_stack_of_experts_that_is_too_large_trains_in_groups(ranks, scratch, nvme):
    experts().save_pretrained(scratch / "base")
    on_ranks(ranks, train_in_groups, scratch, nvme)


def test_splitting_changes_no_estimate_of_arithmetic_or_activations():
    def estimates(memory):
        model = experts()
        units = units_for(model, None, config_of({"device_memory": memory}), 1)
        arithmetic = Arithmetic(model, units, Usage(seq_len=64))
        flops = [sum(call[place] for call in arithmetic.calls(64)) for place in (1, 2)]
        (block,) = arithmetic.blocks()
        return len(units), *flops, arithmetic.kept_bytes(64), sum(p.widths for p in block)

    whole, split = estimates("1GB"), estimates("5MB")
    assert split[0] > whole[0] + 16 and split[1:] == pytest.approx(whole[1:])


@pytest.mark.parametrize("layers", [4, pytest.param(61, marks=pytest.mark.slow)])
def test_deepseek_v3_is_planned_on_80_gb_gpus(layers, scratch):
    transformers.DeepseekV3Config(num_hidden_layers=layers).save_pretrained(scratch)
    result = json.loads(succeed("plan", "--model", scratch, "--machine", H100, "--json").out)
    assert result["fits"] and result["total_bytes"]["device"] < 80e9
    assert result["parameters"] > (670e9 if layers == 61 else 15e9)
