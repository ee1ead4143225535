"""Weights on their way in and out."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import safetensors.torch
import torch
import transformers

import overspill
from integrations.models.test_architectures import build, logits
from library.parameters.test_models import lora, shared_everywhere
from overspill._integrations.exports.export_checkpoint import export_checkpoint
from overspill._integrations.loading import weight_files
from overspill._integrations.loading.configs import read_config
from overspill._library.exports import exporter
from processes import in_processes, on_ranks
from twins import Stack, Twins, assert_same_bits, language_loss, llama, llama_config, whole_state

AUTO = transformers.AutoModelForCausalLM


@pytest.fixture
def saved(scratch):
    llama(tie_word_embeddings=True).save_pretrained(scratch / "saved")
    return scratch / "saved"


def rewrite(directory, change):
    file = directory / "model.safetensors"
    tensors = change({k: v.clone() for k, v in safetensors.torch.load_file(file).items()})
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


def assert_offloads_to(model, expected, **settings):
    with overspill.offload(model, **settings) as engine:
        assert model.dtype == expected.dtype
        torch.testing.assert_close(logits(model), logits(expected.to(engine.device)))


def load_like_transformers(directory, nvme, dtype=torch.float32):
    assert_offloads_to(
        overspill.from_pretrained(directory, dtype),
        AUTO.from_pretrained(directory, dtype=dtype),
        **nvme,
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {k.removeprefix("model."): v for k, v in tensors.items()},
        lambda tensors: {k: v.half() for k, v in tensors.items()},
        lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()},
        lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 2},
    ],
    ids=["no prefix", "fp16", "tie stored twice", "tie broken"],
)
def test_files_as_they_come(change, saved, nvme):
    rewrite(saved, change)
    on_ranks(2, load_like_transformers, saved, nvme)
    load_like_transformers(saved, nvme, torch.bfloat16)


def test_fused_experts_and_pickled_files(ranks, scratch, saved, nvme):
    build("MixtralForCausalLM").save_pretrained(scratch / "experts")
    assert any(
        "experts.7.w1" in key
        for key in safetensors.torch.load_file(scratch / "experts/model.safetensors")
    )
    on_ranks(ranks, load_like_transformers, scratch / "experts", nvme)
    torch.save(
        safetensors.torch.load_file(saved / "model.safetensors"), saved / "pytorch_model.bin"
    )
    (saved / "model.safetensors").unlink()
    on_ranks(ranks, load_like_transformers, saved, nvme)


def test_an_extra_prefix_is_dropped(saved):
    model = overspill.from_pretrained(saved, model_class=transformers.AutoModel)
    engine = overspill.offload(model)
    assert torch.equal(engine.full_state(model.norm.weight)["weight"], llama().model.norm.weight)


def test_damage_is_refused_with_the_name(saved):
    key = "model.layers.2.mlp.up_proj.weight"
    opened = overspill.from_pretrained(saved)
    rewrite(saved, lambda tensors: tensors | {key: tensors[key].T.contiguous()})
    with pytest.raises(overspill.CheckpointError, match=rf"{key}' as \[36, 53\].*\[53, 36\]"):
        overspill.from_pretrained(saved)
    rewrite(saved, lambda tensors: {k: v for k, v in tensors.items() if k != key})
    for model_class in (None, transformers.AutoModelForSequenceClassification):
        with pytest.raises(overspill.CheckpointError, match=key):
            overspill.from_pretrained(saved, model_class=model_class)
    with pytest.raises(overspill.CheckpointError, match="has changed"):
        overspill.offload(opened)
    os.truncate(saved / "model.safetensors", 10000)
    with pytest.raises(overspill.CheckpointError, match=r"model\.safetensors"):
        overspill.from_pretrained(saved)
    with pytest.raises(overspill.ConfigError, match="bfloat16"):
        overspill.from_pretrained(saved, torch.float16)
    with pytest.raises(overspill.ConfigError, match="no model at"):
        overspill.from_pretrained(saved / "typo")


def test_a_new_head_comes_from_a_seed_and_is_listed(scratch, caplog):
    build("BertForMaskedLM").save_pretrained(scratch)
    states = []
    for seed in range(2):
        torch.manual_seed(seed)
        model = overspill.from_pretrained(
            scratch, model_class=transformers.AutoModelForSequenceClassification, num_labels=5
        )
        states.append(whole_state(overspill.offload(model), model))
    assert_same_bits(*states)
    assert 0.01 < states[0]["classifier.weight"]["weight"].std() < 0.03
    assert (
        "newly initialised: bert.pooler.dense.bias, bert.pooler.dense.weight, classifier"
        in caplog.text
    )


def change_before_offload(saved, adapter, nvme):
    def resize(model):
        torch.manual_seed(0)
        model.resize_token_embeddings(263)
        return model

    def overwrite(model):
        model.model.norm.weight.data[:7] = 3
        return model.bfloat16()

    for change in (
        resize,
        overwrite,
        lora,
        lambda model: peft.PeftModel.from_pretrained(model, adapter),
    ):
        assert_offloads_to(
            change(overspill.from_pretrained(saved)), change(AUTO.from_pretrained(saved)), **nvme
        )


def test_added_tokens_edits_and_adapters_before_offload(ranks, saved, scratch, nvme):
    lora(llama()).save_pretrained(scratch / "adapter")
    on_ranks(ranks, change_before_offload, saved, scratch / "adapter", nvme)


def start_from_seeds(expected):
    rank = int(os.environ.get("RANK", 0))
    for seed in (0, rank):
        model = overspill.from_config(llama_config(), seed=seed)
        assert_same_bits(whole_state(overspill.offload(model, stage=3), model), expected)


def test_a_seed_gives_the_same_weights_on_any_ranks_and_rank_zeros_wins():
    model = overspill.from_config(llama_config())
    expected = whole_state(overspill.offload(model), model)
    first, second = (expected[f"model.layers.{i}.mlp.up_proj.weight"]["weight"] for i in range(2))
    assert not torch.equal(first, second)
    on_ranks(3, start_from_seeds, expected)


def read_own_shard(directory):
    elements = []
    read = weight_files.WeightFile._map

    class Counted:
        def __init__(self, tensor):
            self.tensor = tensor

        def reshape(self, shape):
            return self

        def __getitem__(self, part):
            elements.append(part.stop - part.start)
            return self.tensor.flatten()[part]

    model = overspill.from_pretrained(directory, torch.bfloat16)
    weight_files.WeightFile._map = lambda *args: {k: Counted(v) for k, v in read(*args).items()}
    engine = overspill.offload(model, stage=1)
    assert 0 < sum(elements) < 0.6 * engine.plan.parameters
    assert engine._core.mean(sum(elements)) * 2 == engine.plan.parameters


def test_each_rank_reads_only_its_shard(scratch):
    llama(hidden_size=96).save_pretrained(scratch)
    on_ranks(2, read_own_shard, scratch)


def export_ties(nvme, out):
    exporter.FILE_BYTES, original = 50_000, exporter.FILE_BYTES
    twins = Twins(shared_everywhere(), **nvme).train()
    twins.engine.export(out)
    exporter.FILE_BYTES = original
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert "lm_head.weight" not in index["weight_map"]
    loaded = AUTO.from_pretrained(out).to(twins.engine.device)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    torch.manual_seed(0)
    expected = language_loss(twins.model)
    torch.manual_seed(0)
    torch.testing.assert_close(language_loss(loaded), expected)

    twins.engine.export(out, dtype=torch.bfloat16)
    assert sorted(os.listdir(out)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert AUTO.from_pretrained(out).dtype == torch.bfloat16
    with pytest.raises(overspill.IoError, match="another directory"):
        twins.engine.export(out / "config.json")
    twins.train()


def test_export_keeps_ties_and_replaces_an_earlier_one(ranks, nvme, scratch):
    on_ranks(ranks, export_ties, nvme, scratch / "out")


def export_adapter(saved, nvme, out):
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(overspill.from_pretrained(saved), config)
    engine = overspill.offload(model, **nvme)
    overspill.AdamW(model.parameters(), lr=0.1).backward_and_step(language_loss(model))
    engine.export(out)
    assert not (out / "model.safetensors").exists()
    loaded = peft.PeftModel.from_pretrained(AUTO.from_pretrained(saved), out)
    torch.testing.assert_close(logits(loaded.to(engine.device)), logits(model))


def test_a_peft_model_exports_an_adapter(ranks, saved, nvme, scratch):
    on_ranks(ranks, export_adapter, saved, nvme, scratch / "out")


def get_weights_out(nvme, out):
    twins = Twins(llama(), **nvme).train()
    if twins.engine.rank == 0:
        with pytest.raises(overspill.UsageError, match="export"):
            torch.save(twins.model, out / "pickled")
    with pytest.raises(overspill.UsageError, match=r"Engine\.save"):
        twins.optimizer.state_dict()
    twins.train()


def test_a_pickle_of_the_model_is_refused_and_names_export(ranks, nvme, scratch):
    on_ranks(ranks, get_weights_out, nvme, scratch)


def test_a_plain_module_exports_its_state_dict(scratch):
    overspill.offload(Stack()).export(scratch)
    assert_same_bits(
        safetensors.torch.load_file(scratch / "model.safetensors"), Stack().state_dict()
    )


def test_stored_weights_that_go_unused_are_named_once(saved, caplog):
    rewrite(
        saved, lambda old: old | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    )
    overspill.from_pretrained(saved)
    assert "not used" not in caplog.text
    overspill.from_pretrained(saved, num_hidden_layers=3)
    (said,) = (record.getMessage() for record in caplog.records if record.name == "overspill")
    assert said.endswith("not used by the model: model.layers.3.* (9 tensors)")


def test_a_bad_index_file_or_path_is_one_line_with_the_remedy(scratch):
    llama().save_pretrained(model := scratch / "model", max_shard_size="50KB")
    index, shard = model / "model.safetensors.index.json", min(model.glob("*.safetensors"))
    whole = index.read_bytes()
    maps = (b"{}", b"[]", b'{"a": 1}')
    indexes = [b'{"metadata": {}, "weight_map": %s}' % weights for weights in maps]
    for content in (whole[:99], b"", b"[]", b"{}", b"\xff\xfe", *indexes):
        index.write_bytes(content)
        with pytest.raises(overspill.ConfigError, match=r"^Cannot read .*index\.json.* again\.$"):
            overspill.from_pretrained(model)
    index.write_bytes(whole)
    for size in (shard.stat().st_size - 1, 20, 0):
        os.truncate(shard, size)
        with pytest.raises(overspill.ConfigError, match=rf"^Cannot read .*{shard.name}.* again\.$"):
            overspill.from_pretrained(model)
    latin = model.rename(scratch / os.fsdecode(b"mod\xe8le"))
    with pytest.raises(overspill.ConfigError, match=r"mod\\xe8le' is not UTF-8.*Rename"):
        overspill.from_pretrained(latin)


def test_attention_is_chosen_by_name(saved):
    for open_model in (overspill.from_pretrained, overspill.from_config):
        assert open_model(saved, attn_implementation=None).config._attn_implementation == "sdpa"
        assert open_model(saved, attn_implementation="eager").config._attn_implementation == "eager"
        with pytest.raises(overspill.ConfigError, match="attention 'quick' cannot be used"):
            open_model(saved, attn_implementation="quick")


REMOTE_CODE = {
    "settings.py": """
from transformers import LlamaConfig

class HalvedConfig(LlamaConfig):
    model_type = "halved"
""",
    "network.py": """
from transformers import LlamaForCausalLM

from .settings import HalvedConfig

class Halved(LlamaForCausalLM):
    config_class = HalvedConfig

    def forward(self, *args, **kwargs):
        result = super().forward(*args, **kwargs)
        result.logits = result.logits / 2
        return result
""",
}


def use_remote_code(saved, scratch):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(scratch / "modules")
    for open_model in (overspill.from_pretrained, overspill.from_config, read_config):
        with pytest.raises(overspill.ConfigError, match="--trust-remote-code"):
            open_model(str(saved))
    assert type(overspill.from_config(saved, trust_remote_code=True)).__name__ == "Halved"
    model = overspill.from_pretrained(saved, trust_remote_code=True)
    with overspill.offload(model) as engine:
        overspill.AdamW(model.parameters(), lr=0.1).backward_and_step(language_loss(model))
        engine.export(scratch / "live")
        engine.save(scratch / "checkpoint")
        export_checkpoint(scratch / "checkpoint", scratch / "stored", None, lambda *_: None)
        for out in (scratch / "live", scratch / "stored"):
            assert REMOTE_CODE.keys() < set(os.listdir(out))
            loaded = AUTO.from_pretrained(out, trust_remote_code=True)
            torch.testing.assert_close(logits(loaded.to(engine.device)), logits(model))


def add_remote_code(saved):
    for name, code in REMOTE_CODE.items():
        (saved / name).write_text(code)
    classes = {"AutoConfig": "settings.HalvedConfig", "AutoModelForCausalLM": "network.Halved"}
    changes = {"model_type": "halved", "architectures": ["Halved"], "auto_map": classes}
    config = json.loads((saved / "config.json").read_text()) | changes
    (saved / "config.json").write_text(json.dumps(config))


def test_remote_code_runs_only_if_trusted_and_is_exported(saved, scratch):
    add_remote_code(saved)
    in_processes(1, use_remote_code, saved, scratch)


def test_what_loading_keeps_in_fp32_is_so_without_files_too(saved, monkeypatch):
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["post_*norm"]
    )
    loaded, built = (
        {name: p.dtype for name, p in open_model(saved, torch.bfloat16).named_parameters()}
        for open_model in (
            overspill.from_pretrained,
            lambda *given: overspill.from_config(*given, keep_in_fp32=True),
        )
    )
    assert built == loaded and set(built.values()) == {torch.float32, torch.bfloat16}
    # Checkpoints of such models have always been all bf16.
    assert {p.dtype for p in overspill.from_config(saved, "bf16").parameters()} == {torch.bfloat16}


def test_another_thread_loads_ordinary_weights_meanwhile(saved):
    found = []

    class Meanwhile(transformers.LlamaForCausalLM):
        def post_init(self):
            super().post_init()
            with ThreadPoolExecutor() as pool:
                found.append(pool.submit(AUTO.from_pretrained, saved).result(60).lm_head.weight)

    before = vars(transformers.PreTrainedModel)["_load_pretrained_model"]
    ours = overspill.from_pretrained(saved, model_class=Meanwhile).lm_head.weight
    assert type(found[0]) is torch.nn.Parameter and type(ours) is not torch.nn.Parameter
    assert vars(transformers.PreTrainedModel)["_load_pretrained_model"] is before
