"""Buffers on several ranks, beside DistributedDataParallel."""

import os

import torch
import torch.distributed as dist
from torch import nn

import overspill
from processes import on_ranks


class Counting(nn.Module):
    """Changes its buffers in each of the usual ways."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.register_buffer("replaced", torch.zeros(8))
        self.register_buffer("unsaved", torch.zeros(8), persistent=False)

    def forward(self, x):
        y = self.layers(x + self.replaced + self.unsaved)
        if self.training:
            self.replaced = 0.5 * self.replaced + x.mean(0)
            self.unsaved.add_(x.std(0))
        return y.square().mean()


def train_beside_ddp(scratch):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    model, twin = Counting(), nn.parallel.DistributedDataParallel(Counting())
    with overspill.offload(model, device="cpu"):
        results = []
        for each, kind in ((model, overspill.AdamW), (twin, torch.optim.AdamW)):
            optimizer, losses = kind(each.parameters(), eps=1e-3), []
            torch.manual_seed(rank)
            for _ in range(3):
                for _ in range(2):
                    losses.append(each(torch.randn(6, 8) * (1 + 3 * rank)))
                    losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            losses.append(each.eval()(torch.ones(2, 8)))
            results.append((losses, list(each.buffers())))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_buffers_follow_rank_0(scratch):
    on_ranks(2, train_beside_ddp, scratch)
