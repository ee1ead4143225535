"""What `--lora-rank` adapts when no other flag says so."""

import peft
import pytest
import torch
import transformers

import overspill
from commands.runs.test_train_command import metrics
from exporting import AUTO, adapted
from overspill._commands.data.sequences import batch_of
from overspill._commands.jobs.markers import markers_to_train
from overspill._commands.steps.loss import loss_form, summed_loss
from processes import succeed
from towers import SIZES, save_with_a_tower
from training_data import chat, corpus_of, write_rows
from twins import llama

IDS = torch.randint(3, 256, (2, 8), generator=torch.Generator().manual_seed(0))
MAMBA = {"d_ssm": 32, "n_heads": 2, "d_head": 16, "d_state": 8, "chunk_size": 8}
LAGUNA = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
GREETING = chat("hello", "yes")
START, STOP = 257, 258


def adapt(base, model, scratch):
    """The layers whose adapters have moved. Stock PEFT must give the run's loss with them."""
    data = write_rows(scratch / "rows.jsonl", [{"input_ids": row} for row in IDS.tolist()])
    words = ["train", "--model", base, "--data", data, "--eval-data", data, "--out", scratch / "o"]
    succeed(*words, "--seq-len", 8, "--steps", 1, "--lr", 0.01, "--lora-rank", 2, "--dtype", "fp32")
    model = peft.PeftModel.from_pretrained(model, scratch / "o/model").eval()
    loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss.item()
    assert loss == pytest.approx(metrics(scratch / "o")[-1]["eval_loss"], rel=1e-5)
    matrices = {name: p for name, p in model.named_parameters() if "lora_B" in name}
    assert all(matrix.any() for matrix in matrices.values())
    return " ".join(matrices)


@pytest.mark.parametrize(
    ("kind", "changes", "wanted", "unwanted"),
    [
        ("gpt_oss", {"num_local_experts": 4}, ".experts.", "router"),
        (
            "llama4_text",
            {"num_local_experts": 2, "intermediate_size_mlp": 8},
            ".experts.",
            "router",
        ),
        ("falcon_h1", {f"mamba_{k}": v for k, v in MAMBA.items()}, "mamba.in_proj", "out_proj"),
        ("laguna", LAGUNA, "shared_experts", "lm_head"),
    ],
    ids=["experts", "a router that is a linear layer", "state spaces", "names that PEFT garbles"],
)
def test_the_default_suits_the_model(kind, changes, wanted, unwanted, tiny, scratch):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs {kind}")
    torch.manual_seed(0)
    model = AUTO.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **changes))
    model.save_pretrained(scratch / "base")
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(scratch / "base")
    names = adapt(scratch / "base", model, scratch)
    assert wanted in names and "q_proj" in names and unwanted not in names


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_an_adapter_fits_the_published_class_and_spares_the_tower(kind, tiny, scratch):
    names = adapt(scratch / "base", save_with_a_tower(kind, tiny, scratch / "base"), scratch)
    assert "q_proj" in names and "vis" not in names


def save_untrained(tiny, folder, *, tied=False, share=1):
    """Its markers have one row, times `share`. The template has two of them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens(["<start>", "<stop>", *map("<spare{}>".format, range(9))], True)
    tokenizer.chat_template = (
        "{% for m in messages %}<start>{{ m.role }}: {{ m.content }}<stop>{% endfor %}"
        "{% if add_generation_prompt %}<start>assistant: {% endif %}"
    )
    tokenizer.save_pretrained(folder)
    sizes = SIZES | {"vocab_size": len(tokenizer), "hidden_size": 64}
    model = llama(**sizes, tie_word_embeddings=tied, initializer_range=0.2)
    for table in (model.get_input_embeddings(), model.lm_head) if share is not None else ():
        table.weight.data[START:] = share * table.weight.data[START].clone()
    model.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(
    ("options", "targets", "expected"),
    [
        ({}, [], {"model.embed_tokens": [START, STOP], "lm_head": [STOP]}),
        ({"share": 0}, ["embed_tokens"], {"lm_head": [STOP]}),
        ({"tied": True}, [], {"model.embed_tokens": [START, STOP]}),
        ({"tied": True}, ["lm_head"], {}),
        ({"share": None}, [], {}),
    ],
    ids=["alike", "zero", "tied", "adapted head", "trained"],
)
def test_only_untrained_markers_of_the_data_get_rows(options, targets, expected, tiny, scratch):
    tokenizer = save_untrained(tiny, scratch, **options)
    corpus = corpus_of(write_rows(scratch / "rows.jsonl", [GREETING]), tokenizer)
    model = overspill.from_pretrained(scratch)
    assert markers_to_train(model, tokenizer, corpus, targets) == (expected, [])


@pytest.mark.parametrize(
    ("tied", "flags", "note"),
    [
        (False, [], "the embeddings of '<start>', '<stop>'"),
        (True, ["--nproc", 2], "the embeddings of '<start>', '<stop>'"),
        (True, ["--lora-targets", "embed_tokens", "down_proj"], "all of 'model.embed_tokens"),
    ],
    ids=["apart", "tied", "a whole table"],
)
def test_an_untrained_end_of_turn_is_learned(tied, flags, note, tiny, scratch):
    tokenizer = save_untrained(tiny, base := scratch / "base", tied=tied)
    data = write_rows(scratch / "rows.jsonl", [GREETING] * 8)
    words = ["train", "--model", base, "--data", data, "--out", out := scratch / "out"]
    words += ["--seq-len", 32, "--lr", 0.01, "--lora-rank", 4, "--device", "cpu", *flags]
    assert note in succeed(*words, "--steps", 1, "--save-every", 30).err
    succeed(*words, "--steps", 30, "--resume")
    succeed("export", out, scratch / "merged", "--merge")
    ids = tokenizer.apply_chat_template(GREETING["messages"], return_tensors="pt").input_ids
    loaded = peft.PeftModel.from_pretrained(AUTO.from_pretrained(base), out / "model")
    for model in (loaded, AUTO.from_pretrained(scratch / "merged")):
        assert model(ids[:, :-1]).logits[0, -1].softmax(0)[STOP] > 0.8


@pytest.mark.parametrize("tied", [False, True], ids=["apart", "tied"])
def test_markers_rows_get_their_gradient_through_a_head_in_chunks(tied):
    rows = dict.fromkeys(["model.embed_tokens", "lm_head"][: 2 - tied], IDS[0, 2:4].tolist())
    plain, model = (
        adapted(llama(**SIZES, tie_word_embeddings=tied), trainable_token_indices=rows)
        for _ in range(2)
    )
    batch = batch_of([[row.numpy()] for row in IDS])
    (plain(input_ids=IDS, labels=IDS).loss * batch.learned).backward()
    with overspill.offload(model, device="cpu") as engine:
        assert loss_form(engine, model).body is not None
        summed_loss(engine, model, batch.inputs, batch.targets, 3 * SIZES["vocab_size"]).backward()
        names = [name for name, _ in plain.named_parameters() if "tokens_delta" in name]
        assert len(names) == len(rows)
        for name in names:
            gradient = engine.full_state(model.get_parameter(name), "grad")["grad"]
            torch.testing.assert_close(gradient, plain.get_parameter(name).grad)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "rows"), [("", {"model.embed_tokens": [1, 2]}), ("-Instruct", {})]
)
def test_the_markers_of_a_published_base_are_untrained_until_it_is_tuned(suffix, rows, scratch):
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{name}-Instruct")
    corpus = corpus_of(write_rows(scratch / "rows.jsonl", [GREETING]), tokenizer)
    model = overspill.from_pretrained(name + suffix)
    assert markers_to_train(model, tokenizer, corpus, []) == (rows, [])
