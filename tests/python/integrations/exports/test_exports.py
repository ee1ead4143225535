"""An export holds the model as it is now, under names that its loader knows."""

import json
import resource
import signal
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import prune

import overspill
from exporting import AUTO, adapted, assert_reloads_as, export_both_ways, trained
from integrations.models.test_architectures import DECODER, build, logits
from overspill._integrations.exports.config_files import model_of_config
from overspill._integrations.exports.export_checkpoint import export_checkpoint
from overspill.transformers import Trainer
from processes import in_processes, on_ranks
from twins import llama


@pytest.fixture
def base(scratch):
    llama(num_hidden_layers=2, tie_word_embeddings=True).save_pretrained(scratch / "base")
    return scratch / "base"


def merge_and_export(base, scratch, nvme):
    for saved in (None, ["lm_head"]):
        model = adapted(overspill.from_pretrained(base), modules_to_save=saved)
        with trained(model, **nvme) as engine:
            expected = logits(model)
            engine.export(out := scratch / "out")
            assert not (out / "config.json").exists()
            engine.export(scratch / "merged", merge=True)
            assert_reloads_as(scratch / "merged", model)
            model.merge_and_unload()
            adapter = (out / "adapter_model.safetensors").read_bytes()
            engine.export(out)
            assert not (out / "adapter_config.json").exists()
            assert (out / "adapter_config.json.earlier").exists()
            assert (out / "adapter_model.safetensors").read_bytes() == adapter
            loaded = assert_reloads_as(out, model)
            assert loaded.config.tie_word_embeddings == (saved is None)
            torch.testing.assert_close(logits(loaded), expected)


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
def test_a_merged_model_and_its_adapter_replace_each_other(ranks, base, scratch, nvme):
    on_ranks(ranks, merge_and_export, base, scratch, nvme)


@pytest.mark.parametrize("call", ["merge_and_unload", "unload", "merge_adapter"])
def test_both_exports_follow_a_merge_and_a_load_cannot_undo_half_of_it(call, base, scratch):
    model = adapted(overspill.from_pretrained(base))
    with trained(model) as engine:
        engine.save(scratch / "before")
        getattr(model, call)()
        out = export_both_ways(engine, scratch)
        assert (out / "config.json").exists() == (call != "merge_adapter")
        assert_reloads_as(out, model)
        with pytest.raises(overspill.CheckpointError, match="adapters are not merged in"):
            engine.load(scratch / "before")


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
    ids=["dora", "tied embedding", "experts"],
)
def test_merging_in_the_export_leaves_the_model_as_it_is(options, base, scratch):
    experts = "target_parameters" in options
    model = adapted(
        build("MixtralForCausalLM") if experts else AUTO.from_pretrained(base), **options
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_embedding" in name:
                parameter.mul_(0.1)
    expected = logits(model)
    with overspill.offload(model) as engine:
        engine.export(scratch / "out", merge=True)
        loaded = AUTO.from_pretrained(scratch / "out")
        torch.testing.assert_close(logits(loaded), expected)
        if not experts:
            torch.testing.assert_close(logits(model).cpu(), expected)


@pytest.mark.parametrize("kind", ["trained norm", "added in place", "prompt"])
def test_an_adapter_holds_all_that_was_trained(kind, base, scratch):
    model = overspill.from_pretrained(base)
    if kind == "trained norm":
        model = adapted(model)
        model.get_base_model().model.norm.requires_grad_()
    elif kind == "prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    with trained(model) as engine:
        out = export_both_ways(engine, scratch)
        loaded = peft.PeftModel.from_pretrained(AUTO.from_pretrained(base), out)
        torch.testing.assert_close(logits(loaded.to(engine.device)), logits(model))


@pytest.mark.parametrize("wrapped", ["compiled base", "compiled blocks", "checkpointed blocks"])
def test_wrappers_inside_a_peft_model_leave_no_trace(wrapped, base, scratch):
    inner = overspill.from_pretrained(base)
    wrap = torch.compile if "compiled" in wrapped else checkpoint_wrapper
    model = adapted(wrap(inner) if "base" in wrapped else inner)
    if "blocks" in wrapped:
        inner.model.layers = nn.ModuleList(map(wrap, inner.model.layers))
    with torch.compiler.set_stance("force_eager"), trained(model) as engine:
        out = export_both_ways(engine, scratch)
        loaded = peft.PeftModel.from_pretrained(AUTO.from_pretrained(base), out)
        torch.testing.assert_close(logits(loaded.to(engine.device)), logits(model))
        engine.export(scratch / "merged", merge=True)
        assert_reloads_as(scratch / "merged", model)


@pytest.mark.parametrize("name", ["1", "mlp"])
def test_an_adapter_may_have_the_name_of_a_trained_module(name, base, scratch):
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = peft.get_peft_model(overspill.from_pretrained(base), config, adapter_name=name)
    model.get_base_model().model.layers[1].mlp.requires_grad_()
    with trained(model) as engine:
        engine.export(scratch / "out")
        loaded = peft.PeftModel.from_pretrained(AUTO.from_pretrained(base), scratch / "out" / name)
        torch.testing.assert_close(logits(loaded.to(engine.device)), logits(model))


def test_an_adapter_of_which_peft_would_drop_a_part_is_refused(base, scratch, monkeypatch):
    pick = peft.get_peft_model_state_dict
    monkeypatch.setattr(
        peft,
        "get_peft_model_state_dict",
        lambda *args: {key: value for key, value in pick(*args).items() if ".1." not in key},
    )
    with (
        trained(adapted(overspill.from_pretrained(base))) as engine,
        pytest.raises(overspill.ConfigError, match=r"leave '.*layers\.1\..*lora_A"),
    ):
        engine.export(scratch / "out")


def test_a_merge_keeps_a_head_that_hangs_on_pefts_wrapper(base, scratch):
    model = adapted(overspill.from_pretrained(base))
    model.value_head = nn.Linear(36, 1)
    with trained(model) as engine:
        engine.export(scratch / "merged", merge=True)
        model.merge_and_unload()
        for out in (scratch / "merged", export_both_ways(engine, scratch)):
            stored = safetensors.torch.load_file(out / "model.safetensors")
            expected = engine.full_state(model.value_head.weight)["weight"]
            assert stored["value_head.weight"].equal(expected)


def test_configs_that_their_library_would_not_save_stop_no_export(base, scratch):
    model = overspill.from_pretrained(base)
    model.generation_config.temperature = 0.5
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]), mixed=True)
    with trained(model) as engine:
        engine.export(scratch / "adapter")
        loaded = peft.PeftModel.from_pretrained(AUTO.from_pretrained(base), scratch / "adapter")
        torch.testing.assert_close(logits(loaded.to(engine.device)), logits(model))
        engine.export(scratch / "merged", merge=True)
        assert AUTO.from_pretrained(scratch / "merged").generation_config.temperature == 0.5


def test_the_trainer_saves_a_model_that_has_replaced_its_own(base, scratch):
    class Mine(Trainer):
        def _save(self, output_dir, *args, **kwargs):
            super()._save(output_dir, *args, **kwargs)
            Path(output_dir, "mine.txt").touch()

    arguments = transformers.TrainingArguments(scratch / "out", report_to=[])
    trainer = Mine(overspill.from_pretrained(base), arguments)
    with trainer.engine:
        trainer.save_model()
        assert_reloads_as(scratch / "out", trainer.model)
        assert (scratch / "out/mine.txt").exists()
        trainer.model = llama(num_hidden_layers=1)
        trainer.save_model()
        assert_reloads_as(scratch / "out", trainer.model)
        (scratch / "out/trainer_state.json").write_text("{}")
        with pytest.raises(overspill.CheckpointError, match="save_only_model"):
            trainer.train(resume_from_checkpoint=scratch / "out")
        (scratch / "out/manifest.json").write_text("{")
        with pytest.raises(overspill.CheckpointError) as damaged:
            trainer.train(resume_from_checkpoint=scratch / "out")
        assert "save_only_model" not in str(damaged.value)


@pytest.mark.skipif("exaone" not in transformers.CONFIG_MAPPING, reason="needs EXAONE")
def test_a_type_that_borrows_a_class_keeps_its_type_and_names(scratch):
    AUTO.from_config(transformers.AutoConfig.for_model("exaone", **DECODER)).save_pretrained(
        scratch
    )
    model = overspill.from_pretrained(scratch, attn_implementation="eager", rms_norm_eps=0.1)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.1)
    with trained(model) as engine:
        out = export_both_ways(engine, scratch)
        assert assert_reloads_as(out, model).config.model_type == "exaone"
    names = (safetensors.torch.load_file(d / "model.safetensors").keys() for d in (scratch, out))
    assert next(names) == next(names)


def test_swapped_and_compiled_modules_are_exported_as_they_are_now(base, scratch, caplog):
    model = overspill.from_pretrained(base)
    model.value_head = nn.Linear(36, 1)
    with trained(model) as engine:
        model.lm_head = nn.Linear(36, 257, bias=False).to(engine.device)
        expected = logits(model)
        model.model.layers[1] = torch.compile(model.model.layers[1])
        out = export_both_ways(engine, scratch)
    assert not json.loads((out / "config.json").read_text())["tie_word_embeddings"]
    torch.testing.assert_close(logits(AUTO.from_pretrained(out)), expected.cpu())
    assert "value_head.weight" in safetensors.torch.load_file(out / "model.safetensors")
    assert caplog.text.count("holds value_head, which its config's loader ignores") == 1


def test_a_module_that_the_model_does_without_is_only_named(scratch, caplog):
    config = build("BertForMaskedLM").config
    with overspill.offload(transformers.BertModel(config, add_pooling_layer=False)) as engine:
        export_both_ways(engine, scratch)
    assert "has no pooler, which its config's loader initialises" in caplog.text


def test_a_head_beside_split_experts_is_exported_both_ways(scratch):
    model = build("MixtralForCausalLM")
    model.config.limit = float("inf")
    model.value_head = nn.BatchNorm1d(3)
    model.model.register_buffer("seen", torch.zeros(()))
    with overspill.offload(model) as engine:
        names = safetensors.torch.load_file(export_both_ways(engine, scratch) / "model.safetensors")
    assert {"value_head.weight", "model.seen"} < names.keys() and any(".w1." in n for n in names)
    assert model_of_config((scratch / "stored/config.json").read_bytes()).config.limit > 1e308


def test_the_trainer_saves_a_merged_model_over_its_adapter(base, scratch):
    model = adapted(overspill.from_pretrained(base))
    arguments = transformers.TrainingArguments(scratch / "out", max_steps=1, save_strategy="no")
    rows = [{"input_ids": torch.arange(9), "labels": torch.arange(9)}]
    trainer = Trainer(model, arguments, train_dataset=rows)
    with trainer.engine:
        trainer.train()
        trainer.save_model()
        trainer.model = model.merge_and_unload()
        trainer.save_model()
        assert_reloads_as(scratch / "out", trainer.model)
    kept = {"adapter_config.json.earlier", "adapter_model.safetensors"}
    assert kept < {file.name for file in (scratch / "out").iterdir()}


def hide_the_norm(module, state, prefix, _):
    del state["model.norm.weight"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.model.layers.pop(1), "would miss 9 tensors, such as 'model.layers.1"),
        (lambda m: setattr(m.config, "num_hidden_layers", 1), "would drop 9 tensors"),
        (lambda m: setattr(m.config, "intermediate_size", 50), r"config makes it \[36, 50\]"),
        (lambda m: prune.identity(m.model.norm, "weight"), "would miss 1 tensor.*pruning"),
        (lambda m: m.register_state_dict_post_hook(hide_the_norm), "norm.weight' is trained"),
    ],
    ids=["lost layer", "extra layer", "shape", "pruned", "hidden"],
)
def test_what_would_load_as_another_model_is_refused(change, cause, scratch):
    model = llama(num_hidden_layers=2)
    model.save_pretrained(scratch / "out")
    before = (scratch / "out/model.safetensors").stat().st_ino
    with torch.no_grad():
        change(model)
    with overspill.offload(model) as engine:
        with pytest.raises(overspill.ConfigError, match=cause):
            engine.export(scratch / "out")
        engine.save(scratch / "checkpoint")
    with pytest.raises(overspill.ConfigError, match=cause):
        export_checkpoint(scratch / "checkpoint", scratch / "out", None, lambda *_: None)
    assert (scratch / "out/model.safetensors").stat().st_ino == before


def run_out_of_room(tiny, scratch):
    """A limit on the size of files stands in for a full disk."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    engine = overspill.offload(overspill.from_pretrained(tiny))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for size, work, file in (
        (100, lambda: engine.export(scratch), "'config.json'"),
        (100, lambda: engine.save(scratch), "'config.json'"),
        (3000, lambda: engine.export(scratch, tokenizer=tokenizer), "'tokenizer.json'"),
        (30_000, lambda: engine.export(scratch), "'model.safetensors'"),
        (30_000, lambda: engine.save(scratch), r"state-\w+-0+\.safetensors"),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        try:
            with pytest.raises(overspill.Error) as raised:
                work()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        raised.match(f"^[^\n]*{file}[^\n]*too large[^\n]*\\. [A-Z][^\n]*$")
    assert not list(scratch.iterdir())


def test_a_full_disk_is_one_line_with_the_file_and_the_remedy(tiny, scratch):
    in_processes(1, run_out_of_room, tiny, scratch)
