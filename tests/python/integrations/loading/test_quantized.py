"""4-bit bases under adapters, and files that open dequantised."""

import copy
import json
import os
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

import overspill
from commands.planning.test_planning_commands import H100
from exporting import adapted, assert_reloads_as, trained
from integrations.loading.test_loading import rewrite
from integrations.models.test_architectures import logits
from library.engine.test_machine import resident_bytes
from library.passes.test_slices import kinds_sliced
from overspill._commands.planning.resident import peak_resident_bytes
from overspill._integrations.loading import weight_files
from overspill._integrations.loading.configs import read_config
from overspill._integrations.loading.empty import build_empty
from overspill.transformers import Trainer
from processes import GPUS, command, in_processes, on_ranks, succeed
from twins import (
    VOCABULARY,
    Twins,
    assert_same_bits,
    checkpointed,
    language_loss,
    llama,
    tokens,
    whole_state,
)

AUTO = transformers.AutoModelForCausalLM
SIZES = {"hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 2}


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


@pytest.fixture
def plain(scratch):
    model = llama(**SIZES, attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(scratch / "plain")
    return scratch / "plain"


def four_bits(kind="nf4", double=True, **options):
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, **options
    )


def saved_in_4_bits(plain, config=None):
    path = plain.with_name("4 bits")
    AUTO.from_pretrained(plain, quantization_config=config or four_bits()).save_pretrained(path)
    return path


def twins_of(directory, adapt=adapted, settings=None, **options):
    """Stock transformers would start an adapter from a GPU's seed, so it is given ours."""
    ours = adapt(overspill.from_pretrained(directory, **copy.deepcopy(options)))
    stock = adapt(AUTO.from_pretrained(directory, **options))
    with torch.no_grad():
        for name, parameter in stock.named_parameters():
            if "lora_" in name:
                parameter.copy_(ours.get_parameter(name))
    return QuantizedTwins(ours, reference=stock, **settings or {})


class QuantizedTwins(Twins):
    def check(self):
        """The two hold the same adapter, and their frozen parts in different forms."""
        for name, twin in self.reference.named_parameters():
            if twin.requires_grad:
                state = self.engine.full_state(self.model.get_parameter(name))
                moment = self.reference_optimizer.state[twin]["exp_avg"].cpu()
                assert (state["exp_avg"] - moment).norm() <= 2e-3 * moment.norm(), name
                torch.testing.assert_close(state["weight"], twin.cpu(), rtol=0, atol=self.lr / 2)


def prepared(model):
    return adapted(peft.prepare_model_for_kbit_training(model))


def train_save_and_resume(directory, options, scratch, nvme):
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    twins = twins_of(directory, prepared, nvme, **options).train()
    twins.engine.save(scratch / "checkpoint")
    twins.engine.export(scratch / "adapter")
    twins.backward_and_step()
    expected = whole_state(twins.engine, twins.model)
    twins.engine.close()

    model = prepared(overspill.from_pretrained(directory, **options))
    with overspill.offload(model, **nvme) as engine:
        optimizer = overspill.AdamW(model.parameters())
        engine.load(scratch / "checkpoint")
        torch.manual_seed(0)
        loss = language_loss(model).item()
        torch.manual_seed(twins.calls * 8 + engine.rank)
        optimizer.backward_and_step(language_loss(model))
        assert_same_bits(whole_state(engine, model), expected)
    (scratch / f"loss {engine.rank}").write_text(str(loss))


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
@pytest.mark.parametrize("files", ["plain", "4-bit"])
def test_qlora_has_stock_losses_resumes_and_exports(ranks, files, bnb, plain, scratch, nvme):
    options = {"quantization_config": four_bits()} if files == "plain" else {}
    directory = plain if options else saved_in_4_bits(plain)
    on_ranks(ranks, train_save_and_resume, directory, options, scratch, nvme)
    succeed("export", scratch / "checkpoint", scratch / "later")
    for folder in ("adapter", "later"):
        base = AUTO.from_pretrained(directory, **options)
        stock = peft.PeftModel.from_pretrained(base, scratch / folder).train()
        torch.manual_seed(0)
        expected = float((scratch / "loss 0").read_text())
        assert language_loss(stock).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("saved", [False, True], ids=["plain", "4-bit"])
@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (("fp4", False, {}), torch.float32),
        (("fp4", True, {"llm_int8_skip_modules": ["mlp", "o_proj"]}), torch.float32),
        (("nf4", False, {"bnb_4bit_compute_dtype": torch.bfloat16}), torch.float32),
        (("nf4", True, {"bnb_4bit_quant_storage": torch.bfloat16}), torch.bfloat16),
        (("nf4", True, {"bnb_4bit_compute_dtype": torch.float16}), torch.float16),
    ],
    ids=["fp4", "skipped", "compute", "storage", "fp16"],
)
def test_every_setting_gives_stock_losses(config, dtype, saved, bnb, plain):
    options = {"quantization_config": four_bits(*config[:2], **config[2]), "dtype": dtype}
    if saved:
        AUTO.from_pretrained(plain, **options).save_pretrained(plain := plain.with_name("saved"))
        del options["quantization_config"]
    twins = twins_of(plain, **options)
    twins.backward_and_step()
    twins.check()
    twins.engine.close()


@pytest.mark.parametrize(
    "adapt",
    [
        lambda model: adapted(checkpointed(model, reentrant=True)),
        lambda model: adapted(model, use_dora=True),
        lambda model: adapted(model, bias="all", modules_to_save=["lm_head"]),
        lambda model: adapted(copy.deepcopy(model)),
    ],
    ids=["reentrant", "dora", "biases", "copied"],
)
def test_other_uses_of_peft(adapt, bnb, plain, nvme):
    twins = twins_of(plain, adapt, nvme, quantization_config=four_bits())
    twins.backward_and_step()
    twins.check()
    twins.engine.close()


def test_activations_move_over_a_4_bit_base(bnb, plain):
    settings = {"activations": "host", "tokens": 256}
    twins = twins_of(plain, settings=settings, quantization_config=four_bits())

    def loss(model, rank):
        ids = tokens(model, length=128)
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    twins.backward_and_step(loss)
    twins.check()
    assert twins.engine.stats()["to_device_bytes"] > 256 * SIZES["hidden_size"] * 4
    twins.engine.close()


def test_a_4_bit_base_runs_in_slices(bnb, plain):
    twins = twins_of(plain, prepared, {"slice_tokens": 5}, quantization_config=four_bits())
    with twins.train().engine:
        assert "mlp" in kinds_sliced(twins.model)


def test_micro_batches_share_the_fetches_of_a_4_bit_base(bnb, plain):
    def results(lockstep, count):
        torch.manual_seed(0)
        model = prepared(overspill.from_pretrained(plain, quantization_config=four_bits()))
        with overspill.offload(model.train(), weights="host", lockstep=lockstep) as engine:

            def run(index):
                torch.manual_seed(index)
                (loss := language_loss(model)).backward()
                return loss.item()

            losses = engine.accumulate(run, range(count))
            return [*losses, *engine.grad_norms().values()], engine.stats()["fetches"]

    numbers, fetches = results(3, 3)
    expected, in_order = results(1, 3)
    assert numbers == pytest.approx(expected, rel=1e-5)
    assert fetches == results(1, 1)[1] < in_order


def test_transposed_layers_are_quantised_as_stock_does(bnb, scratch):
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(scratch)
    twins = twins_of(scratch, quantization_config=four_bits())
    twins.backward_and_step()
    twins.engine.close()


def test_evaluation_and_casts_leave_the_base_as_it_is(bnb, plain):
    def logits(model):
        with torch.no_grad():
            return model(torch.arange(9, device=model.device)[None]).logits

    # In evaluation, bitsandbytes' own layer would repack its weight on some CPUs.
    stock = AUTO.from_pretrained(plain, quantization_config=four_bits()).bfloat16().train()
    model = overspill.from_pretrained(plain, quantization_config=four_bits()).bfloat16()
    with overspill.offload(model):
        assert_same_bits(logits(model.eval()), logits(stock))
        assert_same_bits(logits(model.train()), logits(stock))


def test_a_merged_adapter_is_used_with_its_new_scales(bnb, plain):
    losses = []
    for open_model in (overspill.from_pretrained, AUTO.from_pretrained):
        model = adapted(open_model(plain, quantization_config=four_bits()).cpu())
        merged = model.merge_and_unload().train()
        torch.manual_seed(0)
        losses.append(language_loss(merged))
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)


def merge_into_4_bits(base, scratch):
    model = adapted(overspill.from_pretrained(base, quantization_config=four_bits()))
    with trained(model) as engine:
        engine.export(scratch / "exact", merge=True)
        assert "quantization_config" not in (scratch / "exact/config.json").read_text()
        assert_reloads_as(scratch / "exact", model, rtol=0, atol=1e-4)
        model.merge_and_unload()
        engine.export(scratch / "rounded")
        loaded = AUTO.from_pretrained(scratch / "rounded").to(model.device)
        ids = torch.arange(9, device=model.device)[None]
        torch.testing.assert_close(loaded(ids).logits, model.train()(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
def test_an_adapter_is_merged_into_a_dequantised_base(ranks, bnb, scratch):
    llama(hidden_size=96, intermediate_size=128, num_hidden_layers=1).save_pretrained(scratch / "b")
    on_ranks(ranks, merge_into_4_bits, scratch / "b", scratch)


def test_the_trainer_trains_a_4_bit_base(bnb, plain, scratch):
    rows = [{"input_ids": torch.arange(9), "labels": torch.arange(9)}] * 2
    arguments = transformers.TrainingArguments(scratch, max_steps=3, learning_rate=1e-2)
    arguments.logging_steps = 1
    model = prepared(overspill.from_pretrained(plain, quantization_config=four_bits()))
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.engine.close()
    assert trainer.state.log_history[2]["loss"] < trainer.state.log_history[0]["loss"]
    assert (scratch / "checkpoint-3/adapter_model.safetensors").exists()


@pytest.fixture
def reads(monkeypatch):
    """The keys that are read from files."""
    keys, read = [], weight_files.WeightFile._map
    monkeypatch.setattr(
        weight_files.WeightFile, "_map", lambda f, k=None: keys.extend(k or ()) or read(f, k)
    )
    return keys


@pytest.mark.parametrize("saved", [False, True], ids=["plain", "4-bit"])
def test_the_base_is_read_at_offload_and_takes_under_30_percent(saved, bnb, scratch, reads):
    model = llama(hidden_size=384, intermediate_size=1024, num_hidden_layers=3).bfloat16()
    model.save_pretrained(scratch / "plain")
    if saved:
        base = overspill.from_pretrained(saved_in_4_bits(scratch / "plain"))
    else:
        base = overspill.from_pretrained(scratch / "plain", quantization_config=four_bits())
    assert [key for key in reads if "quant_state" not in key] == []
    with overspill.offload(base.requires_grad_(False), weights="host") as engine:
        assert reads.count("model.layers.1.mlp.up_proj.weight") == 1
        held = sum(engine.plan.state_bytes.values())
        assert 0.25 < held / (2 * model.num_parameters()) < 0.3
    assert sum(buffer.nbytes for buffer in base.buffers()) < 1000


def quantise_a_deep_model(scratch, nvme):
    def run(name):
        base = overspill.from_pretrained(scratch / name, quantization_config=four_bits())
        # Opening has mapped some of the file's pages for a moment, which the peak would count.
        Path("/proc/self/clear_refs").write_text("5")
        with overspill.offload(base.requires_grad_(False), host_memory="8MB", **nvme) as engine:
            return engine.plan

    run("plain")
    before = resident_bytes()
    plan = run("deep")
    allowed = plan.total_bytes["device"] + plan.total_bytes["host"] + 40e6
    sizes = peak_resident_bytes() - before, allowed, plan.state_bytes["nvme"]
    assert sizes[0] < sizes[1] < sizes[2], sizes


@pytest.mark.slow
@pytest.mark.skipif(GPUS > 0, reason="CUDA's own memory grows as its kernels load")
def test_not_even_the_4_bit_model_is_in_memory_whole(bnb, plain, scratch, nvme):
    model = llama(hidden_size=384, intermediate_size=1536, num_hidden_layers=80)
    model.bfloat16().save_pretrained(scratch / "deep")
    in_processes(1, quantise_a_deep_model, scratch, nvme)


def test_4_bit_models_that_cannot_work_are_refused(bnb, plain, scratch):
    with pytest.raises(overspill.ConfigError, match=r"Params4bit.*overspill\.from_pretrained"):
        config = four_bits(bnb_4bit_quant_storage=torch.float32)
        overspill.offload(AUTO.from_pretrained(plain, quantization_config=config))
    with pytest.raises(overspill.ConfigError, match=r"'int4'. Use 'nf4'"):
        overspill.from_pretrained(plain, quantization_config=four_bits("int4"))
    llama(tie_word_embeddings=True).save_pretrained(scratch / "tied")
    with pytest.raises(overspill.ConfigError, match=r"'lm_head'.*llm_int8_skip_modules"):
        config = four_bits(llm_int8_skip_modules=["mlp"])
        overspill.from_pretrained(scratch / "tied", quantization_config=config)
    with pytest.raises(overspill.CheckpointError, match=r"proj.weight' as \[.*200"):
        overspill.from_pretrained(plain, quantization_config=four_bits(), intermediate_size=100)

    saved = saved_in_4_bits(plain)
    with pytest.raises(overspill.ConfigError, match="dequantize=True is for FP8"):
        overspill.from_pretrained(saved, dequantize=True)
    assert "only adapters can be trained" in command("plan", "--model", saved).err
    rewrite(saved, lambda old: {k: v for k, v in old.items() if "up_proj.weight.nested_a" not in k})
    with pytest.raises(overspill.CheckpointError, match=r"incomplete.*up_proj.*nested_absmax"):
        overspill.from_pretrained(saved)


def test_a_4_bit_base_is_not_exported_or_loaded_as_another_type(bnb, plain, scratch):
    with overspill.offload(overspill.from_pretrained(plain, quantization_config=four_bits())) as e:
        e.save(scratch / "checkpoint")
        with pytest.raises(overspill.ConfigError, match="only as a PEFT adapter"):
            e.export(scratch / "out")
    assert (
        "only as a PEFT adapter" in command("export", scratch / "checkpoint", scratch / "out").err
    )
    other = overspill.from_pretrained(plain, quantization_config=four_bits("fp4"))
    with (
        overspill.offload(other) as e,
        pytest.raises(overspill.CheckpointError, match=r"scales_(nf|fp)4"),
    ):
        e.load(scratch / "checkpoint")


def test_a_missing_or_old_bitsandbytes_is_named(bnb, plain, monkeypatch):
    config = four_bits()
    monkeypatch.setattr(bnb, "__version__", "0.49.2")
    with pytest.raises(overspill.ConfigError, match=r"0\.49\.2 is too old"):
        overspill.from_pretrained(plain, quantization_config=config)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(overspill.ConfigError, match=r"needs bitsandbytes.*overspill\[quantized\]"):
        overspill.from_pretrained(plain, quantization_config=config)


def describe_as(directory, **settings):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))


def fp8_files(directory, scales="weight_scale_inv"):
    """With experts, which transformers joins after it has dequantised them."""
    config = transformers.Qwen3MoeConfig(
        **SIZES,
        vocab_size=VOCABULARY,
        num_attention_heads=3,
        num_key_value_heads=1,
        moe_intermediate_size=32,
        num_experts=3,
        num_experts_per_tok=2,
    )
    transformers.Qwen3MoeForCausalLM(config).bfloat16().save_pretrained(directory)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            grid = [size // 16 for size in tensors[key].shape]
            tensors[key] = (tensors[key] * 1000).to(torch.float8_e4m3fn)
            tensors[key.removesuffix("weight") + scales] = (torch.rand(grid) + 1) / 1000
        return tensors

    rewrite(directory, quantize)
    describe_as(directory, quant_method="fp8", weight_block_size=[16, 16])
    return FineGrainedFP8Config(dequantize=True)


def mxfp4_files(directory):
    config = transformers.GptOssConfig(
        **SIZES | {"intermediate_size": 64},
        vocab_size=VOCABULARY,
        num_attention_heads=3,
        num_key_value_heads=1,
        num_local_experts=3,
        num_experts_per_tok=2,
    )
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(directory)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(118, 122, shape, dtype=torch.uint8)
        return tensors

    rewrite(directory, quantize)
    describe_as(directory, quant_method="mxfp4")
    return Mxfp4Config(dequantize=True)


def train_and_export(directory, out, options):
    model = overspill.from_pretrained(directory, **options)
    with overspill.offload(model) as engine:
        engine.export(out)
        overspill.AdamW(model.parameters()).backward_and_step(language_loss(model))
        assert all(engine.full_state(p, "step")["step"] == 1 for p in model.parameters())


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
@pytest.mark.parametrize("write", [fp8_files, mxfp4_files])
def test_files_open_as_transformers_dequantises_them(write, ranks, scratch, reads):
    config = write(source := scratch / "source")
    for options in ({}, {"dequantize": True}, {"quantization_config": config}):
        model = overspill.from_pretrained(source, torch.float32, **options)
        assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert reads == []
    on_ranks(ranks, train_and_export, source, scratch / "out", {})
    expected = AUTO.from_pretrained(source, quantization_config=config)
    assert "quantization_config" not in (scratch / "out/config.json").read_text()
    assert_same_bits(AUTO.from_pretrained(scratch / "out").state_dict(), expected.state_dict())


@pytest.mark.parametrize(("write", "name"), [(fp8_files, "FP8"), (mxfp4_files, "MXFP4")])
def test_plan_says_that_it_counts_them_dequantised(write, name, scratch):
    write(scratch)
    said = succeed("plan", "--model", scratch, "--machine", H100).err
    assert said.count(f"stored in {name}. Its weights are counted and trained dequantised") == 1
    assert not hasattr(overspill.from_config(scratch).config, "quantization_config")


def test_fp8_with_scales_that_transformers_would_drop_is_refused(scratch):
    fp8_files(scratch, scales="input_factor")
    with pytest.raises(overspill.CheckpointError, match=r"float8_e4m3fn, without scales"):
        overspill.from_pretrained(scratch)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "unheard_of"}, "unheard_of"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes 8-bit"),
    ],
)
def test_other_quantisations_are_refused_by_name(settings, name, plain):
    with pytest.raises(overspill.ConfigError, match=f"asks for {name}, .*load_in_4bit"):
        overspill.from_pretrained(plain, quantization_config=settings)
    describe_as(plain, **settings)
    for use in (overspill.from_pretrained, read_config):
        with pytest.raises(overspill.ConfigError, match=f"quantised with {name}, .*plain weights"):
            use(str(plain))


def test_a_quantisation_is_not_changed_into_another(plain, scratch):
    with pytest.raises(overspill.ConfigError, match="cannot be quantised to mxfp4"):
        overspill.from_pretrained(plain, quantization_config=Mxfp4Config())
    fp8_files(scratch / "fp8")
    with pytest.raises(overspill.ConfigError, match=r"with fp8, and .* bitsandbytes 4-bit"):
        overspill.from_pretrained(scratch / "fp8", quantization_config={"load_in_4bit": True})


def test_a_4_bit_base_is_built_without_its_files_and_resumes(bnb, plain, scratch):
    def layout(model):
        kinds = {name: type(module) for name, module in model.named_modules()}
        return kinds, [(n, p.shape, p.dtype, p.requires_grad) for n, p in model.named_parameters()]

    options = {"quantization_config": four_bits()}
    loaded = adapted(overspill.from_pretrained(plain, torch.bfloat16, **options))
    stored = read_config(str(saved_in_4_bits(plain)), frozen=True)
    for config, given in ((stored, {}), (read_config(str(plain)), options)):
        empty = adapted(build_empty(AUTO, config, torch.bfloat16, **given))
        built = adapted(overspill.from_config(config, torch.bfloat16, **given))
        assert layout(empty) == layout(built) == layout(loaded)
    with overspill.offload(loaded) as first, overspill.offload(built) as second:
        overspill.AdamW(built.parameters()).backward_and_step(loss := language_loss(built))
        assert 5 < loss < 7
        first.save(scratch / "checkpoint")
        second.load(scratch / "checkpoint")
        assert_same_bits(logits(built), logits(loaded))
