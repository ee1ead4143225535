"""overspill's Accelerator, beside the stock one."""

import copy
import os
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import overspill
from integrations.trainers.test_trainer import launched
from library.parameters.test_units import experts
from processes import GPUS
from twins import (
    VOCABULARY,
    Stack,
    assert_same_bits,
    assert_same_moments,
    whole_state,
)

accelerate = pytest.importorskip("accelerate")
Accelerator = overspill.accelerate.Accelerator
ProjectConfiguration = accelerate.utils.ProjectConfiguration
AUTO = transformers.AutoModelForCausalLM
LR = 2e-3
CPU = {"cpu": not GPUS}


def rows(count):
    return torch.randint(VOCABULARY, (count, 9), generator=torch.Generator().manual_seed(0))


def prepared(accelerator, model, order="together"):
    """Five batches for each rank, so that windows of two end with a short one."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    loader = torch.utils.data.DataLoader(rows(10 * accelerator.num_processes), batch_size=2)
    parts = (model.train(), optimizer, scheduler, loader)
    if order == "together":
        return accelerator.prepare(*parts)
    if order == "model first":
        return [accelerator.prepare(part) for part in parts]
    return [accelerator.prepare(part) for part in parts[::-1]][::-1]


def run_epoch(accelerator, model, optimizer, scheduler, loader):
    """Returns the losses, norms and rates that it saw."""
    seen = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                seen.append(float(accelerator.clip_grad_norm_(model.parameters(), 0.5)))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        seen += [loss.item(), optimizer.param_groups[0]["lr"]]
    return seen


def assert_same_state(model, engine, twin, optimizer):
    state, pairs = whole_state(engine, model), dict(twin.named_parameters())
    for key in ("exp_avg", "exp_avg_sq"):
        expected = {name: optimizer.state[parameter][key] for name, parameter in pairs.items()}
        assert_same_moments(key, {name: state[name][key] for name in pairs}, expected)


def compare_loops(tiny, nvme, out):
    stock = accelerate.Accelerator(gradient_accumulation_steps=2, **CPU)
    twin = prepared(stock, AUTO.from_pretrained(tiny))
    expected = run_epoch(stock, *twin) + run_epoch(stock, *twin)
    stock.save_model(twin[0], out / "stock")
    for order in ("together", "model first", "model last"):
        ours = Accelerator(gradient_accumulation_steps=2, offload=nvme, **CPU)
        opened = overspill.from_pretrained(tiny)
        model, *rest = prepared(ours, opened, order)
        seen = run_epoch(ours, model, *rest) + run_epoch(ours, model, *rest)
        assert seen == pytest.approx(expected, rel=1e-4)
        assert model is opened is ours.unwrap_model(model)
        assert ours.engine.stats()["steps"] == 6 and ours.engine.stats()["nvme_read_bytes"] > 0
        assert_same_state(model, ours.engine, stock.unwrap_model(twin[0]), twin[1])

    def assert_close(weights, others):
        torch.testing.assert_close(dict(weights), others, rtol=0, atol=LR / 2, check_device=False)

    whole = ours.get_state_dict(model)
    assert_close(whole, dict(stock.get_state_dict(twin[0])))
    assert whole["lm_head.weight"] is whole["model.embed_tokens.weight"]
    ours.save_model(model, out / "one")
    assert_close(
        *(
            safetensors.torch.load_file(out / name / "model.safetensors")
            for name in ("one", "stock")
        )
    )
    ours.save_model(model, out / "many", max_shard_size="20KB")
    assert len(list(out.glob("many/*.safetensors"))) > 2
    assert_same_bits(dict(AUTO.from_pretrained(out / "many").state_dict()), dict(whole))
    ours.save_model(model, out / "pickled", safe_serialization=False)
    ours.wait_for_everyone()
    assert_same_bits(dict(torch.load(out / "pickled/pytorch_model.bin")), dict(whole))


@pytest.mark.parametrize("ranks", [1, 2])
def test_reproduces_the_stock_loop_and_its_saved_model(ranks, tiny, nvme, scratch):
    launched(ranks, compare_loops, tiny, nvme, scratch)


def train_split_experts(nvme, out):
    stock, twin = accelerate.Accelerator(**CPU), experts()
    twin.save_pretrained(out / "base")
    expected = run_epoch(stock, *prepared(stock, twin))
    ours = Accelerator(offload=nvme | {"device_memory": "5MB"}, **CPU)
    model, *rest = prepared(ours, overspill.from_pretrained(out / "base"))
    assert len(model.model.layers[0].mlp.experts.groups) == 16
    assert run_epoch(ours, model, *rest) == pytest.approx(expected, rel=1e-4)
    ours.save_model(model, out)
    whole = dict(ours.get_state_dict(model))
    assert whole.keys() == twin.state_dict().keys()
    assert_same_bits(safetensors.torch.load_file(out / "model.safetensors"), whole)
    assert_same_bits(dict(AUTO.from_pretrained(out).state_dict()), whole)


def test_experts_that_prepare_splits_are_trained_and_saved_whole(nvme, scratch):
    launched(1, train_split_experts, nvme, scratch)


def compile_by_blocks(tiny, nvme):
    stock = accelerate.Accelerator(**CPU)
    expected = run_epoch(stock, *prepared(stock, AUTO.from_pretrained(tiny)))
    accelerate.state.AcceleratorState._reset_state()
    plugin = accelerate.utils.TorchDynamoPlugin(backend="eager", fullgraph=True)
    ours = Accelerator(dynamo_plugin=plugin, offload=nvme, **CPU)
    opened, counters = overspill.from_pretrained(tiny), torch._dynamo.utils.counters
    model, *rest = prepared(ours, opened)
    assert run_epoch(ours, model, *rest) == pytest.approx(expected, rel=1e-4)
    assert model is opened and 1 <= counters["stats"]["unique_graphs"] <= len(model.model.layers)


def test_dynamo_settings_make_a_graph_of_each_block(tiny, nvme):
    launched(1, compile_by_blocks, tiny, nvme)


def compare_under_autocast(tiny, nvme):
    def train(accelerator, model):
        dtypes = set()
        model.lm_head.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
        seen = run_epoch(accelerator, *prepared(accelerator, model))
        assert dtypes == {torch.bfloat16}
        return seen

    options = {"mixed_precision": "bf16", **CPU}
    expected = train(accelerate.Accelerator(**options), AUTO.from_pretrained(tiny))
    ours, model = Accelerator(offload=nvme, **options), overspill.from_pretrained(tiny)
    assert train(ours, model) == pytest.approx(expected, rel=1e-3)
    ids = rows(1).to(ours.device)
    logits = model(ids).logits
    assert logits.dtype == torch.float32
    twin = copy.deepcopy(model)
    assert twin(ids).logits.equal(logits)
    nn.init.zeros_(twin.lm_head.weight)
    assert not twin(ids).logits.any()
    in_fp32 = ours.unwrap_model(model, keep_fp32_wrapper=False)(ids).logits
    assert not in_fp32.equal(logits) and torch.allclose(in_fp32, logits, atol=0.05)


def test_mixed_precision_is_the_stock_one_and_a_copy_runs_its_own_weights(tiny, nvme):
    launched(1, compare_under_autocast, tiny, nvme)


class Counter:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def resume(tiny, nvme, out):
    def start(**settings):
        project = ProjectConfiguration(out, automatic_checkpoint_naming=True, total_limit=2)
        options = {"project_config": project, "gradient_accumulation_steps": 2, **CPU}
        accelerator, counter = Accelerator(offload=nvme | settings, **options), Counter()
        accelerator.register_for_checkpointing(counter)
        model = overspill.from_pretrained(tiny, attention_dropout=0.2)
        return accelerator, counter, prepared(accelerator, model)

    def save_hook(models, weights, folder):
        assert models == [parts[0]] and weights.pop().keys() >= {"lm_head.weight"}
        saved.append(os.path.basename(folder))

    saved, loaded = [], []
    whole, counter, parts = start(stage=2, weights="device")
    whole.register_save_state_pre_hook(save_hook)
    for counter.value in range(3):
        seen = run_epoch(whole, *parts)
        whole.save_state()
    whole.wait_for_everyone()
    assert saved == [f"checkpoint_{number}" for number in range(3)]
    assert sorted(os.listdir(out / "checkpoints")) == saved[1:]
    whole.wait_for_everyone()
    if whole.is_main_process:
        (out / "checkpoints/checkpoint_2/complete").unlink()  # As if it had been killed there.
    whole.wait_for_everyone()

    resumed, counter, again = start(weights="device")
    resumed.register_load_state_pre_hook(lambda models, _: loaded.append(models.pop()))
    with pytest.raises(overspill.CheckpointError, match="cut short"):
        resumed.load_state(out / "checkpoints/checkpoint_2")
    resumed.load_state()
    assert (counter.value, loaded, resumed.engine.plan.stage) == (1, [again[0]], 2)
    assert run_epoch(resumed, *again) == seen
    assert_same_bits(whole_state(resumed.engine, again[0]), whole_state(whole.engine, parts[0]))


def resume_alone(tiny, folder):
    accelerator = Accelerator(**CPU)
    accelerator.register_for_checkpointing(Counter())
    model, optimizer, *_ = prepared(accelerator, overspill.from_pretrained(tiny))
    accelerator.load_state(folder)
    assert accelerator.engine.full_state(model.lm_head.weight, "step")["step"] == 6
    assert optimizer.param_groups[0]["lr"] <= LR / 8


@pytest.mark.parametrize("ranks", [1, 2])
def test_resumes_from_the_last_complete_state_to_the_same_bits(ranks, tiny, nvme, scratch):
    launched(ranks, resume, tiny, nvme, scratch)
    launched(1, resume_alone, tiny, scratch / "checkpoints/checkpoint_1")


def fail_to_save(out):
    project = ProjectConfiguration(out, automatic_checkpoint_naming=True, total_limit=1)
    accelerator, model = Accelerator(project_config=project, **CPU), Stack()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    first = accelerator.save_state()
    accelerator.backward(model())
    with pytest.raises(overspill.UsageError, match="gradients"):
        accelerator.save_state()
    optimizer.step()
    accelerator.load_state(first)
    assert accelerator.engine.full_state(model.blocks[0].weight)["step"] == 0
    project.iteration = 0
    with pytest.raises(overspill.CheckpointError, match="exists already"):
        accelerator.save_state()
    project.automatic_checkpoint_naming = False
    accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        accelerator.save_state(first)
    accelerator.load_state(first)


def test_a_save_that_is_refused_or_fails_loses_nothing(scratch):
    launched(1, fail_to_save, scratch)


def fail_to_save_the_second(out):
    accelerator, models = Accelerator(**CPU), [Stack(), Stack()]
    accelerator.prepare(*models, *(torch.optim.AdamW(model.parameters()) for model in models))
    accelerator.save_state(out)
    accelerator.backward(models[1]())
    with pytest.raises(overspill.UsageError, match=r"engines\[1\] holds gradients"):
        accelerator.save_state(out)
    models[1].zero_grad()
    accelerator.load_state(out)


def test_a_save_that_a_later_engine_refuses_leaves_the_folder_whole(scratch):
    launched(1, fail_to_save_the_second, scratch)


def train_several_models(nvme, out):
    """Two models share an optimizer, one has its own, one is frozen, and a scale is in none."""

    def start(accelerator):
        models = [Stack(blocks) for blocks in (2, 3, 4)]
        scale = nn.Parameter(torch.tensor(1.0, device=accelerator.device))
        sets = [[*models[0].parameters(), *models[1].parameters()], [*models[2].parameters()]]
        optimizers = [torch.optim.AdamW(each, lr=LR) for each in sets]
        optimizers.append(torch.optim.SGD([scale], lr=LR, momentum=0.9))
        *models, first, second, third = accelerator.prepare(*models, *optimizers)
        frozen = accelerator.prepare_model(Stack(), evaluation_mode=True)

        def step(number):
            torch.manual_seed(8 * number + accelerator.process_index)
            with accelerator.no_sync(models[0]):
                accelerator.backward(models[0]())
            with torch.no_grad():
                target = frozen()
            loss = (sum(model() for model in models) - target).square() + scale.square()
            accelerator.backward(loss)
            norm = accelerator.clip_grad_norm_([*sets[0], *sets[1], scale], 0.1)
            for optimizer in (first, second, third):
                optimizer.step()
                optimizer.zero_grad()
            return loss.item(), float(norm), scale.item()

        return step, models, second, scale

    stock = accelerate.Accelerator(**CPU)
    step, twins, optimizer, _ = start(stock)
    expected = [pytest.approx(step(number), rel=1e-4) for number in range(3)]
    ours = Accelerator(offload=nvme, **CPU)
    step, models, _, scale = start(ours)
    assert [step(number) for number in range(3)] == expected
    assert [engine.plan.trainable_parameters > 0 for engine in ours.engines] == [True, True, False]
    assert ours.engines[2].stats()["nvme_read_bytes"] > 0
    assert_same_state(models[2], ours.engines[1], stock.unwrap_model(twins[2]), optimizer)
    ours.save_model(models[1], out / "second")
    saved = safetensors.torch.load_file(out / "second/model.safetensors")
    assert_same_bits(saved, dict(ours.get_state_dict(models[1])))
    ours.save_state(out / "state")
    value, later = scale.item(), [step(3), step(4)]
    ours.load_state(out / "state")
    scale.data.fill_(value)  # It is in no model, so only its momentum was saved.
    assert [step(3), step(4)] == later


@pytest.mark.parametrize("ranks", [1, 2])
def test_several_models_and_optimizers_match_the_stock_class(ranks, nvme, scratch):
    launched(ranks, train_several_models, nvme, scratch)


def generate_unevenly(tiny, nvme):
    if not GPUS:
        with pytest.raises(
            overspill.ConfigError, match=r"2 ranks and accelerate sees one.*cpu=True"
        ):
            Accelerator()
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(offload=nvme | {"timeout": 20}, **CPU)
    frozen = accelerator.prepare(overspill.from_pretrained(tiny).requires_grad_(False))
    model = accelerator.prepare(overspill.from_pretrained(tiny))
    prompt, count = rows(1).to(accelerator.device), 2 + 3 * accelerator.process_index

    def generate(model):
        return model.generate(prompt, min_new_tokens=count, max_new_tokens=count)

    length = torch.tensor([generate(model).shape[1]], device=accelerator.device)
    assert accelerator.gather(length).tolist() == [11, 14]
    ids = generate(model)
    assert_same_bits(frozen.model(ids).last_hidden_state, model.model(ids).last_hidden_state)
    assert_same_bits(generate(frozen), ids)
    loss = model(ids, labels=ids).loss
    accelerator.backward(loss + frozen(ids, labels=ids).loss)
    if accelerator.is_main_process:
        assert_same_bits(generate(model), ids)
    accelerator.wait_for_everyone()


def test_two_ranks_may_generate_unevenly_before_a_gather_or_another_model(tiny, nvme):
    launched(2, generate_unevenly, tiny, nvme)


def pass_unevenly(out):
    accelerator = Accelerator(offload={"stage": 3, "weights": "host", "timeout": 20}, **CPU)
    loader = torch.utils.data.DataLoader(rows(4), shuffle=True)
    *models, loader = accelerator.prepare(Stack(), Stack().requires_grad_(False), loader)
    trained, frozen = models

    @torch.no_grad()
    def run(*by_rank):
        for model in by_rank[accelerator.process_index]:
            torch.manual_seed(0)
            assert float(model()) == expected

    twin = Stack().to(accelerator.device)
    torch.manual_seed(0)
    expected = twin().item()
    for call in (
        lambda: list(loader),
        lambda: accelerator.save_state(out),
        lambda: accelerator.load_state(out),
        lambda: accelerator.save_model(trained, out / "model"),
        lambda: accelerator.get_state_dict(trained),
    ):
        run([frozen], [frozen] * 3)
        call()
    for by_rank in (([trained, frozen, trained], []), ([frozen, trained], [trained, frozen])):
        run(*by_rank)
        accelerator.wait_for_everyone()


def test_uneven_passes_may_come_before_an_epoch_a_save_or_other_ranks_models(scratch):
    launched(2, pass_unevenly, scratch)


def pass_unevenly_between_dispatched_batches():
    accelerator = Accelerator(
        offload={"stage": 3, "weights": "host", "timeout": 20},
        dataloader_config=accelerate.DataLoaderConfiguration(dispatch_batches=True),
        **CPU,
    )
    model, loader = accelerator.prepare(Stack(), torch.utils.data.DataLoader(rows(8)))
    seen = []
    for batch in loader:
        seen.append(batch.cpu())
        with torch.no_grad():
            for _ in range(1 + 2 * accelerator.process_index):
                model()
    assert_same_bits(torch.cat(seen), rows(8)[accelerator.process_index :: 2])


def test_uneven_passes_may_come_between_dispatched_batches():
    launched(2, pass_unevenly_between_dispatched_batches)


def train_in_two_phases():
    def run(accelerator):
        model = accelerator.prepare(Stack())
        for scale in (1000, 1):
            optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=LR))
            for _ in range(2):
                accelerator.backward(model() * scale)
                optimizer.step()
                optimizer.zero_grad()
        return [weight.detach().clone() for weight in model.parameters()]

    ours, stock = run(Accelerator(**CPU)), run(accelerate.Accelerator(**CPU))
    torch.testing.assert_close(ours, stock, rtol=0, atol=LR / 50)


def test_an_optimizer_that_is_prepared_later_starts_from_zero():
    launched(1, train_in_two_phases)


def ask_for_what_cannot_work():
    def refused(message):
        return pytest.raises((overspill.ConfigError, overspill.UsageError), match=message)

    for options, message in (
        ({"mixed_precision": "fp16"}, "bf16"),
        ({"fsdp_plugin": object()}, "fsdp_plugin"),
        ({"deepspeed_plugin": object()}, "deepspeed_plugin"),
    ):
        with refused(message):
            Accelerator(**options, **CPU)
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"), refused("accelerate launch"):
        Accelerator(**CPU)
    accelerator, model = Accelerator(**CPU), Stack()
    with refused("prepare"):
        _ = accelerator.engine
    other = Stack()
    with refused("all parameters at once"):
        Accelerator(**CPU).prepare(other, torch.optim.LBFGS(other.parameters()))
    by_hand = Stack()
    with overspill.offload(by_hand), refused("offload={settings}"):
        accelerator.prepare(by_hand)

    original, steps = torch.optim.AdamW(model.parameters()), []
    original.register_step_post_hook(lambda *_: steps.append(1))
    scheduler = torch.optim.lr_scheduler.StepLR(original, 1)
    model, optimizer, scheduler = accelerator.prepare(model, original, scheduler)
    accelerator.backward(model())
    optimizer.step()
    assert steps == [1] and not accelerator.optimizer_step_was_skipped

    optimizer.zero_grad()
    accelerator.backward(model() * torch.inf)
    optimizer.step()
    scheduler.step()
    assert accelerator.optimizer_step_was_skipped and scheduler.get_last_lr() == [1e-3]


def test_what_cannot_work_is_refused_with_the_remedy():
    launched(1, ask_for_what_cannot_work)


def free_memory():
    accelerator = Accelerator(**CPU)
    model = accelerator.prepare(Stack())
    engine = accelerator.engine
    accelerator.free_memory()
    assert accelerator.engines == []
    assert accelerator.prepare(model) is model and accelerator.engine is engine


def test_a_model_keeps_its_engine_when_it_is_prepared_again():
    launched(1, free_memory)


@pytest.mark.parametrize("module", ["_trainers.meetings", "_integrations.trainers.barriers"])
def test_the_hook_that_stored_copies_of_a_model_name_can_be_unpickled(module):
    model = nn.Linear(2, 3)
    model.register_forward_pre_hook(
        pickle.loads(f"coverspill.{module}\n_before_forward\n.".encode())
    )
    assert model(torch.ones(2)).shape == (3,)


def test_an_optimizer_that_is_prepared_again_keeps_its_moments():
    accelerator, model = Accelerator(**CPU), Stack()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        accelerator.free_memory()
        _, stepper = accelerator.prepare(model, optimizer)
        accelerator.backward(model())
        stepper.step()
        stepper.zero_grad()
    assert all(state["step"] == 2 for state in whole_state(accelerator.engine, model).values())
