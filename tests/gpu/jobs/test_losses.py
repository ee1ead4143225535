"""Each placement's losses beside plain PyTorch's, from the same weights, on every GPU."""

import copy
import itertools
import json

import pytest
import torch

import overspill
from harness import PLACEMENTS
from processes import GPUS, on_ranks
from twins import llama

RANKS = GPUS or 1
STEPS = 5
#: On a GPU a block has several tiles, and its copies take long enough to race with compute.
WIDTH, TOKENS = (1024, 256) if GPUS else (96, 32)
LR = 0.03 / WIDTH
#: The most that a loss may differ. In bf16 a last bit of the master can flip a weight's rounding.
TOLERANCES = {"float32": 1e-3, "bfloat16": 1e-2}

torch.set_num_threads(1)


def loss_of(model, rank):
    ids = torch.randint(8192, (1, TOKENS), generator=torch.Generator().manual_seed(rank))
    return model(input_ids=ids.to(model.device), labels=ids.to(model.device), use_cache=False).loss


def plain_losses(model):
    """Rank 0's, with master weights in fp32."""
    masters = [weight.detach().float().clone() for weight in model.parameters()]
    optimizer, losses = torch.optim.AdamW(masters, LR), []
    for _ in range(STEPS):
        for master in masters:
            master.grad = torch.zeros_like(master)
        for rank in range(RANKS):
            loss = loss_of(model, rank)
            losses += [loss.item()] * (rank == 0)
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            for master, gradient in zip(masters, gradients, strict=True):
                master.grad.add_(gradient, alpha=1 / RANKS)
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for weight, master in zip(model.parameters(), masters, strict=True):
            weight.data.copy_(master)
    return losses


def train(placement, dtype, directory):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    model = llama(vocab_size=8192, hidden_size=WIDTH, intermediate_size=3 * WIDTH, **heads)
    twin = copy.deepcopy(model.to(getattr(torch, dtype)))
    weights, state = PLACEMENTS[placement]
    losses = []
    with overspill.offload(
        model, weights=weights, optimizer=state, nvme_dirs=[directory]
    ) as engine:
        assert engine.device.type == ("cuda" if GPUS else "cpu")
        optimizer = overspill.AdamW(model.parameters(), LR)
        for _ in range(STEPS):
            loss = loss_of(model, engine.rank)
            loss.backward()
            engine.clip_grad_norm_(1.0)
            optimizer.step()
            losses.append(loss.item())
        rank, device = engine.rank, engine.device
    if rank == 0:
        (directory / "losses").write_text(json.dumps([losses, plain_losses(twin.to(device))]))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("placement", PLACEMENTS if GPUS else ["all-nvme"])
def test_the_losses_are_plain_pytorchs(placement, dtype, tmp_path, record_property):
    on_ranks(RANKS, train, placement, dtype, tmp_path)
    losses, expected = json.loads((tmp_path / "losses").read_text())
    difference = max(abs(a - b) for a, b in zip(losses, expected, strict=True))
    row = {"placement": placement, "dtype": dtype, "first": f"{losses[0]:.4f}"}
    row |= {"last": f"{losses[-1]:.4f}", "PyTorch's last": f"{expected[-1]:.4f}"}
    record_property("Losses", row | {"largest difference": f"{difference:.1e}"})
    assert losses == pytest.approx(expected, rel=0, abs=TOLERANCES[dtype])
    least_change = min(abs(a - b) for a, b in itertools.pairwise(expected))
    assert least_change > 3 * TOLERANCES[dtype], "An update that was lost would not show."
