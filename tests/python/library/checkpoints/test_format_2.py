"""Checkpoints of format 2 that were saved by two ranks, and must open in every later release."""

import json
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import overspill
from places import ROOT
from twins import assert_same_bits, whole_state

FIXTURES = ROOT / "tests/fixtures"


def saved_model():
    """The matrix reaches into both ranks' shards, and ends inside a block of moments."""
    model = nn.Linear(47, 45, dtype=torch.bfloat16)
    model.table = nn.Parameter(torch.zeros(3, 5, dtype=torch.float16), requires_grad=False)
    return model


def expected_state(moments):
    return safetensors.torch.load_file(FIXTURES / f"checkpoint-v2-{moments}.safetensors")


@pytest.mark.parametrize("moments", ["bf16", "int8"])
def test_a_checkpoint_of_format_2_opens_whole(moments):
    model = saved_model()
    engine = overspill.offload(model, moments=moments)
    overspill.AdamW([model.weight, model.bias])
    engine.load(FIXTURES / f"checkpoint-v2-{moments}")
    state = {f"{k}/{f}": v for k, s in whole_state(engine, model).items() for f, v in s.items()}
    assert_same_bits(state, expected_state(moments))


def test_the_manual_says_how_to_decode_int8_moments():
    pieces = defaultdict(list)
    for file in sorted((FIXTURES / "checkpoint-v2-int8").glob("state-*")):
        for key, values in safetensors.torch.load_file(file).items():
            if key.startswith("moment_") and key.endswith(":weight"):
                pieces[key.partition(":")[0]].append(values.numpy())
    assert len(pieces["moment_codes"]) == 2
    codes = np.concatenate(pieces["moment_codes"])
    scales = np.concatenate(pieces["moment_scales"]).repeat(128)[: len(codes)].view(np.uint32)
    ladder, step = scales[0::2], scales[1::2].view(np.float32)
    rung, level = (codes & 255).astype(np.uint32), codes.view(np.int8)[1::2]
    bits = np.where(rung == 0, np.uint32(0), (ladder | 31) - ((rung - 1) << (ladder & 31)))
    exp_avg = level * step * (((bits >> 24) + 64) << 23).view(np.float32)
    expected = expected_state("int8")
    assert np.array_equal(bits.view(np.float32), expected["weight/exp_avg_sq"].flatten())
    assert np.array_equal(exp_avg, expected["weight/exp_avg"].flatten())


@pytest.mark.parametrize(("moments", "version"), [("fp32", 1), ("bf16", 2)])
def test_a_save_takes_the_lowest_version_that_holds_it(moments, version, scratch):
    overspill.offload(nn.Linear(3, 3), moments=moments).save(scratch)
    assert json.loads((scratch / "manifest.json").read_text())["version"] == version
