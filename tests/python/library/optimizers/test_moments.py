"""Moments that are stored in bf16 or in 8 bits."""

import pytest
import torch

import overspill
from processes import on_ranks
from twins import assert_same_bits, language_loss, llama, relative_error, whole_state

KINDS = ["bf16", "int8"]


def take_steps(engine, model, steps):
    optimizer, losses = overspill.AdamW(model.parameters(), lr=3e-3), []
    for step in steps:
        torch.manual_seed(8 * (step % 3) + engine.rank)
        loss = language_loss(model)
        losses.append(loss.item())
        if step % 2:
            optimizer.backward_and_step(loss)
        else:
            loss.backward()
            engine.clip_grad_norm_(1.0)
            optimizer.step()
    return losses


def trained(steps, dtype=torch.float32, **settings):
    model = llama(num_hidden_layers=2).to(dtype)
    with overspill.offload(model, **settings) as engine:
        return take_steps(engine, model, range(steps)), whole_state(engine, model)


def error_in(key, state, expected):
    return relative_error(*([tensor[key] for tensor in s.values()] for s in (state, expected)))


@pytest.mark.parametrize(("kind", "tolerance"), [("bf16", 0.002), ("int8", 0.01)])
def test_compact_moments_train_close_to_fp32(kind, tolerance):
    (losses, state), (expected, exact) = trained(24, moments=kind), trained(24)
    assert expected[-1] < expected[0] - 1
    assert losses == pytest.approx(expected, rel=tolerance)
    for key in ("exp_avg", "exp_avg_sq"):
        assert 0 < error_in(key, state, exact) < 15 * tolerance


@pytest.mark.parametrize(
    ("kind", "share"), [("bf16", 1 / 2), (torch.bfloat16, 1 / 2), ("int8", 1 / 4)]
)
def test_the_plan_counts_fewer_bytes(kind, share):
    def optimizer_bytes(**settings):
        with overspill.offload(torch.nn.Linear(1024, 1024), **settings) as engine:
            return sum(engine.plan.optimizer_bytes.values())

    assert optimizer_bytes(moments=kind) == pytest.approx(share * optimizer_bytes(), rel=0.08)


def compare_placements(kind, dtype, nvme):
    common = {"moments": kind, "stage": 3, "dtype": dtype}
    expected = trained(4, **common)
    for placement in (
        {"optimizer": "host", "update": "host", "write_moments": "backward"},
        {"optimizer": "host", "update": "device", "write_moments": "forward"},
        nvme | {"update": "device", "write_moments": "backward"},
    ):
        assert_same_bits(trained(4, **common, **placement), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_compact_moments_have_the_same_bits_wherever_they_live(kind, dtype, nvme):
    compare_placements(kind, dtype, nvme)


def resume_elsewhere(kind, nvme, directory):
    first, second = llama(num_hidden_layers=2), llama(num_hidden_layers=2)
    with overspill.offload(first, moments=kind, stage=3) as engine:
        losses = take_steps(engine, first, range(3))
        engine.save(directory)
    with overspill.offload(second, moments=kind, stage=3, **nvme) as engine:
        engine.load(directory)
        losses += take_steps(engine, second, range(3, 6))
        state = whole_state(engine, second)
    assert_same_bits((losses, state), trained(6, moments=kind, stage=3))


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_bit_for_bit(kind, nvme, scratch, caplog):
    resume_elsewhere(kind, nvme, scratch / "saved")
    assert "moments" not in caplog.text


def test_a_run_on_two_ranks_resumes_bit_for_bit(nvme, scratch):
    on_ranks(2, resume_elsewhere, "int8", nvme, scratch / "saved")


@pytest.mark.parametrize(
    ("saved", "loaded", "tolerance"),
    [("fp32", "bf16", 0.005), ("fp32", "int8", 0.05), ("int8", "fp32", 0), ("bf16", "int8", 0.05)],
)
def test_loading_converts_and_says_so(saved, loaded, tolerance, scratch, caplog):
    first, second = llama(num_hidden_layers=2), llama(num_hidden_layers=2)
    with overspill.offload(first, moments=saved) as engine:
        take_steps(engine, first, range(3))
        engine.save(scratch)
        expected = whole_state(engine, first)
    with overspill.offload(second, moments=loaded) as engine:
        engine.load(scratch)
        state = whole_state(engine, second)
    (warning,) = (record.message for record in caplog.records if "moments" in record.message)
    assert saved in warning and loaded in warning
    assert error_in("weight", state, expected) == error_in("step", state, expected) == 0
    assert max(error_in(key, state, expected) for key in ("exp_avg", "exp_avg_sq")) <= tolerance
