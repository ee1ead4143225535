"""Code that takes a weight's address, or keeps or re-points its arguments."""

import contextlib
import ctypes
import importlib.util
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import overspill
from delays import delay_the_trainer
from overspill._library.parameters import leases
from overspill._library.parameters.guard import Guard
from processes import DEADLINE, GPUS, on_ranks
from twins import (
    WIDTH,
    LiveResults,
    Stack,
    Twins,
    assert_same_bits,
    device_of,
    llama,
    llama_config,
    stack_loss,
)


def read(address, like):
    """What a kernel would find there."""
    memory = (ctypes.c_float * like.numel()).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float32).view(like.shape).clone()


def train_with_triton(nvme):
    delay_the_trainer()
    from triton_scale import Scale

    class Block(nn.Linear):
        def forward(self, x):
            return Scale.apply(x @ self.weight.T, self.bias)

    model = Stack(blocks=0)
    model.blocks.extend(Block(WIDTH, WIDTH) for _ in range(6))
    train_without_copies(Twins(model, **nvme))
    if importlib.util.find_spec("liger_kernel"):
        from liger_kernel.ops import rms_norm
        from liger_kernel.transformers import LigerRMSNorm

        if not GPUS:  # The interpreter has no libdevice.
            rms_norm.rsqrt = lambda x: rms_norm.tl.rsqrt(x)
        model = Stack(blocks=0)
        model.blocks.extend(LigerRMSNorm(WIDTH, in_place=False) for _ in range(6))
        train_without_copies(Twins(model, **nvme))


def train_without_copies(twins):
    """Every address that a kernel gets for a weight is in the engine's own memory."""
    addresses, data_ptr = [], Guard.data_ptr
    storage_of = Guard.untyped_storage

    def note(guard):
        addresses.extend([data_ptr(guard), storage_of(guard).data_ptr()])
        return guard

    with (
        mock.patch.object(Guard, "data_ptr", lambda guard: data_ptr(note(guard))),
        mock.patch.object(Guard, "untyped_storage", lambda guard: storage_of(note(guard))),
    ):
        twins.train(stack_loss)
    slots = torch.from_dlpack(twins.engine._core.device_memory())
    in_slots = {0 <= address - slots.data_ptr() < slots.nbytes for address in addresses}
    assert in_slots == {leases._SWAP is not None}


def test_a_triton_kernel_takes_a_weight_in_both_passes(nvme):
    pytest.importorskip("triton")
    # Triton reads the variable as it is imported, which this process may have done already.
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": str(int(not GPUS))}
    settings = nvme | {"nvme_dirs": [str(path) for path in nvme["nvme_dirs"]]}
    code = f"from {__name__} import train_with_triton; train_with_triton({settings!r})"
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, check=True, timeout=DEADLINE
    )


@contextlib.contextmanager
def cudnn_or_its_habits():
    """cuDNN's flattening re-points its arguments, though its schema says that it writes nothing."""
    if GPUS:
        assert torch.backends.cudnn.is_acceptable(torch.ones(1, device="cuda"))
        yield
        return

    def flatten(weights, *_):
        whole = torch.cat([weight.flatten() for weight in weights])
        for weight, part in zip(weights, whole.split([w.numel() for w in weights]), strict=True):
            weight.set_(part.view_as(weight))
        return whole

    @torch.no_grad()
    def flatten_parameters(layer):
        weights = layer._flat_weights
        assert len({weight.data_ptr() for weight in weights}) == len(weights)
        torch._cudnn_rnn_flatten_weight(weights, 4, 8, 2, 8, 0, 1, True, False)
        # Its forward then looks for one buffer behind them all.
        torch.empty(0).set_(torch._C.TensorBase.untyped_storage(weights[0]))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(nn.RNNBase, "flatten_parameters", flatten_parameters),
    ):
        library.impl("_cudnn_rnn_flatten_weight", flatten, "CPU")
        yield


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.LSTM(24, 24, 2), nn.GRU(24, 24), nn.RNN(24, 24)])

    def forward(self):
        x = torch.randn(5, 2, 24).to(device_of(self))
        for layer in self.layers:
            x = layer(x)[0]
        return x.square().mean()


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("weights", ["device", "nvme"])
def test_recurrent_layers_train_on_their_newest_weights(weights, nvme):
    model, reference = Recurrent(), Recurrent()
    with cudnn_or_its_habits():
        Twins(model, reference=reference, **nvme | {"weights": weights}).train(stack_loss)


def test_what_an_operation_keeps_is_not_a_slot(nvme):
    twins = Twins(Stack(blocks=9), **nvme)
    weight, kept = twins.model.blocks[0].weight.detach(), []
    with torch.library._scoped_library("overspill_test", "DEF") as library:
        library.define("keep(Tensor weight) -> ()")
        library.impl("keep", lambda w: kept.append(w[:]), "CompositeExplicitAutograd")
        torch.ops.overspill_test.keep(weight)
    kept.append(torch.empty(0, device=weight.device))
    kept[1].set_(weight)
    expected = twins.reference.blocks[0].weight.detach().clone()
    twins.train(stack_loss)
    assert_same_bits(kept, [expected] * 2)


def test_nothing_gets_a_null_pointer_for_a_weight(nvme):
    def look(weight, expected):
        base = torch._C.TensorBase
        const = getattr(base, "const_data_ptr", base.data_ptr)  # Older PyTorch has only C++'s.
        for through_cpp in (base.data_ptr, const, torch.utils.dlpack.to_dlpack):
            with pytest.raises(RuntimeError, match="data pointer"):
                through_cpp(weight.detach())
        assert_same_bits(torch.from_dlpack(weight.detach()), expected)
        assert_same_bits(read(weight[2].data_ptr(), expected[2]), expected[2])
        assert_same_bits(read(weight.const_data_ptr(), expected), expected)
        looks.append(weight)

    looks = []
    model = overspill.from_config(llama_config())
    weight = model.lm_head.weight
    expected = torch.tensor(weight.tolist())
    look(weight, expected)
    model.lm_head.register_forward_pre_hook(lambda head, _: look(head.weight, expected))
    overspill.offload(model, device="cpu", **nvme)
    model(torch.ones(1, 2, dtype=torch.long)).logits.sum().backward()
    assert len(looks) == 2
    for outside_a_pass in (weight.data_ptr, weight.detach().__dlpack__):
        with pytest.raises(overspill.UsageError, match=r"lm_head\.weight"):
            outside_a_pass()
    gradient = weight.grad
    with pytest.raises(RuntimeError, match="data pointer"), torch._C.DisableTorchFunction():
        torch.Tensor.data_ptr(gradient)


def test_ties_can_be_found_by_address_before_offload(scratch):
    for tied in (False, True):
        llama(tie_word_embeddings=tied).save_pretrained(scratch / str(tied))
        model = overspill.from_pretrained(scratch / str(tied))
        assert (
            model.lm_head.weight.data_ptr() == model.model.embed_tokens.weight.data_ptr()
        ) == tied


class Grouped(torch.autograd.Function):
    """Adds up products with weights that it reads through a table of addresses."""

    @staticmethod
    def total(weights):
        table = [weight.data_ptr() for weight in weights]
        assert table == [weight.detach().data_ptr() for weight in weights]
        return sum(read(address, weights[0].flatten()) for address in table).view(WIDTH, WIDTH)

    @staticmethod
    def forward(ctx, x, *weights):
        ctx.save_for_backward(x, *weights)
        return x @ Grouped.total(weights)

    @staticmethod
    def backward(ctx, gradient):
        x, *weights = ctx.saved_tensors
        return gradient @ Grouped.total(weights).T, *[x.T @ gradient] * len(weights)


class Experts(nn.Module):
    COUNT = 12

    def __init__(self, recomputed):
        super().__init__()
        self.recomputed = recomputed
        self.weights = nn.ParameterList(torch.randn(WIDTH, WIDTH) / 30 for _ in range(self.COUNT))

    @property
    def weight(self):
        return self.weights[0]

    def forward(self, x):
        if self.recomputed:
            return checkpoint(Grouped.apply, x.requires_grad_(), *self.weights, use_reentrant=True)
        return Grouped.apply(x, *self.weights)


def use_tables(nvme):
    model = Stack(blocks=0)
    model.blocks.extend(Experts(recomputed=block == 1) for block in range(6))
    model.blocks[2:5].requires_grad_(False)
    twins = Twins(model, device="cpu", **nvme).train(stack_loss)
    with LiveResults(torch.ops.aten.clone.default) as copies:
        loss = model()
        assert not any(copy() for copy in copies.alive)
        loss.backward()
    assert copies.most == (0 if leases._SWAP else Experts.COUNT)
    assert not any(copy() for copy in copies.alive)
    twins.engine.close()


def test_a_table_of_addresses_holds_until_its_units_call_ends_and_no_longer(ranks, nvme):
    on_ranks(ranks, use_tables, nvme)


def test_an_address_shows_an_edit(nvme):
    class Layer(nn.Linear):
        @torch.no_grad()
        def forward(self):
            address = self.bias.data_ptr()
            self.bias.fill_(3)
            return read(address, self.bias)

    model = Layer(4, 4)
    engine = overspill.offload(model, device="cpu", **nvme)
    assert model().tolist() == engine.full_state(model.bias)["weight"].tolist() == [3] * 4


def test_addresses_of_more_units_than_can_be_on_lease(nvme):
    class Reader(Stack):
        def forward(self):
            weights = [block.weight for block in self.blocks]
            table = [weight.data_ptr() for weight in weights]
            return super().forward(), [read(address, weights[0]) for address in table]

    twins = Twins(Reader(blocks=12), device="cpu", **nvme)
    assert twins.engine.plan._weight_leases < 12
    assert_same_bits(twins.model()[1], twins.reference()[1])
