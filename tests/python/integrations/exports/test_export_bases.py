"""An export is its base with new weights: the same class, tensors and other files."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers

import overspill
from exporting import AUTO, adapted, export_both_ways, trained
from overspill._commands.cli import main
from overspill._commands.jobs import job
from overspill._integrations.exports.export_checkpoint import export_checkpoint
from overspill.transformers import Trainer
from processes import command, in_processes, on_ranks, succeed
from towers import SIZES, save_with_a_tower
from twins import assert_same_bits, llama

UNUSED = {"mtp.fc.weight": torch.arange(12.0).view(3, 4), "mtp.steps": torch.arange(3)}
FILES = {"LICENSE": "Terms.", "tokenizer.model": "Pieces.", "video_preprocessor_config.json": "{}"}
ROWS = [{"input_ids": torch.arange(9), "labels": torch.arange(9)}]


def weights_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def store_too(folder, tensors):
    more = {name: tensor.clone() for name, tensor in (weights_in(folder) | tensors).items()}
    safetensors.torch.save_file(more, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def base(tiny, scratch):
    """It has tensors that transformers ignores, and files of which an export needs only some."""
    folder = shutil.copytree(tiny, scratch / "base")
    store_too(folder, UNUSED)
    for name, content in (FILES | {"optimizer.pt": "", "rows.jsonl": ""}).items():
        (folder / name).write_text(content)
    return folder


def assert_is_complete(out, tiny):
    weights = weights_in(out)
    assert weights.keys() == weights_in(tiny).keys() | UNUSED.keys()
    assert_same_bits({name: weights[name] for name in UNUSED}, UNUSED)
    assert {name: (out / name).read_text() for name in FILES} == FILES
    assert not {"optimizer.pt", "rows.jsonl"} & set(os.listdir(out))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template


def export_without_the_base(base, tiny, scratch):
    with trained(overspill.from_pretrained(base)) as engine:
        engine.barrier()
        if engine.rank == 0:
            shutil.rmtree(base)
        engine.export(scratch / "live")
        engine.save(scratch / "checkpoint")
        if engine.rank == 0:
            export_checkpoint(scratch / "checkpoint", scratch / "stored", None, lambda *_: None)
            assert_is_complete(scratch / "live", tiny)
            assert_is_complete(scratch / "stored", tiny)


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
def test_both_exports_have_all_of_a_base_that_is_gone(ranks, base, tiny, scratch):
    on_ranks(ranks, export_without_the_base, base, tiny, scratch)


def test_a_model_that_transformers_opened_is_exported_over_its_base(base, tiny, scratch):
    with trained(AUTO.from_pretrained(base)) as engine:
        assert_is_complete(export_both_ways(engine, scratch), tiny)
        for _ in range(2):
            engine.export(base)
            assert weights_in(base)["mtp.fc.weight"].equal(UNUSED["mtp.fc.weight"])


def test_a_merge_has_the_unused_tensors_and_an_adapter_has_none(base, tiny, scratch):
    with trained(adapted(overspill.from_pretrained(base))) as engine:
        out = export_both_ways(engine, scratch)
        engine.export(scratch / "merged", merge=True)
    adapter = safetensors.torch.load_file(out / "adapter_model.safetensors")
    assert all("lora_" in name for name in adapter) and (out / "LICENSE").exists()
    succeed("export", scratch / "checkpoint", scratch / "later", "--merge")
    assert_is_complete(scratch / "later", tiny)
    torch.testing.assert_close(weights_in(scratch / "later"), weights_in(scratch / "merged"))


def test_a_model_that_was_cut_down_gets_no_tensors_back(base, scratch):
    with trained(overspill.from_pretrained(base, num_hidden_layers=1)) as engine:
        assert not any(".1." in name for name in weights_in(export_both_ways(engine, scratch)))


@pytest.mark.parametrize(
    "open_model", [overspill.from_pretrained, AUTO.from_pretrained], ids=["ours", "stock"]
)
def test_a_model_with_added_tokens_keeps_its_base_and_the_users_tokenizer(
    open_model, base, scratch
):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<new>"])
    model = open_model(base)
    model.resize_token_embeddings(model.config.vocab_size + 1, mean_resizing=False)
    tokenizer.save_pretrained(earlier := shutil.copytree(base, scratch / "earlier"))
    with trained(model) as engine:
        engine.export(scratch / "new")
        engine.export(earlier)
    assert weights_in(scratch / "new").keys() == weights_in(base).keys()
    assert (scratch / "new/LICENSE").exists()
    assert "<new>" in transformers.AutoTokenizer.from_pretrained(earlier).get_vocab()


def test_a_second_tokenizer_stays_whole_when_the_first_is_replaced(base, scratch):
    (base / "qformer_tokenizer").mkdir()
    (base / "qformer_tokenizer/spiece.model").write_text("Pieces.")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(out := scratch / "out")
    with overspill.offload(overspill.from_pretrained(base)) as engine:
        engine.export(out)
    assert (out / "qformer_tokenizer/spiece.model").read_text() == "Pieces."


def test_a_tied_head_is_stored_if_the_base_stores_it(base, scratch):
    store_too(base, {"lm_head.weight": weights_in(base)["model.embed_tokens.weight"]})
    with trained(overspill.from_pretrained(base)) as engine:
        weights = weights_in(export_both_ways(engine, scratch))
    assert weights["lm_head.weight"].equal(weights["model.embed_tokens.weight"])
    assert not weights["lm_head.weight"].equal(weights_in(base)["lm_head.weight"])


def test_tables_that_the_loader_computes_are_left_out(scratch):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 9}
    config = transformers.MarianConfig(**sizes, pad_token_id=0, decoder_start_token_id=0)
    transformers.MarianMTModel(config).save_pretrained(scratch)
    with overspill.offload(overspill.from_pretrained(scratch)) as engine:
        assert weights_in(export_both_ways(engine, scratch)).keys() == weights_in(scratch).keys()


def test_a_tokenizer_of_the_users_is_not_mixed_with_the_bases(base, scratch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(scratch / "earlier")
    with trained(overspill.from_pretrained(base)) as engine:
        engine.export(scratch / "given", tokenizer=tokenizer)
        engine.export(scratch / "earlier")
    for out in ("given", "earlier"):
        assert transformers.AutoTokenizer.from_pretrained(scratch / out).chat_template is None


def test_the_trainer_and_its_checkpoints_give_the_base(base, tiny, scratch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    tokenizer.chat_template = tokenizer.chat_template.replace("<end>", "<turn>")
    arguments = transformers.TrainingArguments(scratch / "out", max_steps=1, report_to=[])
    model = overspill.from_pretrained(base)
    trainer = Trainer(model, arguments, train_dataset=ROWS, processing_class=tokenizer)
    with trainer.engine:
        trainer.train()
        trainer.save_model(scratch / "saved")
    succeed("export", scratch / "out/checkpoint-1", scratch / "later")
    for out in (scratch / "saved", scratch / "later"):
        assert_is_complete(out, tiny)
        assert "<turn>" in transformers.AutoTokenizer.from_pretrained(out).chat_template
        assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [256, 257]


def test_a_resumed_run_has_all_of_a_base_whose_files_are_gone(base, tiny, text, scratch):
    words = ["train", "--model", base, "--data", text, "--out", scratch / "out", "--seq-len", 16]
    succeed(*words, "--steps", 1, "--save-every", 1)
    for name in (*FILES, "model.safetensors"):
        (base / name).unlink()
    succeed(*words, "--steps", 3, "--resume")
    succeed("export", scratch / "out", scratch / "later")
    assert_is_complete(scratch / "out/model", tiny)
    assert_is_complete(scratch / "later", tiny)

    for name in ("unused.safetensors", "tokenizer/chat_template.jinja"):
        file = scratch / "out/checkpoints/step-00000003" / name
        file.write_bytes((whole := file.read_bytes())[:-1] + b"?")
        result = command("export", scratch / "out", scratch / "damaged")
        assert result.status and name in result.err and "checksum" in result.err
        file.write_bytes(whole)


@pytest.mark.parametrize("kind", ["qwen3_5", "mistral3", "gemma3"])
def test_a_model_with_a_tower_trains_on_text(kind, tiny, text, scratch):
    model = save_with_a_tower(kind, tiny, base := scratch / "base")
    words = ["--model", base, "--data", text, "--seq-len", 16, "--steps", 1, "--save-every", 1]
    succeed("train", *words, "--out", scratch / "out", "--weight-decay", 0.1, "--dtype", "fp32")
    succeed("export", scratch / "out", scratch / "later")
    before = weights_in(base)
    for out in (scratch / "out/model", scratch / "later"):
        after = weights_in(out)
        assert after.keys() == before.keys()
        kept = {name for name in before if before[name].equal(after[name])}
        assert kept == {name for name in before if "vis" in name or "projector" in name}
        assert transformers.AutoConfig.from_pretrained(out).architectures == [type(model).__name__]
        file = "preprocessor_config.json"
        assert (out / file).read_bytes() == (base / file).read_bytes()


def train_without_the_tower(words):
    job.class_to_build = lambda *_: AUTO
    assert main([str(word) for word in words]) == 0


def test_a_run_that_began_without_the_tower_resumes_without_it(tiny, text, scratch):
    """Releases up to 0.2.0 built Qwen3.5's language model alone."""
    save_with_a_tower("qwen3_5", tiny, base := scratch / "base")
    words = ["train", "--model", base, "--data", text, "--out", scratch / "out", "--seq-len", 16]
    in_processes(1, train_without_the_tower, [*words, "--steps", 1, "--save-every", 1])
    succeed(*words, "--steps", 2, "--resume")
    model, report = AUTO.from_pretrained(scratch / "out/model", output_loading_info=True)
    assert model.config.architectures == ["Qwen3_5ForCausalLM"] and not any(report.values())


def test_a_new_run_replaces_the_processor_of_the_last(base, tiny, text, scratch):
    out = shutil.copytree(tiny, scratch / "out/model")
    for name in ("processor_config.json", "video_preprocessor_config.json"):
        (out / name).write_text('{"earlier": true}')
    words = ["train", "--model", base, "--data", text, "--out", out.parent, "--seq-len", 16]
    succeed(*words, "--steps", 1, "--overwrite")
    assert_is_complete(out, tiny)
    assert not (out / "processor_config.json").exists()


def test_a_model_that_needs_an_image_is_refused(tiny, text, scratch):
    config = transformers.BlipConfig(text_config=SIZES, vision_config=SIZES)
    config.save_pretrained(base := shutil.copytree(tiny, scratch / "base"))
    result = command("train", "--model", base, "--data", text, "--out", scratch, "--random-init")
    assert result.status == 2 and "needs an image in every row" in result.err


def test_a_base_in_fp8_keeps_its_unused_layers_as_plain_weights(scratch):
    torch.manual_seed(0)
    llama(**SIZES).save_pretrained(base := scratch / "base")
    codes = torch.randn(32, 32).to(torch.float8_e4m3fn)
    scales = torch.tensor([[2.0, 3.0], [4.0, 5.0]])
    store_too(base, {"mtp.fc.weight": codes, "mtp.fc.weight_scale_inv": scales})
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (base / "config.json").write_text(json.dumps(config))
    with overspill.offload(overspill.from_pretrained(base, torch.float32)) as engine:
        weights = weights_in(export_both_ways(engine, scratch))
    assert [name for name in weights if "mtp" in name] == ["mtp.fc.weight"]
    expected = codes.float() * scales.kron(torch.ones(16, 16))
    torch.testing.assert_close(weights["mtp.fc.weight"], expected)


@pytest.mark.parametrize("quantize", [[], ["--quantize", "nf4"]], ids=["plain", "nf4"])
def test_export_merges_as_the_run_did_unless_it_is_told(quantize, tiny, text, scratch):
    words = ["--model", tiny, "--data", text, "--seq-len", 16, "--steps", 1, "--save-every", 1]
    words += ["--lora-rank", 2, "--lr", 0.01, "--merge", *quantize]
    succeed("train", *words, "--out", scratch / "out")
    succeed("export", scratch / "out", scratch / "default")
    succeed("export", scratch / "out", scratch / "adapter", "--no-merge")
    torch.testing.assert_close(weights_in(scratch / "default"), weights_in(scratch / "out/model"))
    assert sorted(os.listdir(scratch / "default")) == sorted(os.listdir(scratch / "out/model"))
    assert [file.name for file in scratch.glob("adapter/*.safetensors")] == [
        "adapter_model.safetensors"
    ]


def run_with_code_in(folder, *commands):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder)
    for words in commands:
        assert main([str(word) for word in words]) == 0


def test_a_merge_keeps_a_class_of_the_bases_own(base, text, scratch):
    (base / "own.py").write_text(
        "import transformers\nclass Own(transformers.LlamaForCausalLM): ..."
    )
    config = json.loads((base / "config.json").read_text())
    config |= {"auto_map": {"AutoModelForCausalLM": "own.Own"}, "architectures": ["Own"]}
    (base / "config.json").write_text(json.dumps(config))
    words = ["train", "--model", base, "--data", text, "--out", scratch / "out", "--seq-len", 16]
    words += ["--steps", 1, "--save-every", 1, "--lora-rank", 2, "--trust-remote-code"]
    export = ["export", scratch / "out", scratch / "merged", "--merge"]
    in_processes(1, run_with_code_in, scratch / "modules", words, [*export, "--trust-remote-code"])
    assert json.loads((scratch / "merged/config.json").read_text())["architectures"] == ["Own"]
    assert (scratch / "merged/own.py").exists()
    result = command(*export)
    assert result.status == 2 and "pass --trust-remote-code" in result.err
