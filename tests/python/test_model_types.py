"""Every causal model type, shrunk: trained beside PyTorch, exported and reloaded."""

import collections
import contextlib
import copy
import os
import shutil
import traceback
import warnings

import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import overspill
from overspill._data.sequences import batch_of
from overspill._storage.export_checkpoint import export_checkpoint
from overspill._training import loop
from overspill._training.loss import summed_loss
from overspill._training.probing import Probe
from twins import assert_same_bits

AUTO = transformers.AutoModelForCausalLM
IDS = torch.randint(3, 99, (2, 8), generator=torch.Generator().manual_seed(0))
MOST_ELEMENTS = 3_000_000

#: Configs name the same size in many ways. Each gets the value if it has a number there.
SIZES = {
    128: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_seq_len "
    "decoder_vocab_size unpadded_vocab_size padded_vocab_size shape_vocab_size",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim "
    "embedding_dim attention_hidden_size lru_width d_ssm mamba_d_ssm",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff dff "
    "n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim shared_intermediate_size d_inner "
    "expert_ffn_hidden_size intermediate_size_mlp dense_intermediate_size dim_ff "
    "moe_shared_expert_intermediate_size expert_intermediate_size mlp_dim",
    16: "head_dim d_head dim_head kv_channels global_head_dim kv_lora_rank q_lora_rank v_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim swa_head_dim "
    "hidden_size_per_layer_input o_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state "
    "chunk_size mamba_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "num_global_key_value_heads mamba_n_heads mamba_num_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_experts_per_token num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "num_expert_group n_shared_experts index_kv_heads n_group topk_group n_groups "
    "mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
VALUES = {name: value for value, names in SIZES.items() for name in names.split()}

#: In a variant, it also sets the sizes that a config leaves at None.
UNSET_TOO = "unset too"

#: Sizes that depend on each other differ between families, so these are tried in turn.
VARIANTS = [
    {},
    {"head_dim": 8},
    {"mamba_d_head": 32, "mamba_head_dim": 32, "head_dim": 32, "mamba_d_ssm": 128},
    {"head_dim": 16, "qk_head_dim": 16, UNSET_TOO: True},
    {"head_dim": 8, "qk_head_dim": 16, "num_experts_per_tok": 1},
    {"num_key_value_heads": 2},
    dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer"]),
]


def shrunk(values, sizes):
    """A config's dictionary with these sizes. Lists by layer keep their first and last kinds."""
    layers = values.get("num_hidden_layers")
    result = {}
    for name, value in values.items():
        if isinstance(value, dict):
            value = shrunk(value, sizes)
        elif type(value) is int and sizes.get(name) is not None:
            value = sizes[name]
        elif value is None and UNSET_TOO in sizes:
            value = sizes.get(name)
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            value = min(value, 2)
        elif isinstance(value, list) and len(value) == layers and sizes["num_hidden_layers"]:
            value = [value[0], next((v for v in value if v != value[0]), value[0])]
            value = [sizes.get(name) or v for v in value]
        result[name] = value
    return result


def logits(model):
    torch.manual_seed(0)
    return model(input_ids=IDS.to(model.device), use_cache=False).logits


def losses(model, optimizer_class):
    optimizer, seen = optimizer_class(model.parameters(), lr=1e-3), []
    for _ in range(3):
        scores = logits(model.train())[:, :-1].flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(scores, IDS[:, 1:].flatten().to(scores.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.item())
    return torch.tensor(seen)


def plain_losses(kind, directory):
    """Saves the first tiny copy that stock transformers can reload and train. Otherwise None."""
    for variant in VARIANTS:
        with contextlib.suppress(Exception):
            default = transformers.AutoConfig.for_model(kind)
            values = shrunk(default.to_dict(), VALUES | variant)
            config = type(default).from_dict(values)
            with torch.device("meta"):
                empty = AUTO.from_config(copy.deepcopy(config))
            if sum(t.numel() for t in (*empty.parameters(), *empty.buffers())) > MOST_ELEMENTS:
                continue
            torch.manual_seed(0)
            AUTO.from_config(config, dtype=torch.float32).save_pretrained(directory)
            model, report = AUTO.from_pretrained(directory, output_loading_info=True)
            model.to("cuda" if torch.cuda.is_available() else "cpu")
            expected = losses(model, torch.optim.AdamW)
            if expected.isfinite().all() and not report["missing_keys"]:
                return expected
    return None


def train_export_and_reload(folder, expected, nvme):
    model = overspill.from_pretrained(folder / "base")
    with overspill.offload(model, **nvme) as engine:
        torch.testing.assert_close(losses(model, overspill.AdamW), expected, rtol=1e-4, atol=0)
        engine.export(folder / "live")
        engine.save(folder / "checkpoint")
        export_checkpoint(folder / "checkpoint", folder / "stored", None, lambda *_: None)
        loaded, report = AUTO.from_pretrained(folder / "live", output_loading_info=True)
        assert not any(report.values()), report
        assert type(loaded.config) is type(model.config)
        with torch.no_grad():
            torch.testing.assert_close(logits(loaded.to(engine.device)), logits(model.eval()))
    base, live, stored = (
        safetensors.torch.load_file(folder / name / "model.safetensors")
        for name in ("base", "live", "stored")
    )
    assert live.keys() == base.keys(), sorted(live.keys() ^ base.keys())
    assert_same_bits(stored, live)


@pytest.mark.slow
def test_every_causal_model_type_that_can_be_shrunk(scratch, nvme, record_property, caplog):
    """OVERSPILL_TEST_TYPES picks some, with spaces between them."""
    kinds = os.environ.get("OVERSPILL_TEST_TYPES", "").split() or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    left_out, failures = [], {}
    warnings.simplefilter("ignore")
    for kind in kinds:
        folder = scratch / kind
        if (expected := plain_losses(kind, folder / "base")) is None:
            left_out.append(kind)
        else:
            try:
                caplog.clear()
                train_export_and_reload(folder, expected, nvme)
                assert not [r.getMessage() for r in caplog.records if r.name == "overspill"]
            except Exception:
                failures[kind] = traceback.format_exc(limit=-3)
        shutil.rmtree(folder, ignore_errors=True)
    passed = len(kinds) - len(left_out) - len(failures)
    record_property(
        "summary",
        f"{passed} of {len(kinds)} causal model types train, export and reload as they must.\n"
        f"{len(left_out)} could not be shrunk: {' '.join(left_out)}",
    )
    assert not failures, "\n".join(f"{kind}: {text}" for kind, text in failures.items())
    assert passed > len(kinds) / 2


def verdict_of_train(folder, routed):
    """How `overspill train` runs two rows, which must give the model's own loss for each alone."""
    plain, model = (
        open_model(folder, **routed)
        for open_model in (AUTO.from_pretrained, overspill.from_pretrained)
    )
    loop.prepare(model)
    rows = [IDS[0].numpy(), IDS[1, :5].numpy()]
    with overspill.offload(model, device="cpu") as engine:
        probe = Probe(engine, model, IDS.flatten().numpy().astype("uint32"), 24)
        try:
            probe.require_causal("it")
        except overspill.ConfigError:
            changed = IDS[:1].index_fill(1, torch.tensor(7), 100)
            first, second = (
                plain(input_ids=ids, use_cache=False).logits for ids in (IDS[:1], changed)
            )
            assert not first[0, :7].equal(second[0, :7]), "It was refused, and is causal."
            return "see ahead"
        packs = probe.keeps_rows_apart(stacked=True) and probe.ignores_places(24)
        model.eval()
        batch = batch_of([rows] if packs else [[row] for row in rows])
        alone = [torch.tensor(row)[None] for row in rows]
        scores = (plain(input_ids=ids, use_cache=False).logits[0, :-1] for ids in alone)
        expected = torch.nn.functional.cross_entropy(
            torch.cat(list(scores)), torch.cat([ids[0, 1:] for ids in alone]), reduction="sum"
        )
        for chunk in (3 * 128, 1 << 20):
            given = vars(batch) | {"chunk_logits": chunk, "own_terms": False}
            torch.testing.assert_close(
                summed_loss(engine, model, **given), expected, rtol=1e-4, atol=0
            )
            if routed:
                one = batch_of([rows[:1]])
                own = plain(input_ids=one.inputs, labels=one.inputs, use_cache=False).loss
                ours = summed_loss(engine, model, one.inputs, one.targets, chunk) / one.learned
                torch.testing.assert_close(ours, own, rtol=1e-4, atol=0)
    return ("are packed" if packs else "are padded") + ", with a router's loss" * bool(routed)


@pytest.mark.slow
def test_train_has_the_own_loss_of_every_causal_model_type(scratch, record_property):
    kinds = os.environ.get("OVERSPILL_TEST_TYPES", "").split() or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    verdicts, failures = collections.defaultdict(list), {}
    warnings.simplefilter("ignore")
    for kind in kinds:
        if plain_losses(kind, folder := scratch / kind) is not None:
            config = transformers.AutoConfig.from_pretrained(folder)
            routed = {}
            if hasattr(text := config.get_text_config(), "output_router_logits"):
                text.output_router_logits, text.router_aux_loss_coef = True, 0.5
                with contextlib.suppress(IndexError):  # It was shrunk to layers without experts.
                    AUTO.from_pretrained(folder, config=config)(input_ids=IDS, use_cache=False)
                    routed = {"config": config}
            try:
                verdicts[verdict_of_train(folder, routed)].append(kind)
            except Exception:
                failures[kind] = traceback.format_exc(limit=-3)
        shutil.rmtree(folder, ignore_errors=True)
    for verdict, found in verdicts.items():
        record_property("summary", f"{len(found)} types {verdict}: {' '.join(found)}")
    assert not failures, "\n".join(f"{kind}: {text}" for kind, text in failures.items())
