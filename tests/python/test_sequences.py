"""Draws models, placements and sequences of calls from a seed, and compares with PyTorch."""

import functools
import os
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from processes import on_ranks
from twins import Twins, device_of

SEEDS = int(os.environ.get("OVERSPILL_TEST_SEEDS", 24))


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
        x = torch.randn(4, self.width).to(device_of(self)).requires_grad_()
        for block in (self.blocks[index] for index in path):
            plain = reentrant is None or not torch.is_grad_enabled()
            x = x + (block(x) if plain else checkpoint(block, x, use_reentrant=reentrant))
        return (
            (x @ self.head.weight.T + self.head.bias if outside else self.head(x)).square().mean()
        )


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
    }


def draw_loss(draw, twins):
    def draw_call():
        blocks = range(len(twins.model.blocks))
        path = blocks if draw.random() < 0.6 else draw.choices(blocks, k=draw.randint(0, 6))
        return path, draw.choice([None, False, True]), draw.random() < 0.2

    alike = draw_call()
    calls = [alike if draw.random() < 0.7 else draw_call() for _ in range(twins.engine.world_size)]
    return lambda model, rank: model(*calls[rank])


def run_sequence(seed, scratch):
    draw = random.Random(seed)
    twins = Twins(Drawn(draw), **draw_settings(draw, scratch))
    waiting = []
    for _ in range(24):
        call = draw.choice(
            ["forward", "backward", "backward", "evaluate", "clip", "step", "fused", "zero_grad"]
        )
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
            for model in (twins.model, twins.reference):
                (model if whole else model.blocks[0]).zero_grad(drop)
        else:
            fused = functools.partial(twins.backward_and_step, draw_loss(draw, twins))
            (fused if call == "fused" else twins.step)()
            waiting.clear()
            twins.check()
    twins.engine.close()


def run_sequences(seeds, scratch):
    for seed in seeds:
        try:
            run_sequence(seed, scratch)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_random_sequences_of_calls_match(ranks, scratch):
    on_ranks(ranks, run_sequences, range(ranks * 10000, ranks * 10000 + SEEDS // ranks), scratch)
