"""Checkpoints of experts that `offload` splits into groups on one device, and not on another."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import overspill
from library.parameters.test_units import experts
from overspill._integrations.models.expert_groups import group_experts
from overspill._library.parameters.splits import split_stacks
from places import ROOT
from processes import on_ranks, succeed
from twins import assert_same_bits, language_loss, relative_error, whole_state

AUTO = transformers.AutoModelForCausalLM
FIXTURES = ROOT / "tests/fixtures"


class Run:
    """Three experts, each of which ends inside a block of int8 moments."""

    def __init__(self, *, split, dtype=torch.float32, **settings):
        sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4}
        counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
        routing = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
        torch.manual_seed(0)
        config = transformers.Qwen3MoeConfig(**sizes, **counts, **routing)
        self.model = AUTO.from_config(config, dtype=dtype, experts_implementation="eager")
        if split:
            group_experts(self.model, lambda _: True)
        self.engine = overspill.offload(self.model, **settings)
        named = list(self.model.named_parameters())
        self.optimizer = overspill.AdamW(
            {"params": [p for name, p in named if ("experts" in name) == of_experts]}
            for of_experts in (False, True)
        )

    def step(self):
        ids = torch.arange(11)[None].to(self.engine.device)
        self.optimizer.backward_and_step(self.model(input_ids=ids, labels=ids).loss)
        return self

    def state(self):
        """By the names of the unsplit model."""
        state = whole_state(self.engine, self.model)
        for name, names in split_stacks(self.model).items():
            parts = [state.pop(part) for part in names]
            state[name] = {k: torch.cat([p[k] for p in parts]) for k in parts[0] if k != "step"}
            state[name]["step"] = max(part["step"] for part in parts)
        return {f"{name}/{key}": v for name, fields in state.items() for key, v in fields.items()}


def assert_loaded(state, expected, *, exact):
    if not exact:
        for key in [key for key in expected if "experts" in key and "/exp_avg" in key]:
            assert relative_error([state.pop(key)], [expected[key]]) < 0.15, key
    assert_same_bits(state, {key: expected[key] for key in (expected if exact else state)})


def save_and_load_in_both_forms(scratch, moments):
    settings = {"dtype": torch.bfloat16, "moments": moments}
    for saved_split in (False, True):
        saver = Run(split=saved_split, **settings).step().step()
        saver.engine.save(scratch)
        assert ".groups." not in (scratch / "manifest.json").read_text()
        expected = saver.state()
        for split in (not saved_split, saved_split):
            loader = Run(split=split, **settings)
            loader.engine.load(scratch)
            assert_loaded(loader.state(), expected, exact=moments != "int8" or split == saved_split)
        assert_same_bits(loader.step().state(), saver.step().state())


@pytest.mark.parametrize(("moments", "ranks"), [("fp32", 2), ("bf16", 1), ("int8", 1), ("int8", 2)])
def test_experts_load_whether_or_not_they_are_split(moments, ranks, scratch):
    on_ranks(ranks, save_and_load_in_both_forms, scratch, moments)


def test_a_checkpoint_loads_on_a_device_of_another_size(scratch):
    experts().save_pretrained(scratch / "base")
    losses = []
    for saves, memory in ((True, "5MB"), (False, "1GB")):
        model = overspill.from_pretrained(scratch / "base")
        with overspill.offload(model, device_memory=memory) as engine:
            assert bool(split_stacks(model)) == saves
            if saves:
                overspill.AdamW(model.parameters(), lr=0.1).backward_and_step(language_loss(model))
            (engine.save if saves else engine.load)(scratch / "checkpoint")
            torch.manual_seed(0)
            losses.append(language_loss(model).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_the_groups_that_release_0_2_saved_load_in_both_forms(moments, split):
    run = Run(split=split, moments=moments)
    run.engine.load(FIXTURES / "experts-0.2.0" / moments)
    expected = safetensors.torch.load_file(FIXTURES / f"experts-0.2.0/{moments}.safetensors")
    assert_loaded(run.state(), expected, exact=split or moments == "fp32")
    assert [group["lr"] for group in run.optimizer.param_groups] == [0.01, 0.02]


def test_the_groups_that_release_0_2_saved_are_exported(scratch):
    succeed("export", FIXTURES / "experts-0.2.0/fp32", scratch)
    expected = safetensors.torch.load_file(FIXTURES / "experts-0.2.0/fp32.safetensors")
    for name, weight in AUTO.from_pretrained(scratch).state_dict().items():
        assert torch.equal(weight, expected[f"{name}/weight"])


def test_a_checkpoint_of_format_3_opens_whole():
    run = Run(split=True, moments="int8")
    run.engine.load(FIXTURES / "checkpoint-v3")
    assert_same_bits(
        run.state(), safetensors.torch.load_file(FIXTURES / "checkpoint-v3.safetensors")
    )


def test_groups_keep_their_own_step_counts(scratch, caplog):
    saver = Run(split=True).step()
    saver.model.model.layers[0].mlp.experts.groups[1].requires_grad_(False)
    saver.step().engine.save(scratch)
    assert json.loads((scratch / "manifest.json").read_text())["version"] == 3
    loader = Run(split=True)
    loader.engine.load(scratch)
    assert_same_bits(*(whole_state(run.engine, run.model) for run in (loader, saver)))
    assert not caplog.text
    joined = Run(split=False)
    joined.engine.load(scratch)
    assert_same_bits(joined.state(), saver.state())
    assert "different numbers of steps" in caplog.text


def test_an_optimizer_from_before_offload_gets_the_groups():
    model = experts()
    earlier = list(model.parameters())
    stock, optimizer = torch.optim.AdamW(earlier), overspill.AdamW(model.named_parameters())
    engine = overspill.offload(model, device_memory="5MB")
    assert split_stacks(model)
    for each in (optimizer, overspill.AdamW(earlier)):
        assert set(each.param_groups[0]["params"]) == set(model.parameters())
    assert set(optimizer.param_groups[0]["param_names"]) == set(dict(model.named_parameters()))
    optimizer.backward_and_step(language_loss(model))
    assert all(engine.full_state(p, "step")["step"] == 1 for p in model.parameters())
    stock.param_groups[0]["params"] = [p for p in earlier if p.dim() == 3]
    with pytest.raises(overspill.UsageError, match="split into groups"):
        stock.step()
