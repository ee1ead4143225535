"""Attention that gets the rows' lengths in place of a mask, and batches of a few lengths."""

import copy

import numpy as np
import pytest
import torch
import transformers

import overspill
from commands.runs.test_fine_tuning import MAMBA, ROUTED, model_of, saved
from commands.runs.test_train_command import job, metrics
from library.passes.test_compiling import Graphs
from overspill._commands.data.sequences import Whole, batch_of
from overspill._commands.steps import loop
from overspill._commands.steps.attention import choose_attention
from overspill._commands.steps.loss import terms_ignore_padding
from overspill._commands.steps.probing import Probe
from overspill._integrations.models import row_attention
from overspill._library.modules.compiling import compile_layers
from peaks import peak_bytes
from processes import succeed
from training_data import corpus_of, write_rows
from twins import Twins, device_of

SAMPLE = np.arange(3, 256, dtype="uint32")
WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
CHUNKS = {"attention_chunk_size": 7, "num_local_experts": 2, "intermediate_size_mlp": 8}
MODELS = {
    "llama": {},
    "gemma3_text": WINDOW,
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5},
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": CHUNKS,
}
#: The lengths of each sequence's rows.
BATCHES = [[[1, 23, 4], [9, 6]], [[4, 4], [4, 4]], [[20]]]


def loss_on(lengths):
    rng = np.random.default_rng(0)
    batch = batch_of([[rng.choice(SAMPLE, size) for size in rows] for rows in lengths])

    def loss_of(model, rank=0):
        given = {"input_ids": batch.inputs, "position_ids": batch.positions}
        given = {name: t.to(device_of(model)) for name, t in given.items() if t is not None}
        logits = model(**given, use_cache=False).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, batch.targets.flatten().to(logits.device))

    return loss_of


def by_rows(kind, **changes):
    """The reference keeps transformers' mask."""
    model = model_of(kind, initializer_range=0.3, **MODELS[kind] | changes)
    loop.prepare(model)
    twins = Twins(model, reference=copy.deepcopy(model))
    assert not choose_attention(model, Probe(twins.engine, model, SAMPLE, 32), 32, packs_rows=True)
    assert row_attention.attends_by_rows(model)
    return twins


@pytest.mark.parametrize("kind", MODELS)
def test_losses_and_gradients_are_those_of_the_dense_mask(kind, monkeypatch):
    monkeypatch.setattr(row_attention, "LEAST_BAND", 6)
    twins = by_rows(kind)
    for lengths in BATCHES:
        twins.backward(loss_on(lengths))
    twins.step()
    twins.check(weights=False)


def test_other_rows_compile_nothing_new():
    graphs, twins = Graphs(), by_rows("llama")
    compile_layers(twins.model, backend=graphs)
    twins.backward(loss_on([[3, 9, 4]]))
    compiled = len(graphs)
    twins.backward(loss_on([[11, 5]]))
    twins.step()
    twins.check(weights=False)
    assert sum(graphs) == 7 and compiled == len(graphs)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_memory_is_linear_in_the_length(kind):
    model = model_of(kind, **MODELS[kind] | {"vocab_size": 256})
    loop.prepare(model)
    row_attention.attend_by_rows(model)
    short, long = (
        peak_bytes(lambda n=n: loss_on([[n - 9, 9]])(model).backward()) for n in (1024, 2048)
    )
    assert long <= 2 * short


def test_a_model_whose_results_would_change_keeps_its_attention(monkeypatch):
    fused = row_attention._fused
    monkeypatch.setattr(row_attention, "_fused", lambda *given: fused(*given) * 1.1)
    model = model_of("llama", initializer_range=0.3)
    with overspill.offload(model) as engine:
        (note,) = choose_attention(model, Probe(engine, model, SAMPLE, 32), 32, packs_rows=True)
    assert "row by row" in note and model.config._attn_implementation == "sdpa"


def rows_of(lengths, scratch):
    rows = [{"input_ids": np.resize(SAMPLE, length).tolist()} for length in lengths]
    return write_rows(scratch / "rows.jsonl", rows)


def test_batches_have_a_few_lengths_and_little_padding(tiny, scratch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    corpus = corpus_of(rows_of(range(2, 1000, 3), scratch), tokenizer)
    rows = Whole(corpus, 1000, splits_text_rows=False)
    rows.pad(also=300)
    batches = [rows.batch([number]) for number in range(rows.count)]
    lengths = {batch.inputs.shape[1] for batch in batches}
    assert lengths == {64, 96, 128, 192, 256, 300, 384, 512, 768, 1000}
    assert all(batch.inputs.numel() <= max(64, 1.5 * batch.tokens) for batch in batches)


@pytest.mark.parametrize(("z_loss", "pads"), [(0.0, True), (0.1, False)])
def test_a_loss_that_counts_padding_gets_none(z_loss, pads):
    model = model_of("bamba", **MAMBA, attn_layer_indices=[1], z_loss_coefficient=z_loss)
    with overspill.offload(model) as engine:
        assert terms_ignore_padding(engine, model) == pads


def test_padding_and_slices_change_no_loss_of_train_not_even_a_routers(tiny, scratch):
    base = saved(tiny, scratch, "mixtral", **ROUTED, num_local_experts=4)
    data = rows_of([20, 13], scratch)
    for out, flags in {"full": [33], "padded": [50, "--slice-tokens", 8]}.items():
        succeed(*job(base, data, scratch / out), "--epochs", 2, "--lr", 0.01, "--seq-len", *flags)
    full, padded = ([row["loss"] for row in metrics(scratch / out)] for out in ("full", "padded"))
    assert len(full) == 2 and padded == pytest.approx(full, rel=1e-5)
    assert "by_rows" not in (scratch / "padded/model/config.json").read_text()
