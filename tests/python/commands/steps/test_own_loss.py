"""The terms that a model adds to its loss count in `overspill train`, however it computes them."""

import copy

import pytest
import torch
import transformers
from torch import nn

import overspill
from commands.runs.test_fine_tuning import ROUTED, SIZES, model_of, saved
from commands.runs.test_train_command import job, metrics
from overspill._commands.data.layouts import IGNORED
from overspill._commands.data.sequences import batch_of
from overspill._commands.steps import loop
from overspill._commands.steps.loss import add_router_loss, loss_form, summed_loss
from overspill._commands.steps.loss_form import Terms
from processes import command, on_ranks, succeed

IDS = torch.randint(3, 256, (2, 20), generator=torch.Generator().manual_seed(0))
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 28}


def mean_cross_entropy(logits, labels, **options):
    return nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], **options)


def with_loss(function, kind="llama", **changes):
    """A model whose class computes its loss by `function(model, outputs, labels)`."""
    model = model_of(kind, **changes)

    class Own(type(model)):
        def forward(self, *args, labels=None, **kwargs):
            keeps = {"labels": labels} if function is None else {"output_hidden_states": True}
            outputs = super().forward(*args, **keeps, **kwargs)
            if function is None or labels is None:
                return outputs
            return type(outputs)(**outputs, loss=function(self, outputs, labels))

    model.__class__ = Own
    return model


def stock_loss(model, outputs, labels):
    return model.loss_function(outputs.logits, labels, 257)


def with_tower(kind, text, tower):
    config = transformers.AutoConfig.for_model(kind, text_config=SIZES | text, vision_config=tower)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config)


def with_a_head_across_tokens():
    model = with_loss(lambda m, o, y: stock_loss(m, o, y) + o.hidden_states[1].std())
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.cumsum(1))
    return model


def qwen_with_experts():
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
    text = {"layer_types": ["full_attention"] * 2, "rope_parameters": rope}
    rope["mrope_section"] = [2, 1, 1]
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
    return with_tower("qwen3_5_moe", text | ROUTED | EXPERTS, tower | {"intermediate_size": 16})


#: For each, how it is built, how its terms are taken, and whether its head runs in chunks.
MODELS = {
    "inherited": (lambda: with_loss(None, "mixtral", **ROUTED), Terms.APART, True),
    "of hidden states": (
        lambda: with_loss(lambda m, o, y: stock_loss(m, o, y) + 9 * o.hidden_states[1].std()),
        Terms.APART,
        True,
    ),
    "only in training": (
        lambda: with_loss(lambda m, o, y: stock_loss(m, o, y) + m.training * o.logits.exp().mean()),
        Terms.APART,
        True,
    ),
    "own cross entropy": (
        lambda: with_loss(lambda m, o, y: mean_cross_entropy(o.logits, y)),
        Terms.NONE,
        True,
    ),
    "own cross entropy and a term": (
        lambda: with_loss(
            lambda m, o, y: mean_cross_entropy(o.logits, y) + o.hidden_states[1].std() / 9
        ),
        Terms.DIFFERENCE,
        True,
    ),
    "scaled": (lambda: with_loss(lambda m, o, y: 2 * stock_loss(m, o, y)), Terms.DIFFERENCE, False),
    "smoothed": (
        lambda: with_loss(lambda m, o, y: mean_cross_entropy(o.logits, y, label_smoothing=0.5)),
        Terms.DIFFERENCE,
        False,
    ),
    "no mean over tokens": (
        lambda: with_loss(lambda m, o, y: stock_loss(m, o, y) + o.logits.norm()),
        Terms.DIFFERENCE,
        False,
    ),
    "head across tokens": (with_a_head_across_tokens, Terms.DIFFERENCE, False),
    "gemma 3": (
        lambda: with_tower("gemma3", {}, TOWER | {"num_hidden_layers": 1}),
        Terms.APART,
        True,
    ),
    "qwen 3.5": (qwen_with_experts, Terms.APART, True),
}


def assert_same_step(engine, model, loss, plain, expected):
    expected.backward()
    optimizer = overspill.AdamW(model.parameters(), betas=(0.0, 0.9))
    optimizer.backward_and_step(loss)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        gradient = engine.full_state(ours, "exp_avg")["exp_avg"]
        wanted = torch.zeros_like(gradient) if theirs.grad is None else theirs.grad
        torch.testing.assert_close(gradient, wanted, rtol=1e-3, atol=2e-6)


def train_with_own_terms(names):
    for name in names:
        build, terms, in_chunks = MODELS[name]
        for chunk in (35, 1000):
            plain = build().train()
            loop.prepare(model := copy.deepcopy(plain))
            labels = IDS.index_fill(1, torch.arange(9), IGNORED)
            targets = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
            with overspill.offload(model, device="cpu", stage=3) as engine:
                form = loss_form(engine, model)
                assert (form.terms, form.body is not None) == (terms, in_chunks)
                loss = summed_loss(engine, model, IDS, targets, 257 * chunk) / 22
                expected = plain(input_ids=IDS, labels=labels, use_cache=False).loss
                assert_same_step(engine, model, loss, plain, expected)


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_its_gradient_are_the_models_own(name):
    train_with_own_terms([name])


def test_ranks_find_the_same_form():
    on_ranks(2, train_with_own_terms, ["inherited", "own cross entropy and a term"])


@pytest.mark.parametrize(("term", "found"), [(0, Terms.NONE), (1e-3, Terms.DIFFERENCE)])
def test_a_small_term_is_found_in_bf16(term, found):
    model = with_loss(
        lambda m, o, y: mean_cross_entropy(o.logits, y) + term * o.logits.exp().mean()
    )
    with overspill.offload(model.bfloat16(), device="cpu") as engine:
        assert loss_form(engine, model).terms is found


@pytest.mark.parametrize("term", [0, 1])
def test_a_model_that_does_not_shift_its_labels_learns_the_next_token(term):
    def unshifted(model, outputs, labels):
        loss = nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels)
        return loss + term * outputs.hidden_states[1].std()

    plain = with_loss(unshifted).train()
    inputs, targets = IDS[:, :-1], IDS[:, 1:]
    with overspill.offload(model := copy.deepcopy(plain), device="cpu") as engine:
        loss = summed_loss(engine, model, inputs, targets, 257 * 35) / targets.numel()
        assert_same_step(engine, model, loss, plain, plain(inputs, labels=targets).loss)


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("mixtral", {"output_router_logits": True}, "router_aux_loss_coef"),
        ("qwen2_moe", EXPERTS | {"num_experts_per_tok": 2}, "router_aux_loss_coef"),
        ("jetmoe", {"num_attention_heads": None, "head_dim": 8}, "aux_loss_coef"),
    ],
)
def test_router_loss_is_the_models_own_with_that_weight(kind, changes, name):
    changes = {key: value for key, value in changes.items() if value is not None}
    plain = model_of(kind, **changes | {"output_router_logits": True, name: 0.6}).train()
    loop.prepare(model := model_of(kind, **changes))
    batch = batch_of([[IDS[0].numpy()], [IDS[1, :13].numpy()]])
    labels = batch.inputs.masked_fill(~batch.real, IGNORED)
    with overspill.offload(model, device="cpu") as engine:
        add_router_loss(engine, model, 0.6)
        loss = summed_loss(engine, model, **vars(batch), chunk_logits=257 * 7) / batch.learned
        expected = plain(batch.inputs, attention_mask=batch.real, labels=labels).loss
        assert_same_step(engine, model, loss, plain, expected)


def test_a_model_that_takes_no_router_loss_gets_the_usual_one():
    plain = model_of("llama4_text", intermediate_size_mlp=8, num_local_experts=4).train()
    outputs = plain(IDS, labels=IDS, output_router_logits=True)
    chances = torch.cat(outputs.router_logits).softmax(1)
    shares = nn.functional.one_hot(chances.argmax(1), 4).float().mean(0)
    expected = outputs.loss + 0.6 * 4 * (shares * chances.mean(0)).sum()
    batch = batch_of([[row.numpy()] for row in IDS])
    with overspill.offload(model := copy.deepcopy(plain), device="cpu") as engine:
        add_router_loss(engine, model, 0.6)
        loss = summed_loss(engine, model, **vars(batch)) / batch.learned
        assert_same_step(engine, model, loss, plain, expected)


def test_the_flag_wins_over_the_config_and_leaves_it_alone(tiny, text, scratch):
    def first_loss(base, *flags):
        succeed(*job(base, text, scratch / "out"), "--steps", 1, "--overwrite", *flags)
        return metrics(scratch / "out")[0]["loss"]

    on = saved(tiny, scratch / "on", "mixtral", **ROUTED)
    off = saved(tiny, scratch / "off", "mixtral")
    assert first_loss(on, "--router-loss", 0) == first_loss(off)
    assert first_loss(on) == pytest.approx(first_loss(off, "--router-loss", 0.7), rel=1e-6)
    assert not transformers.AutoConfig.from_pretrained(scratch / "out/model").output_router_logits
    result = command(*job(tiny, text, scratch / "dense"), "--router-loss", 1)
    assert result.status == 2 and "no routers" in result.err
