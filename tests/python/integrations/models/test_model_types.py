"""Every causal model type, shrunk: trained beside PyTorch, exported and reloaded."""

import collections
import contextlib
import copy
import functools
import os
import shutil
import traceback
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import overspill
from library.passes.test_slices import sliced_modules
from overspill._commands.data.sequences import batch_of
from overspill._commands.steps import loop
from overspill._commands.steps.attention import choose_attention
from overspill._commands.steps.loss import loss_form, summed_loss
from overspill._commands.steps.loss_form import Terms
from overspill._commands.steps.probing import Probe
from overspill._integrations.exports.export_checkpoint import export_checkpoint
from overspill._integrations.models.arithmetic import Arithmetic, Usage
from overspill._integrations.models.row_attention import attends_by_rows
from overspill._integrations.models.towers import beside_the_text
from overspill._library.parameters.units import divide
from shrinking import shrunk_configs
from twins import Twins, assert_same_bits

AUTO = transformers.AutoModelForCausalLM
IDS = torch.randint(3, 99, (2, 8), generator=torch.Generator().manual_seed(0))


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
    for config in shrunk_configs(kind, AUTO):
        with contextlib.suppress(Exception):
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
        form = loss_form(engine, model)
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
    # Only ProphetNet has a loss of its own kind. Elsewhere that would be a fault to keep out of
    # training, such as labels that are shifted twice.
    assert form.terms in (Terms.APART, Terms.NONE) or routed or folder.name == "prophetnet", form
    verdict = ("are packed" if packs else "are padded") + ", with a router's loss" * bool(routed)
    return verdict + ", with whole logits" * (form.body is None)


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


def loss_of_packed_rows(model, rank=0, *, packs=True):
    rows = [[IDS[0].numpy(), IDS[1, :5].numpy()], [IDS.flatten()[3:].numpy()]]
    batch = batch_of(rows if packs else [[np.concatenate(each)] for each in rows])
    placed = {"position_ids": batch.positions} if packs else {}
    scores = model(input_ids=batch.inputs, use_cache=False, **placed).logits
    return torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch.targets.flatten())


def trainable_copy(kind):
    for config in shrunk_configs(kind, AUTO):
        with contextlib.suppress(Exception):
            torch.manual_seed(0)
            loop.prepare(model := AUTO.from_config(config, dtype=torch.float32))
            (loss := loss_of_packed_rows(twin := copy.deepcopy(model), packs=False)).backward()
            if loss.isfinite() and any(p.grad is not None for p in twin.parameters()):
                return model
    return None


def verdicts_on_long_sequences(model):
    """The model must have the loss and the gradients of its twin, which runs whole."""
    twins = Twins(model, slice_tokens=7, device="cpu")
    with twins.engine as engine:
        probe = Probe(engine, model, IDS.flatten().numpy().astype("uint32"), 24)
        choose_attention(model, probe, 24, packs_rows=True)
        by_rows = attends_by_rows(model)
        twins.backward(functools.partial(loss_of_packed_rows, packs=by_rows))
        twins.step()
        twins.check(weights=False)
        sliced = [model.get_submodule(name) for name in sliced_modules(model)]
    inside = {layer for module in sliced for layer in module.modules()}
    blocks = Arithmetic(
        model, divide(model, None), Usage(idle=beside_the_text(model))
    )._in_slices.values()
    planned = {layer for block in blocks for layer in block.sliced}

    def weights(layers):
        return sum(p.numel() for layer in layers for p in layer.parameters(False) if p.dim() > 1)

    if weights(inside):
        yield "have MLPs or experts in slices"
    else:
        yield "have only norms in slices" if sliced else "are left whole"
    if weights(planned - inside) > 0.1 * weights(planned):
        yield "have an MLP that runs whole, though `plan` counts it in slices"
    yield "attend by rows" if by_rows else "keep their own attention"


@pytest.mark.slow
def test_every_causal_model_type_is_the_same_in_slices_and_by_rows(record_property):
    kinds = os.environ.get("OVERSPILL_TEST_TYPES", "").split() or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    verdicts, failures = collections.defaultdict(list), {}
    warnings.simplefilter("ignore")
    for kind in kinds:
        if model := trainable_copy(kind):
            for layer in model.modules():  # Slices and rows draw other masks.
                for name, value in list(vars(layer).items()):
                    if type(value) is float and ("drop" in name or type(layer) is torch.nn.Dropout):
                        setattr(layer, name, 0.0)
            try:
                for verdict in verdicts_on_long_sequences(model):
                    verdicts[verdict].append(kind)
            except Exception:
                failures[kind] = traceback.format_exc(limit=-3)
    for verdict, found in verdicts.items():
        record_property("summary", f"{len(found)} types {verdict}: {' '.join(found)}")
    assert not failures, "\n".join(f"{kind}: {text}" for kind, text in failures.items())
    assert "llama" not in kinds or "llama" in verdicts["have MLPs or experts in slices"]
