"""Draws models, placements and sequences of calls from a seed, and compares with PyTorch.

Each sequence must also give the bits of a run that offloads nothing.
"""

import functools
import itertools
import os
import random

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import overspill
from processes import on_ranks
from twins import Twins, assert_same_bits, device_of, whole_state

SEEDS = int(os.environ.get("OVERSPILL_TEST_SEEDS", 24))
#: Enough for the wider models' activations to be moved.
ROWS = 16
CALLS = ["forward", "backward", "backward", "evaluate", "clip", "step", "fused", "zero_grad"]
RESIDENT = {"weights": "device", "gradients": "device", "optimizer": "device"}
RESIDENT |= {"activations": "device"}


class Drawn(nn.Module):
    def __init__(self, draw):
        super().__init__()
        torch.manual_seed(draw.getrandbits(32))
        self.width = width = draw.choice([3, 17, 67])
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width, bias=draw.random() < 0.5), nn.Tanh()
            )
            for _ in range(draw.randint(1, 8))
        )
        self.head = nn.Linear(width, width)
        for block in self.blocks:
            if draw.random() < 0.2:
                block[1].weight = draw.choice([self.head, self.blocks[0][1]]).weight
            if draw.random() < 0.2:
                draw.choice([block, block[0]]).requires_grad_(False)

    def forward(self, path, reentrant, outside):
        x = torch.randn(ROWS, self.width).to(device_of(self)).requires_grad_()
        for block in (self.blocks[index] for index in path):
            plain = reentrant is None or not torch.is_grad_enabled()
            x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=reentrant))
        return (
            (x @ self.head.weight.T + self.head.bias if outside else self.head(x)).square().mean()
        )


class Alone(Twins):
    """Compact moments part from PyTorch's, so their runs are compared only with each other."""

    def losses(self, loss_of):
        self.calls += 1
        torch.manual_seed(self.calls * 8 + self.engine.rank)
        return (loss_of(self.model, self.engine.rank),)

    def clip(self, max_norm):
        self.engine.clip_grad_norm_(max_norm)

    def step(self):
        self.optimizer.step()

    def backward_and_step(self, loss_of):
        self.optimizer.backward_and_step(*self.losses(loss_of))


def draw_settings(draw, scratch):
    stage = draw.randint(0, 3)
    settings = {
        plane: draw.choice(["device", "host", "nvme"])
        for plane in ["optimizer", "gradients", "weights"][:stage]
    }
    units = draw.choice([None, [nn.Sequential], [nn.Linear], []])
    return settings | {
        "stage": stage,
        "units": units,
        "nvme_dirs": [scratch],
        "io": draw.choice(["auto", "threads"]),
        "update": draw.choice(["auto", "host", "device"]),
        "write_moments": draw.choice(["auto", "forward", "backward"]),
        "activations": draw.choice(["auto", "host", "nvme"]),
        "tokens": draw.choice([ROWS // 4, ROWS, 4 * ROWS]),
    }


def draw_loss(draw, twins):
    def draw_call():
        blocks = range(len(twins.model.blocks))
        path = blocks if draw.random() < 0.6 else draw.choices(blocks, k=draw.randint(0, 6))
        return path, draw.choice([None, False, True]), draw.random() < 0.2

    alike = draw_call()
    calls = [alike if draw.random() < 0.7 else draw_call() for _ in range(twins.engine.world_size)]
    return lambda model, rank: model(*calls[rank])


def saved_state(engine, directory):
    """This rank's pieces of a new checkpoint, or None while unused gradients forbid one."""
    try:
        engine.save(directory)
    except overspill.UsageError as error:
        assert "gradient" in str(error)
        return None
    file = sorted(directory.glob("state-*.safetensors"))[engine.rank]
    return {k: v.clone() for k, v in safetensors.torch.load_file(file).items() if "extra" not in k}


def run_sequence(seed, scratch, changes, *, checks):
    """Returns what it read. A check after each step leaves no update pending for the next."""
    draw, looks = random.Random(seed), random.Random(-seed - 1)
    kind = Twins if changes.get("moments", "fp32") == "fp32" else Alone
    twins = kind(Drawn(draw), **draw_settings(draw, scratch) | changes)
    waiting, seen = [], []
    # The twin drops its gradients at each step, where plain PyTorch would keep them to be zeroed.
    kept = set()
    twins.reference_optimizer.register_step_pre_hook(
        lambda *_: kept.update(p for p in twins.reference.parameters() if p.grad is not None)
    )
    for _ in range(24):
        if (chance := looks.random()) < 0.06:
            seen.append(saved_state(twins.engine, scratch / "saved"))
        elif chance < 0.16:
            seen.append(twins.engine.full_state(looks.choice(list(twins.model.parameters()))))
        call = draw.choice(CALLS)
        if call == "forward":
            waiting.append(twins.losses(draw_loss(draw, twins)))
        elif call == "backward":
            for loss in (
                waiting.pop(draw.randrange(len(waiting)))
                if waiting
                else twins.losses(draw_loss(draw, twins))
            ):
                loss.backward()
        elif call == "evaluate":
            with draw.choice([torch.no_grad, torch.inference_mode])():
                twins.losses(draw_loss(draw, twins))
        elif call == "clip":
            twins.clip(draw.choice([0.01, 100]))
        elif call == "zero_grad":
            drop, whole = draw.random() < 0.5, draw.random() < 0.5
            ours, theirs = (m if whole else m.blocks[0] for m in (twins.model, twins.reference))
            for parameter in kept.intersection(theirs.parameters()):
                parameter.grad = torch.ones_like(parameter)
                kept.remove(parameter)
            ours.zero_grad(drop)
            theirs.zero_grad(drop)
        else:
            fused = functools.partial(twins.backward_and_step, draw_loss(draw, twins))
            (fused if call == "fused" else twins.step)()
            waiting.clear()
            if checks:
                twins.check()
    seen.append(whole_state(twins.engine, twins.model))
    twins.engine.close()
    return seen


def run_sequences(seeds, scratch):
    for seed in seeds:
        try:
            resident = run_sequence(seed, scratch, RESIDENT, checks=False)
            for checks in (True, False):
                assert_same_bits(run_sequence(seed, scratch, {}, checks=checks), resident)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_random_sequences_of_calls_match(ranks, scratch):
    on_ranks(ranks, run_sequences, range(ranks * 10000, ranks * 10000 + SEEDS // ranks), scratch)


def run_every_route(seed, scratch, kind):
    common = {"stage": 3, "moments": kind}
    resident = run_sequence(seed, scratch, RESIDENT | common, checks=False)
    for tier, update, moments in itertools.product(
        ["host", "nvme"], ["host", "device"], ["forward", "backward"]
    ):
        route = common | {"optimizer": tier, "update": update, "write_moments": moments}
        assert_same_bits(run_sequence(seed, scratch, route, checks=False), resident)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_sequences_give_the_same_bits_on_every_route(ranks, scratch):
    on_ranks(ranks, run_every_route, ranks, scratch, "fp32")


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("moments", ["bf16", "int8"])
@pytest.mark.parametrize(
    "ranks", [1, pytest.param(3, marks=pytest.mark.slow)], ids="{}ranks".format
)
def test_sequences_with_compact_moments_give_the_same_bits_on_every_route(moments, ranks, scratch):
    for seed in range(3):
        on_ranks(ranks, run_every_route, seed, scratch, moments)
