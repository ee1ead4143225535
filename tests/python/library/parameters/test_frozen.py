"""Frozen parameters of dtypes that the engine holds as bytes."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import overspill
from overspill._support.tensors import ELEMENT_TYPES
from processes import on_ranks, succeed
from twins import WIDTH, Stack, stack_loss

#: Odd, and large enough to reach the shards of three ranks.
SHAPE = (WIDTH, 131)


def values_of(dtype, seed):
    numbers = torch.randint(1, 100, SHAPE, generator=torch.Generator().manual_seed(seed))
    return (numbers % 2 if dtype == torch.bool else numbers.float()).to(dtype)


class Tables(nn.Linear):
    """A layer whose output depends on a table of every dtype, in backward too."""

    def __init__(self, seed):
        super().__init__(WIDTH, WIDTH)
        for dtype, name in ELEMENT_TYPES.items():
            self.register_parameter(name, nn.Parameter(values_of(dtype, seed), False))
        self.scalar = nn.Parameter(torch.tensor(seed + 1), False)
        self.transposed = nn.Parameter(values_of(torch.int16, seed).T, False)

    def forward(self, x):
        tables = (getattr(self, name) for name in ELEMENT_TYPES.values() if name != "C64")
        mean = sum(table.float().mean(1) for table in tables) + self.C64.abs().mean(1)
        shift = (x.double() @ self.F64).mean().float() / 1e3
        return super().forward(x) * (mean + self.transposed[3] * self.scalar) / 1e3 + shift


def tabled(seed=0):
    model = Stack(2)
    model.blocks = nn.ModuleList(Tables(seed + block) for block in range(2))
    return model


def frozen(model):
    return {name: p for name, p in model.named_parameters() if not p.requires_grad}


def assert_same_bytes(found, expected):
    for name, tensor in expected.items():
        dtype = found[name].dtype
        assert (dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        pair = (t.cpu().contiguous().view(-1).view(torch.uint8) for t in (found[name], tensor))
        assert torch.equal(*pair), name


def assert_holds(engine, model, expected):
    state = {name: engine.full_state(p)["weight"] for name, p in frozen(model).items()}
    widened = {k: v.float() if v.dtype == torch.bfloat16 else v for k, v in expected.items()}
    assert_same_bytes(state, widened)


def train_edit_and_store(scratch, settings):
    model = tabled()
    plain = copy.deepcopy(model)
    with overspill.offload(model, **settings) as engine:
        plain.to(engine.device)
        optimizers = overspill.AdamW(model.parameters()), torch.optim.AdamW(plain.parameters())
        for step in range(3):
            losses = []
            for twin, optimizer in zip((model, plain), optimizers, strict=True):
                twin.blocks[0].I64[5:40] += 2**40 * (step == 2) + 7
                twin.blocks[1].F16.data.mul_(0.5)
                twin.blocks[1].BOOL.logical_not_()
                torch.manual_seed(step)
                losses.append(stack_loss(twin))
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
        assert_holds(engine, model, frozen(plain))
        assert not engine.full_state(model.blocks[0].U8)["exp_avg"].any()
        engine.save(scratch / "checkpoint")
        engine.export(scratch / "live")
        engine.export(scratch / "converted", torch.bfloat16)
    if engine.rank == 0:
        torch.save(frozen(plain.cpu()), scratch / "expected")


@pytest.mark.parametrize("offloaded", [False, True], ids=["resident", "nvme"])
def test_every_dtype_is_used_edited_saved_and_exported(ranks, offloaded, scratch, nvme):
    on_ranks(ranks, train_edit_and_store, scratch, nvme if offloaded else {})
    expected = torch.load(scratch / "expected")
    model = tabled(seed=5)
    with overspill.offload(model) as engine:
        engine.load(scratch / "checkpoint")
        assert_holds(engine, model, expected)
    succeed("export", scratch / "checkpoint", scratch / "later")
    succeed("export", scratch / "checkpoint", scratch / "later converted", "--dtype", "bf16")
    floats = (torch.float64, torch.float32, torch.float16)
    converted = {k: v.bfloat16() if v.dtype in floats else v for k, v in expected.items()}
    for folder in ("live", "later", "converted", "later converted"):
        exported = safetensors.torch.load_file(scratch / folder / "model.safetensors")
        assert_same_bytes(exported, converted if "converted" in folder else expected)


def with_table(table):
    model = Stack()
    model.table = table
    return model


def test_a_checkpoint_of_another_dtype_of_the_same_size_is_refused(scratch):
    def model(dtype):
        return with_table(nn.Parameter(values_of(dtype, 0), False))

    with overspill.offload(model(torch.float16)) as engine:
        engine.save(scratch)
    refused = pytest.raises(overspill.CheckpointError, match="table")
    with overspill.offload(model(torch.int16)) as engine, refused:
        engine.load(scratch)


class Coded(nn.Parameter):
    pass


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (nn.Parameter(torch.ones(3).double()), "float64, which cannot be trained.*freeze"),
        (nn.Parameter(torch.ones(3, dtype=torch.complex128), False), "complex128.*view"),
        (Coded(torch.ones(3, dtype=torch.int8), False), "quantised"),
    ],
)
def test_what_bytes_cannot_stand_for_is_refused(table, message):
    with pytest.raises(overspill.ConfigError, match=f"'table' is.*{message}"):
        overspill.offload(with_table(table))
