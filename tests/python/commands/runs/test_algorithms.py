"""`--algorithm` in `train` and `plan`."""

import copy
import json

import pytest
import torch
import transformers

import overspill
from commands.runs.test_train_command import metrics, run_as_ranks
from overspill._commands.steps.groups import parameter_groups
from overspill._commands.steps.optimizers import optimizer_for
from places import ROOT
from processes import succeed
from twins import language_loss, relative_error


def experts(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "moe_intermediate_size": 24, "num_experts": 4} | changes
    config = transformers.Qwen3MoeConfig(
        vocab_size=257,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        num_hidden_layers=1,
        num_experts_per_tok=4,
        **sizes,
    )
    return transformers.Qwen3MoeForCausalLM(config)


def test_muon_updates_each_matrix_and_each_expert_as_pytorchs_does():
    model = experts()
    twin = copy.deepcopy(model)
    with overspill.offload(model, algorithm="muon") as engine:
        ours = optimizer_for(engine, "muon", parameter_groups(model), 1e-2, weight_decay=0)
        start = [p.detach().clone() for p in twin.to(engine.device).parameters()]
        stacks = dict.fromkeys(p for p in twin.model.layers.parameters() if p.dim() > 1)
        assert any(stack.dim() == 3 for stack in stacks)
        matrices = [m for stack in stacks for m in stack.data.view(-1, *stack.shape[-2:])]
        muon = torch.optim.Muon(matrices, 1e-2, weight_decay=0, adjust_lr_fn="match_rms_adamw")
        rest = [p for p in twin.parameters() if p not in stacks]
        adamw = torch.optim.AdamW(rest, 1e-2, weight_decay=0)
        for _ in range(2):
            language_loss(model).backward()
            for parameter, given in zip(twin.parameters(), model.parameters(), strict=True):
                parameter.grad = given.grad.clone()
            gradients = (g for stack in stacks for g in stack.grad.view(-1, *stack.shape[-2:]))
            for matrix, gradient in zip(matrices, gradients, strict=True):
                matrix.grad = gradient
            for optimizer in (ours, muon, adamw):
                optimizer.step()
        for weight, expected, old in zip(model.parameters(), twin.parameters(), start, strict=True):
            assert relative_error([weight - old], [expected - old]) < 1e-3


def test_muon_goes_on_from_split_experts_and_stock_calls_refuse_them(scratch):
    def start(**settings):
        model = experts(hidden_size=128, moe_intermediate_size=256, num_experts=32)
        engine = overspill.offload(model, algorithm="muon", **settings)
        return model, engine, optimizer_for(engine, "muon", parameter_groups(model), 1e-2)

    def train(model, optimizer):
        torch.manual_seed(1)
        for _ in range(2):
            optimizer.backward_and_step(loss := language_loss(model))
        return loss

    split, engine, optimizer = start(device_memory="30MB")
    with pytest.raises(overspill.ConfigError, match="stack of experts"):
        engine.adopt(torch.optim.Adafactor(split.parameters()))
    with pytest.raises(overspill.UsageError, match=r"split.*Engine\.export"):
        split.save_pretrained(scratch / "model")
    train(split, optimizer)
    engine.save(scratch / "checkpoint")
    whole, other_engine, other_optimizer = start()
    other_engine.load(scratch / "checkpoint")
    losses = train(whole, other_optimizer), train(split, optimizer)
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("count", "algorithm", "max_norm"),
    [(2, "muon", 1), (1, "muon", 0), (1, "sgd", 0)],
    ids=["muon-2ranks", "muon-unclipped", "sgd"],
)
def test_a_resumed_run_keeps_its_algorithm_and_its_bits(count, algorithm, max_norm, train, scratch):
    flags = "--algorithm", algorithm, "--max-grad-norm", max_norm, "--lr", 1e-2, "--accumulate", 2
    run_as_ranks(count, train(*flags, "--steps", 4, out="whole"), scratch)
    run_as_ranks(count, train(*flags, "--steps", 2, "--save-every", 2), scratch)
    run_as_ranks(count, train("--steps", 4, "--resume"), scratch)
    whole, resumed = ([row["loss"] for row in metrics(scratch / out)] for out in ("whole", "out"))
    assert resumed == whole and whole[-1] < whole[0]


def test_the_plan_has_muons_state_and_time():
    def plan(algorithm):
        words = "--model", ROOT / "models/llama-382m", "--machine", ROOT / "machines/4x4090.json"
        return json.loads(succeed("plan", *words, "--algorithm", algorithm, "--json").out)

    adamw, muon = plan("adamw"), plan("muon")
    assert muon["checkpoint_bytes"] < 0.7 * adamw["checkpoint_bytes"]
    assert muon["step_seconds"] > 1.1 * adamw["step_seconds"]
