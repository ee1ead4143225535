"""Several forward passes, evaluation, and a second model."""

import copy
import math

import pytest
import torch
import transformers
from torch.nn import functional

import overspill
from processes import on_ranks
from twins import (
    LiveResults,
    Stack,
    Twins,
    assert_same_bits,
    language_loss,
    llama,
    stack_loss,
    tokens,
    whole_state,
)


def run_several_forwards(nvme):
    twins = Twins(Stack(blocks=12), **nvme).train(lambda model, rank: model() * model())
    first, second = twins.losses(stack_loss), twins.losses(stack_loss)
    for loss in (*second, *first):
        loss.backward()
    twins.step()
    twins.check()
    for model, fewest, most in ((twins.model, 1, 2), (twins.reference, 12, 24)):
        loss = model() * model()
        with LiveResults(torch.ops.aten.mm.default) as seen:
            loss.backward()
        assert fewest <= seen.most <= most


def test_several_forwards_never_hold_the_whole_gradient(ranks, nvme):
    on_ranks(ranks, run_several_forwards, nvme)


def prefer(nvme):
    for closes_first in (0, 1):
        frozen = llama().requires_grad_(False)
        frozen_engine = overspill.offload(frozen, **nvme)
        twins = Twins(llama(), **nvme)
        plain_frozen = llama().requires_grad_(False).to(twins.engine.device)

        def loss_of(model, rank, frozen=frozen, twins=twins, plain_frozen=plain_frozen):
            other = frozen if model is twins.model else plain_frozen
            chosen, rejected = (
                (model(x, labels=x).loss - other(x, labels=x).loss)
                for x in (tokens(model), tokens(model))
            )
            return -functional.logsigmoid(rejected - chosen)

        assert twins.losses(loss_of)[0].item() == pytest.approx(math.log(2), abs=1e-6)
        twins.train(loss_of)
        assert sum(frozen_engine.plan.optimizer_bytes.values()) == 0
        models = (frozen, twins.model)
        (frozen_engine, twins.engine)[closes_first].close()
        assert language_loss(models[1 - closes_first]).isfinite()
        with pytest.raises(overspill.UsageError, match="closed"):
            language_loss(models[closes_first])


def test_a_second_frozen_model_beside_the_first(ranks, nvme):
    on_ranks(ranks, prefer, nvme)


def evaluate(nvme):
    states = []
    for curious in (False, True):
        twins = Twins(llama(), **nvme)

        def look(twins=twins, curious=curious):
            calls = twins.calls
            for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad) if curious else ():
                with mode():
                    twins.losses(language_loss)
                    prompt = tokens(twins.model)
                    assert torch.equal(
                        *(
                            m.generate(prompt, max_new_tokens=2)
                            for m in (twins.model, twins.reference)
                        )
                    )
            twins.calls = calls

        for _ in range(2):
            look()
            twins.backward()
            look()
            twins.backward()
            twins.step()
        states.append(whole_state(twins.engine, twins.model))
    assert_same_bits(*states)


def test_evaluation_sees_the_newest_weights_and_changes_nothing(ranks, nvme):
    on_ranks(ranks, evaluate, nvme)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_under_autocast_keeps_no_casts(mode, nvme):
    class Reader(Stack):
        def forward(self):
            x = torch.ones(2, self.width, device=self.blocks[0].weight.device)
            for block in self.blocks:
                x = block(x) @ block.weight
            return x

    twins = Twins(Reader(blocks=12), **nvme)
    with mode(), torch.autocast(twins.engine.device.type, torch.bfloat16):
        with LiveResults(torch.ops.aten._to_copy.default, torch.ops.aten.to.dtype) as casts:
            output = twins.model()
        assert torch.is_autocast_cache_enabled()
        assert_same_bits(output, twins.reference())
    assert casts.most == 1


def test_generate_with_a_static_cache_does_not_compile_itself(nvme, monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda call, **_: compiled.append(call) or call)
    everywhere = transformers.CompileConfig()
    everywhere._compile_all_devices = True
    twins = Twins(llama(), **nvme)
    prompt = tokens(twins.model)

    def generate(model):
        options = {"cache_implementation": "static", "compile_config": everywhere}
        return model.generate(prompt, max_new_tokens=3, **options)

    ours = generate(twins.model)
    assert not compiled
    assert torch.equal(ours, generate(copy.deepcopy(twins.model)))
    assert compiled


def test_a_weight_is_not_fetched_into_a_cuda_graph(monkeypatch):
    twins = Twins(Stack())
    with monkeypatch.context() as patch:
        patch.setattr("overspill._library.parameters.leases.current_stream", lambda device: 7)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        for use in (twins.model, twins.model.blocks[0].weight.sum):
            with pytest.raises(overspill.UsageError, match="CUDA graph"):
                use()
    twins.train(stack_loss)
