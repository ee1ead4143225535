"""Several forward passes, evaluation, and a second model."""

import math
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import overspill
from processes import on_ranks
from twins import (
    Stack,
    Twins,
    assert_same_bits,
    language_loss,
    llama,
    stack_loss,
    tokens,
    whole_state,
)


class WholeGradients(TorchDispatchMode):
    """Counts the matrices of this shape that are alive at once."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.alive, self.most = shape, [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.mm.default and result.shape == self.shape:
            self.alive = [ref for ref in self.alive if ref() is not None]
            self.alive.append(weakref.ref(result.untyped_storage()))
            self.most = max(self.most, len(self.alive))
        return result


def run_several_forwards(nvme):
    twins = Twins(Stack(blocks=12), **nvme).train(lambda model, rank: model() * model())
    first, second = twins.losses(stack_loss), twins.losses(stack_loss)
    for loss in (*second, *first):
        loss.backward()
    twins.step()
    twins.check()
    for model, fewest, most in ((twins.model, 1, 2), (twins.reference, 12, 24)):
        loss = model() * model()
        with WholeGradients((13, 13)) as seen:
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
