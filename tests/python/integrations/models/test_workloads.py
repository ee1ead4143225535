"""The arithmetic that the planner is told of, and the settings that guide it."""

import json
import re
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import overspill
from commands.planning.test_planning_commands import H100
from overspill._commands.cli.arguments import parse
from overspill._commands.planning.machine import job_and_machine
from overspill._commands.planning.workload import Workload
from overspill._commands.steps import loop
from overspill._integrations.models.arithmetic import Arithmetic, Usage
from overspill._library.parameters.units import divide
from places import ROOT
from processes import command, succeed
from twins import Stack, llama_config

LENGTH = 256


def workload_of(config, directory, length=LENGTH):
    config.save_pretrained(directory)
    words = ["plan", "--model", directory, "--machine", H100, "--seq-len", length]
    return Workload(job_and_machine(parse([str(word) for word in words]))[0])


def forward_flops(workload):
    return sum(forward for _, forward, *_ in workload.arithmetic.calls(1))


def attention_width(config, directory):
    """Heads times head size, summed over the layers, from how the work grows with the length."""
    short, long = (forward_flops(workload_of(config, directory, n)) for n in (LENGTH, 2 * LENGTH))
    return (long - short) / (2 * LENGTH)


@pytest.mark.parametrize(
    ("kind", "changes", "width"),
    [
        ("qwen3", {"num_hidden_layers": 2, "head_dim": 256}, 2 * 32 * 256),
        ("gpt2", {}, 12 * 768),
        ("deepseek_v3", {"num_hidden_layers": 2}, 2 * 128 * (192 + 128) / 2),
        ("gemma4_text", {}, 8 * (25 * 256 + 5 * 512)),
        ("nemotron_h", {}, 32 * 128),
        ("qwen3_next", {"num_hidden_layers": 4}, 16 * 256),
        ("mamba", {}, 0),
    ],
)
def test_attention_costs_heads_times_head_size_where_a_layer_has_it(kind, changes, width, scratch):
    assert attention_width(transformers.AutoConfig.for_model(kind, **changes), scratch) == width


@pytest.mark.parametrize(
    ("kind", "billions"),
    [("mixtral", 12.7), ("llama4", 16.1), ("gpt_oss", 5.1), ("jamba", 11.8), ("llava", 6.6)],
)
def test_a_token_meets_only_its_experts_and_no_vision_tower(kind, billions, scratch):
    """These are the published counts of active parameters, less the embedding."""
    workload = workload_of(transformers.AutoConfig.for_model(kind), scratch, length=1)
    assert forward_flops(workload) / 2e9 == pytest.approx(billions, rel=0.02)


class Traffic(TorchDispatchMode):
    """Counts what the operations other than products and views read and write."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        free = func.is_view or re.search("mm|attention|view|empty|detach|prim", str(func))
        tensors = (t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor))
        self.bytes += not free and sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        return result


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"num_key_value_heads": 8}),
        ("qwen3", {"num_key_value_heads": 8}),
        ("gemma2", {"attn_logit_softcapping": None, "attn_implementation": "eager"}),
        ("gpt2", {"n_embd": 4096, "n_head": 32, "attn_pdrop": 0, "resid_pdrop": 0}),
    ],
)
def test_a_blocks_products_and_traffic_are_those_that_pytorch_runs(kind, changes):
    """Gemma 2 has a norm after its last product, so recomputation cannot stop before that."""

    def counted_and_estimated(blocks):
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=blocks, **changes)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        alone, attending = (
            Arithmetic(model, divide(model, None), Usage(seq_len=n)).calls(4096) for n in (0, 1024)
        )
        estimated = [sum(c[1] + c[2] for c in alone), sum(c[5] + c[6] for c in attending)]
        loop.prepare(model)
        with FakeTensorMode(allow_non_fake_inputs=True):
            model.to_empty(device="cpu")
            ids = torch.zeros(4, 1024, dtype=torch.long)
            with FlopCounterMode(display=False) as flops, Traffic() as moved:
                model(ids, use_cache=False).logits.sum().backward()
        counts = flops.get_flop_counts()["Global"]
        products = sum(count for op, count in counts.items() if str(op).endswith((".mm", ".addmm")))
        return torch.tensor([[products, moved.bytes], estimated], dtype=torch.float64)

    counted, estimated = (counted_and_estimated(2) - counted_and_estimated(1)).tolist()
    assert estimated[0] == pytest.approx(counted[0], rel=1e-6)
    # GPT-2 is charged for a rotary embedding that it lacks.
    assert 0.8 < estimated[1] / counted[1] < (1.35 if kind == "gpt2" else 1.2)


def test_small_products_of_experts_run_below_a_large_ones_rate(scratch):
    config = transformers.AutoConfig.from_pretrained(ROOT / "models/qwen3-30b-a3b")
    config.num_hidden_layers = 1
    arithmetic = workload_of(config, scratch).arithmetic
    few, many = (arithmetic.calls(tokens)[1][5] / tokens for tokens in (1024, 65536))
    assert few > 2 * many


def test_a_packed_matrix_takes_room_to_expand(scratch):
    llama_config(hidden_size=192, intermediate_size=1024).save_pretrained(scratch)
    words = ["plan", "--model", str(scratch), "--machine", str(H100), "--lora-rank", "1"]
    plain, packed = (
        Workload(job_and_machine(parse(words + more))[0]).activation_bytes
        for more in ([], ["--quantize", "nf4"])
    )
    assert packed - plain == 2.5 * 192 * 1024


@pytest.mark.parametrize("kind", ["gemma3n", "gemma4", "qwen3_vl", "mistral3"])
def test_plan_takes_vision_language_models_and_layers_that_differ(kind, scratch):
    transformers.AutoConfig.for_model(kind).save_pretrained(scratch)
    result = json.loads(succeed("plan", "--model", scratch, "--machine", H100, "--json").out)
    dense = 8 * result["parameters"] * 1024 / 550e12
    assert result["fits"] and 0.4 * dense < result["compute_seconds"] < 1.2 * dense


def test_compare_measures_a_vision_language_model_on_text(scratch):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"model_type": "clip_vision_model", "num_hidden_layers": 2, "image_size": 32}
    transformers.LlavaConfig(vision_config=vision, text_config=llama_config()).save_pretrained(
        scratch
    )
    words = ["--model", scratch, "--seq-len", 16, "--steps", 1, "--json"]
    rows = json.loads(succeed("compare", *words).out)["rows"]
    assert rows[-1]["loss"] == pytest.approx(rows[0]["loss"], rel=1e-2)


@pytest.mark.parametrize(
    ("kind", "said"), [("t5gemma2", "not a causal language model"), ("blt", "no single vocabulary")]
)
def test_a_model_that_cannot_be_planned_is_told_why(kind, said, scratch):
    transformers.AutoConfig.for_model(kind).save_pretrained(scratch)
    result = command("plan", "--model", scratch, "--machine", H100)
    assert result.status == 2 and said in result.err


def test_offload_takes_a_table_for_a_lookup_and_a_frozen_weight_for_less_work():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5), nn.Linear(5, 6, bias=False))
    model[2].requires_grad_(False)
    model.config = {"not": "transformers'"}
    with mock.patch("overspill._core.set_workload") as told:
        overspill.offload(model, tokens=10, accumulate=3).close()
    calls = [(0, 0, 0, False, 0), (1, 400, 800, True, 160), (2, 600, 600, True, 200)]
    assert [call[:5] for call in told.call_args.args[1]] == calls
    assert told.call_args.args[2:5] == (3, True, 0)


def test_a_packed_weight_counts_as_the_matrix_that_it_holds():
    plain, packed = (nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 6)) for _ in range(2))
    plain[0].weight.requires_grad_(False)
    packed[0].weight = nn.Parameter(torch.zeros(24, 1, dtype=torch.uint8), requires_grad=False)
    usage = Usage(recomputes_blocks=False)
    calls = [Arithmetic(model, divide(model, None), usage).calls(1, 1) for model in (plain, packed)]
    assert [call[:5] for call in calls[0]] == [call[:5] for call in calls[1]]
    assert calls[1][0][5] > calls[0][0][5], "it is expanded for each use"


@pytest.mark.parametrize(("update", "moments"), [("device", "forward"), ("host", "backward")])
def test_the_routes_are_keywords_and_show_in_the_plan(update, moments):
    settings = overspill.Config(update=update, write_moments=moments, machine=H100)
    with overspill.offload(Stack().to(torch.bfloat16), optimizer="host", **settings) as engine:
        away = engine.plan.optimizer_bytes["host"]
        assert engine.plan.device_updated_bytes == away * (update == "device")
        assert engine.plan.late_moment_bytes == away * (moments == "backward")


@pytest.mark.parametrize(
    "setting",
    [
        {"update": "gpu"},
        {"write_moments": 1},
        {"tokens": 0},
        {"slice_tokens": 0},
        {"moments": "fp16"},
        {"activations": "disk"},
        {"accumulate": 1.5},
        {"machine": "no"},
    ],
    ids=str,
)
def test_a_bad_hint_is_refused_by_name(setting):
    with pytest.raises(overspill.ConfigError, match=next(iter(setting))):
        overspill.offload(Stack(), **setting)
