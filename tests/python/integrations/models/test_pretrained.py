"""Real models from the Hugging Face hub, on real text."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

import overspill
from twins import Twins, device_of

pytestmark = pytest.mark.slow


def fine_tune(name, model_class, nvme, *, steps, max_norm, length=16):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(topics["with"] + topics["for"], return_tensors="pt", verbose=False).input_ids
    twins = Twins(
        overspill.from_pretrained(name, torch.float32, model_class).train(),
        reference=model_class.from_pretrained(name, dtype=torch.float32).train(),
        lr=2e-5,
        **nvme | {"gradients": "auto"},
    )
    for step, batch in enumerate(ids.split(length, 1)[:steps], 1):

        def loss_of(model, rank, batch=batch):
            return model(
                input_ids=batch.to(device_of(model)), labels=batch.to(device_of(model))
            ).loss

        if max_norm is None:
            twins.backward_and_step(loss_of)
        else:
            twins.backward(loss_of)
            assert twins.clip(max_norm) > max_norm
            twins.step()
        yield step, twins
    twins.engine.close()


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_twenty_steps_of_smollm2_match(max_norm, nvme):
    name, model_class = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
    for _, twins in fine_tune(name, model_class, nvme, steps=20, max_norm=max_norm):
        twins.check()


@pytest.mark.parametrize(
    ("name", "model_class"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM"),
    ],
)
def test_ten_steps_have_pytorchs_losses(name, model_class, nvme):
    for step, twins in fine_tune(
        name, getattr(transformers, model_class), nvme, steps=10, max_norm=0.01
    ):
        # One of T5's ReLUs is within rounding of zero in step 5. After it, PyTorch's own fused and
        # plain AdamW differ by a whole learning rate in that neuron's weights.
        if step == 4 and "t5" in name:
            twins.check()
        if step == 10:
            twins.check(weights="t5" not in name)
