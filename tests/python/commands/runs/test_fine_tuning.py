"""What `overspill train` learns from chats: beside TRL, with adapters, and in many models."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import overspill
from commands.runs.test_train_command import AUTO, job, metrics, run_as_ranks
from integrations.loading.test_loading import add_remote_code
from overspill._commands.data.sequences import batch_of, sequences_of
from overspill._commands.steps import loop
from overspill._commands.steps.loss import summed_loss
from overspill._commands.steps.probing import Probe
from processes import command, succeed
from training_data import chat, chats, corpus_of, trl_templates, write_rows

SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 256,
}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.7, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16}


def model_of(kind, **changes):
    torch.manual_seed(0)
    return AUTO.from_config(transformers.AutoConfig.for_model(kind, **SIZES | changes))


def saved(tiny, scratch, kind, **changes):
    path = shutil.copytree(tiny, scratch / kind)
    model_of(kind, **changes).save_pretrained(path)
    return path


def loss_of_rows_alone(model, tiny, data):
    rows = sequences_of(
        corpus_of(data, transformers.AutoTokenizer.from_pretrained(tiny)), 160, "auto"
    )
    total = 0
    for number in range(rows.count):
        batch = rows.batch([number])
        logits = model(batch.inputs.to(model.device), use_cache=False).logits[0].cpu()
        total += torch.nn.functional.cross_entropy(logits, batch.targets[0], reduction="sum")
    return total.item() / rows.learned


@pytest.fixture
def data(scratch):
    return write_rows(scratch / "chats.jsonl", chats(11))


@pytest.mark.parametrize("adapts", [False, True], ids=["whole model", "LoRA"])
def test_losses_are_those_of_trls_trainer(adapts, tiny, data, scratch):
    """Each step has all the rows. TRL pads them, and has its own marks for this template."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    base = shutil.copytree(tiny, scratch / "base")
    (base / "chat_template.jinja").write_text(trl_templates()["gemma"])
    for file in base.glob("tokenizer*.json"):  # As in Gemma, one token ends a turn.
        file.write_text(file.read_text().replace("<end>", "<end_of_turn>"))
    flags = ["--seq-len", 400, "--batch-size", 3, "--accumulate", 4, "--epochs", 10]
    flags += ["--lr", 3e-3, "--weight-decay", 0, *["--lora-rank", 4] * adapts]
    succeed(*job(base, data, scratch / "out"), *flags)

    model = AUTO.from_pretrained(base)
    if adapts:
        torch.manual_seed(0)
        lora = peft.LoraConfig(
            r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = peft.get_peft_model(model, lora)
    settings = trl.SFTConfig(
        scratch / "trl",
        assistant_only_loss=True,
        per_device_train_batch_size=11,
        max_steps=10,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    rows = datasets.Dataset.from_list(chats(11))
    trainer = trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    expected = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    ours = [row["loss"] for row in metrics(scratch / "out")]
    print("Largest difference:", max(abs(a - b) for a, b in zip(ours, expected, strict=True)))
    assert ours == pytest.approx(expected, abs=1e-3) and ours[-1] < ours[0] - 0.05


@pytest.mark.parametrize(
    ("kind", "changes", "flags", "packs"),
    [
        ("llama", {}, [], True),
        ("llama", {}, ["--attention", "eager", "--units", "LlamaMLP", "LlamaAttention"], True),
        ("mixtral", {"num_local_experts": 4}, [], True),
        ("bamba", MAMBA | {"attn_layer_indices": [1]}, [], False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, [], None),
        ("bloom", {"head_dim": None}, [], False),
    ],
    ids=["llama", "eager", "experts", "state space", "convolution", "no positions"],
)
def test_a_step_has_the_loss_of_its_rows_alone(kind, changes, flags, packs, tiny, data, scratch):
    changes = {"initializer_range": 0.3} | changes  # So that a leak shows in the loss.
    base = saved(tiny, scratch, kind, **changes)
    flags = [*flags, "--seq-len", 160, "--batch-size", 11, "--eval-data", data, "--lr", 0]
    said = succeed(*job(base, data, scratch / "out"), *flags).err
    (row,) = metrics(scratch / "out")
    expected = loss_of_rows_alone(AUTO.from_pretrained(base), tiny, data)
    assert [row["loss"], row["eval_loss"]] == pytest.approx([expected] * 2, rel=1e-5)
    assert packs in (None, "each is a sequence of its own" not in said)
    assert "11 rows of messages" in said and "assistant: [[0.<end>]]" in said


@pytest.mark.parametrize("limit", [100, 160])
def test_rows_are_not_packed_past_longropes_original_limit(limit, tiny, data, scratch):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": limit}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [1.01] * 4, "factor": 2.0}
    base = saved(tiny, scratch, "llama", rope_parameters=rope)
    said = succeed(*job(base, data, scratch / "out"), "--seq-len", 160, "--steps", 1).err
    assert ("each is a sequence of its own" in said) == (limit < 160)


LLAMA_4 = {"intermediate_size_mlp": 8, "num_local_experts": 2, "no_rope_layers": [1, 0]}
LLAMA_4 |= {"initializer_range": 0.3}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_finds_a_dependence_on_place_from_where_it_begins(dtype):
    model = model_of("llama4_text", **LLAMA_4, floor_scale=400, attn_scale=0.5).to(dtype)
    with overspill.offload(model) as engine:
        probe = Probe(engine, model, np.arange(3, 256, dtype="uint32"), 1024)
        assert probe.keeps_rows_apart(stacked=False)
        assert probe.ignores_places(399) and not probe.ignores_places(1024)


def test_the_probe_finds_in_bf16_that_a_model_numbers_its_tokens_itself():
    model = model_of("gpt2").bfloat16()
    model.transformer.wpe.register_forward_pre_hook(lambda _, ids: torch.ones_like(*ids).cumsum(1))
    with overspill.offload(model) as engine:
        probe = Probe(engine, model, np.arange(3, 256, dtype="uint32"), 200)
        assert probe.keeps_rows_apart(stacked=False) and not probe.ignores_places(200)


def numbering_by_place():
    """As a model would that is not in transformers, and whose config says nothing of it."""

    def scale(module, inputs, output):
        if isinstance(module, torch.nn.Embedding):
            return output * (1 + (torch.arange(output.shape[1])[:, None] >= 400)).to(output)

    torch.nn.modules.module.register_module_forward_hook(scale)


def test_rows_are_packed_only_below_that_length_and_a_resumed_run_goes_on(tiny, data, scratch):
    def run(out, seq_len, change, *flags):
        words = [*job(tiny, data, scratch / out), "--seq-len", seq_len, "--batch-size", 11]
        return run_as_ranks(1, [*words, "--save-every", 1, *flags], scratch, 0, change)

    assert "of its own" not in run("short", 390, numbering_by_place)
    assert "of its own" in run("long", 512, numbering_by_place)
    assert "of its own" not in run("plain", 512, tuple)
    short, long, plain = (metrics(scratch / out)[0]["loss"] for out in ("short", "long", "plain"))
    assert [short, long] == pytest.approx([plain] * 2, rel=1e-6)
    assert "goes on packing" in run("plain", 512, numbering_by_place, "--resume", "--steps", 2)


def test_llama_4_is_not_packed_where_bf16_hides_its_scaling(tiny, data, scratch):
    base = saved(tiny, scratch, "llama4_text", **LLAMA_4, floor_scale=200, attn_scale=1e-3)
    for length in (199, 200):
        words = [*job(base, data, scratch / str(length)), "--dtype", "bf16", "--steps", 1]
        assert ("of its own" in succeed(*words, "--seq-len", length).err) == (length == 200)


@pytest.mark.parametrize("changes", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_a_model_that_sees_the_next_token_is_refused(changes, tiny, text, scratch):
    base = saved(tiny, scratch, "gemma3_text" if len(*changes) > 9 else "llama", **changes)
    result = command(*job(base, text, scratch / "out"))
    assert result.status == 2 and "sees the next token" in result.err, result.err


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mixtral", ROUTED | {"num_local_experts": 4}),
        ("qwen3_moe", ROUTED | {"num_experts": 4, "moe_intermediate_size": 8}),
        ("bamba", MAMBA | {"attn_layer_indices": [1], "z_loss_coefficient": 0.1}),
    ],
    ids=["mixtral", "qwen3_moe", "z-loss"],
)
@pytest.mark.parametrize("chunk", [7, 1000], ids=["in chunks", "whole"])
def test_the_loss_and_its_gradient_are_the_models_own(kind, changes, chunk):
    plain, model = model_of(kind, **changes).train(), model_of(kind, **changes)
    ids = torch.randint(257, (2, 20), generator=torch.Generator().manual_seed(0))
    batch = batch_of([[ids[0].numpy()], [ids[1, :13].numpy()]])
    labels = batch.inputs.masked_fill(~batch.real, -100)
    expected = plain(
        batch.inputs, attention_mask=None if kind == "bamba" else batch.real, labels=labels
    ).loss
    expected.backward()
    loop.prepare(model)
    with overspill.offload(model) as engine:
        inputs, targets, real = (
            t.to(engine.device) for t in (batch.inputs, batch.targets, batch.real)
        )
        loss = summed_loss(engine, model, inputs, targets, 257 * chunk, real=real) / batch.learned
        optimizer = overspill.AdamW(model.parameters(), betas=(0.0, 0.9))
        optimizer.backward_and_step(loss)
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            gradient = engine.full_state(ours, "exp_avg")["exp_avg"]
            torch.testing.assert_close(gradient, theirs.grad, rtol=1e-3, atol=1e-6)


def test_epochs_and_evaluations_count_each_token_once_on_any_ranks(tiny, data, text, scratch):
    flags = ["--seq-len", 80, "--epochs", 2, "--lr", 3e-3, "--eval-data", text, "--eval-every", 3]
    said = succeed(*job(tiny, data, scratch / "one"), *flags, "--batch-size", 4).err
    run_as_ranks(2, [*job(tiny, data, scratch / "two"), *flags, "--accumulate", 2], scratch)
    one, two = metrics(scratch / "one"), metrics(scratch / "two")
    for key in ("loss", "eval_loss", "tokens"):
        assert [row.get(key, 0) for row in two] == pytest.approx(
            [row.get(key, 0) for row in one], rel=1e-4
        )
    assert [row["step"] for row in one if "eval_loss" in row] == sorted(
        {3, 6, len(one)} & {*range(len(one) + 1)}
    )
    assert f"messages: {sum(row['tokens'] for row in one) // 2} tokens" in said
    assert all(row["tokens_per_second"] == row["tokens"] / row["seconds"] for row in one)
    assert "tokens/s" in said and " left" in said and "before the first step" in said

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    ids = torch.tensor([*tokenizer(text.read_text())["input_ids"], 256])
    model = AUTO.from_pretrained(scratch / "one/model")
    logits = torch.cat([model(part[None]).logits[0] for part in ids[:-1].split(80)])
    expected = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    assert one[-1]["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("quantize", [[], ["--quantize", "nf4"]], ids=["LoRA", "QLoRA"])
def test_adapters_resume_without_their_base_and_merge(quantize, tiny, data, scratch):
    base = saved(tiny, scratch, "llama", hidden_size=64, intermediate_size=64, head_dim=16)
    flags = ["--seq-len", 160, "--lora-rank", 4, "--lora-targets", "q_proj,v_proj", "up_proj"]
    flags += [*quantize, "--lr", 0.02, "--eval-data", data, "--save-every", 9]
    succeed(*job(base, data, scratch / "whole"), *flags, "--steps", 4)
    config = json.loads((scratch / "whole/model/adapter_config.json").read_text())
    assert (config["lora_alpha"], set(config["target_modules"])) == (
        8,
        {"q_proj", "v_proj", "up_proj"},
    )
    final = metrics(scratch / "whole")[-1]["eval_loss"]
    if not quantize:
        adapted = peft.PeftModel.from_pretrained(
            AUTO.from_pretrained(base), scratch / "whole/model"
        )
        assert loss_of_rows_alone(adapted, tiny, data) == pytest.approx(final, rel=1e-4)

    words = [*job(base, data, scratch / "parts"), "--seq-len", 160, "--resume"]
    succeed(*words, *flags, "--steps", 2)
    assert "had --lora-rank 4" in command(*words, "--lora-rank", 8).err
    (base / "model.safetensors").write_bytes(b"cut")
    succeed(*words, "--steps", 4, "--merge")
    assert metrics(scratch / "parts")[-1]["eval_loss"] == final
    merged = AUTO.from_pretrained(scratch / "parts/model")
    assert loss_of_rows_alone(merged, tiny, data) == pytest.approx(final, rel=1e-3)


def test_plan_and_compare_count_adapters_and_four_bits():
    def run(name, *flags):
        words = ["--model", "models/llama-7b", "--machine", "machines/4x4090.json", "--json"]
        return json.loads(succeed(name, *words, *flags).out)

    adapted, quantized = (run("plan", "--lora-rank", 16, *q) for q in ([], ["--quantize", "nf4"]))
    assert adapted["parameters"] == quantized["parameters"] == 6_738_415_616 + 39_976_960
    assert 13.5e9 < adapted["stages"][0]["bytes"] < 14.3e9
    assert 4.3e9 < quantized["stages"][0]["bytes"] < 4.7e9
    assert "40 M are trained" in run("compare", "--lora-rank", 16, "--quantize", "nf4")["job"]


def test_rows_with_nothing_to_learn_are_no_run(tiny, scratch):
    data = write_rows(scratch / "long.jsonl", [chat("why " * 20, "yes")])
    result = command(*job(tiny, data, scratch / "out"))
    assert result.status == 2 and "Raise --seq-len" in result.err


def test_remote_code_trains_only_if_it_is_trusted(tiny, data, scratch, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(scratch / "modules"))
    base = shutil.copytree(tiny, scratch / "base")
    add_remote_code(base)
    words = [*job(base, data, scratch / "out"), "--seq-len", 160, "--save-every", 1, "--resume"]
    result = command(*words)
    assert result.status == 2 and "--trust-remote-code" in result.err, result.err
    for steps in (1, 2):
        run_as_ranks(
            1, [*words, "--trust-remote-code", "--steps", steps], scratch, 0, modules_apart
        )
    assert (scratch / "out/model/network.py").exists()
    assert "--trust-remote-code" in command(*words).err


def modules_apart():
    transformers.dynamic_module_utils.HF_MODULES_CACHE = os.environ["HF_MODULES_CACHE"]


def compile_without_inductor():
    """Counts the graphs in a file, since this runs in the command's process."""
    log = Path(os.environ["GRAPHS"])

    def backend(graph, inputs):
        log.write_text(log.read_text() + "." if log.exists() else ".")
        return graph

    loop.compile_layers = functools.partial(loop.compile_layers, backend=backend)


def test_compiled_blocks_have_the_same_losses(tiny, data, scratch, monkeypatch):
    monkeypatch.setenv("GRAPHS", str(scratch / "graphs"))
    flags = ["--seq-len", 160, "--lr", 0.01]
    succeed(*job(tiny, data, scratch / "plain"), *flags)
    words = [*job(tiny, data, scratch / "compiled"), *flags, "--compile"]
    run_as_ranks(1, words, scratch, 0, compile_without_inductor)
    plain, compiled = ([row["loss"] for row in metrics(scratch / n)] for n in ("plain", "compiled"))
    assert compiled == pytest.approx(plain, rel=1e-5)
    # A norm, the MLP, and attention's two halves, each for at most four kinds of batch.
    assert 4 <= len((scratch / "graphs").read_text()) <= 4 * 4 < 4 * len(plain)
