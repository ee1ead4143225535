"""Every model type that can be shrunk goes through `train`, in full and with adapters."""

import contextlib
import json
import logging
import re
import warnings

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

from overspill._commands.cli import main
from shrinking import shrunk_configs
from training_data import write_rows

#: A type that has a tower is built with it.
AUTOS = dict.fromkeys(
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM
) | dict.fromkeys(
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, transformers.AutoModelForMultimodalLM
)
#: These must train, so that the test cannot pass by skipping or refusing everything.
COMMON = {"gemma3", "gpt2", "gpt_oss", "llama", "llama4", "mistral3", "mixtral", "qwen3_5"}
#: These also run with the quick tests: a head named as other layers are, a model that must be told
#: which tokens are text, and experts that are stored transposed.
ODD = {"git", "molmo2", "qwen3_vl_moe"}
REASONS = re.compile("is not a causal language model|sees the next token|no single vocabulary")

MARKERS = [98, 99]
IDS = torch.randint(3, 98, (2, 8), generator=torch.Generator().manual_seed(0))
IDS[:, 4] = torch.tensor(MARKERS)


def loss_of(model):
    with torch.no_grad():
        logits = model.eval()(input_ids=IDS, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), IDS[:, 1:]).item()


def save_base(kind, folder):
    """The first tiny copy that stock transformers runs on text, with two untrained markers."""
    for config in shrunk_configs(kind, auto := AUTOS[kind]):
        with contextlib.suppress(Exception):
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.float32)
            for table in filter(
                None, (model.get_input_embeddings(), model.get_output_embeddings())
            ):
                table.weight.data[MARKERS] = table.weight.data[MARKERS[0]].clone()
            model.save_pretrained(folder)
            model, report = auto.from_pretrained(folder, output_loading_info=True)
            if loss_of(model) < 1e3 and not report["missing_keys"]:
                return model
    return None


def save_tokenizer(folder):
    vocabulary = {f"w{number}": number for number in range(MARKERS[0])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    backend.add_special_tokens(["<start>", "<stop>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def shapes_in(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    return {name: tensor.shape for name, tensor in tensors.items()}


def last_eval_loss(out):
    return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"]


def assert_is_the_base(folder, auto, base, loss):
    assert shapes_in(folder) == shapes_in(folder.parents[1] / "base")
    assert transformers.AutoConfig.from_pretrained(folder).architectures == [type(base).__name__]
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert type(model) is type(base) and not any(report.values())
    assert loss_of(model) == pytest.approx(loss, rel=1e-4)


@pytest.fixture(autouse=True)
def keep_the_log(monkeypatch):
    """The commands take it over, and other tests read it."""
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log := logging.getLogger("overspill"), name, getattr(log, name))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in ODD else pytest.mark.slow) for kind in AUTOS]
)
def test_train_hands_back_the_model_that_it_was_given(kind, scratch, capsys, record_property):
    """The commands run in this process, since a new one would import the model's code again."""
    warnings.simplefilter("ignore")
    if (base := save_base(kind, scratch / "base")) is None:
        assert kind not in COMMON
        pytest.skip("no tiny copy of it runs on text")
    save_tokenizer(scratch / "base")
    untrained = pytest.approx(loss_of(base), rel=1e-4)
    data = write_rows(scratch / "rows.jsonl", [{"input_ids": row} for row in IDS.tolist()])

    def train(out, *flags):
        words = ["train", "--model", scratch / "base", "--data", data, "--eval-data", data]
        words += ["--out", out, "--seq-len", 8, "--batch-size", 2, "--steps", 1, "--lr", 0.01]
        return main([*map(str, (*words, "--dtype", "fp32", *flags))])

    if status := train(full := scratch / "full"):
        reason = REASONS.search(said := capsys.readouterr().err)
        assert status == 2 and reason and kind not in COMMON, said
        record_property("summary", f"train refuses {kind}: {reason[0]}")
        return
    assert last_eval_loss(full) != untrained
    assert_is_the_base(full / "model", AUTOS[kind], base, last_eval_loss(full))

    lora = scratch / "lora"
    assert not train(lora, "--lora-rank", 2, "--save-every", 1)
    assert last_eval_loss(lora) != untrained
    assert not main(["export", str(lora), str(lora / "merged"), "--merge"])
    assert_is_the_base(lora / "merged", AUTOS[kind], base, last_eval_loss(lora))
    experts = any(".experts." in name for name, _ in base.get_decoder().named_parameters())
    adapted = peft.PeftModel.from_pretrained(base, lora / "model")
    assert loss_of(adapted) == pytest.approx(last_eval_loss(lora), rel=1e-4)
    moved = [name for name, p in adapted.named_parameters() if "lora_B" in name and p.any()]
    assert moved and (not experts or any(".experts." in name for name in moved))
