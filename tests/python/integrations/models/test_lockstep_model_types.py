"""Each model type that can be shrunk has PyTorch's results with lockstep, or is found out."""

import contextlib
import copy
import warnings

import pytest
import torch

import overspill
from commands.runs.test_train_model_types import AUTOS, COMMON
from library.passes.test_lockstep import ON_HOST
from overspill._commands.steps import loop
from overspill._library.api.trainers import group_size, try_lockstep
from shrinking import shrunk_configs

#: The types that the trial makes run one after another. The manual lists them too.
FOUND_OUT = {"big_bird"}


def run(model, index):
    """Micro-batches differ in their tokens, length and dropout."""
    torch.manual_seed(index)
    ids = torch.randint(3, 98, (2, [8, 5, 8][index]))
    logits = model(input_ids=ids, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:])
    loss.backward()
    return loss.detach()


def plain_results(kind):
    """An untouched tiny model, with the losses and gradients of its twin. Otherwise None."""
    for config in shrunk_configs(kind, AUTOS[kind]):
        with contextlib.suppress(Exception):
            torch.manual_seed(0)
            model = AUTOS[kind].from_config(config, dtype=torch.float32)
            loop.prepare(model)
            twin = copy.deepcopy(model)
            losses = [run(twin, index) for index in range(3)]
            gradients = {name: p.grad for name, p in twin.named_parameters() if p.grad is not None}
            if all(each.isfinite().all() for each in (*losses, *gradients.values())):
                return model, losses, gradients
    return None


@pytest.mark.slow
@pytest.mark.parametrize("kind", AUTOS)
def test_lockstep_changes_nothing_or_is_turned_off(kind, caplog, record_property):
    warnings.simplefilter("ignore")
    if (plain := plain_results(kind)) is None:
        assert kind not in COMMON
        pytest.skip("no tiny copy of it trains on text")
    model, losses, gradients = plain
    with overspill.offload(model, device="cpu", lockstep=3, **ON_HOST) as engine:
        try_lockstep(engine, lambda index: run(model, index), trains=True)
        torch.testing.assert_close(
            engine.accumulate(lambda index: run(model, index), range(3)), losses, rtol=1e-5, atol=0
        )
        least = 1e-6 * max(float(gradient.norm()) for gradient in gradients.values())
        for name, expected in gradients.items():
            got = engine.full_state(model.get_parameter(name), "grad")["grad"]
            assert (got - expected).norm() <= 1e-4 * expected.norm() + least, name
        assert (group_size(engine) == 1) == (kind in FOUND_OUT), caplog.text
    if kind in FOUND_OUT:
        record_property("summary", f"The trial of lockstep finds out {kind}.")
