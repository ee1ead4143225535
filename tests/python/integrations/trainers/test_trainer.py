"""transformers' and TRL's trainers, beside the stock ones."""

import logging
import math
import multiprocessing
import os
import sys
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import transformers

import overspill
from overspill._integrations.trainers import trl as trl_models
from overspill._library.checkpoints import save_and_load as checkpoints
from overspill.transformers import Trainer, TrainerMixin
from processes import GPUS, free_port, in_processes
from twins import assert_same_bits, llama, whole_state

AUTO = transformers.AutoModelForCausalLM
SENTENCES = [line.strip() for line in topics["types"].splitlines() if len(line) > 30][:22]


def under_a_launcher(port, body, *args):
    if os.environ["WORLD_SIZE"] != "1":
        os.environ.update(
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"],
        )
    else:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    body(*args)


def launched(ranks, body, *args):
    """In processes of their own, since accelerate keeps global state."""
    in_processes(ranks, under_a_launcher, free_port(), body, *args)


def arguments(out, kind=transformers.TrainingArguments, **changes):
    options = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "learning_rate": 2e-3,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "weight_decay": 0.5,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": not GPUS,
        "bf16": False,
    }
    return kind(str(out), **options | changes)


def plain_job(tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    rows = [tokenizer(sentence) for sentence in SENTENCES]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return {"train_dataset": rows, "eval_dataset": rows[:5], "data_collator": collator}


def assert_same_history(ours, stock):
    assert len(ours.state.log_history) == len(stock.state.log_history) > 6
    for entry, expected in zip(ours.state.log_history, stock.state.log_history, strict=True):
        assert entry.keys() == expected.keys()
        for key in entry.keys() & {"loss", "eval_loss", "learning_rate", "grad_norm", "train_loss"}:
            assert entry[key] == pytest.approx(
                expected[key], rel=1e-3 if key == "grad_norm" else 1e-4
            ), key


def assert_saves_the_same(ours, stock, out):
    ours.save_model(out)
    assert {"training_args.bin", "tokenizer.json"} <= set(os.listdir(out)) or ours.engine.rank > 0
    expected = {key: value.cpu() for key, value in stock.model.state_dict().items()}
    torch.testing.assert_close(AUTO.from_pretrained(out).state_dict(), expected, rtol=0, atol=1e-3)


def compare_trainers(tiny, nvme, out):
    # With the method that this process inherits, every worker would import PyTorch again.
    multiprocessing.set_start_method("fork", force=True)
    for changes in ({}, {"max_grad_norm": 0, "optim": "adamw_torch", "dataloader_num_workers": 1}):
        stock = transformers.Trainer(
            AUTO.from_pretrained(tiny), arguments(out, **changes), **plain_job(tiny)
        )
        stock.train()
        ours = Trainer(
            overspill.from_pretrained(tiny),
            arguments(out, **changes),
            **plain_job(tiny),
            offload=nvme,
        )
        ours.train()
        assert ours.engine.stats()["steps"] == 6
        assert ours.engine.world_size == stock.args.world_size
        assert_same_history(ours, stock)
        assert_saves_the_same(ours, stock, out / "saved")


@pytest.mark.parametrize("ranks", [1, 2])
def test_reproduces_the_stock_trainer(ranks, tiny, nvme, scratch):
    launched(ranks, compare_trainers, tiny, nvme, scratch)


def train_twice(tiny, out):
    def run(trainer):
        trainer.train()
        trainer.train()
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.train()
        return trainer

    stock = run(transformers.Trainer(AUTO.from_pretrained(tiny), arguments(out), **plain_job(tiny)))
    ours = run(Trainer(overspill.from_pretrained(tiny), arguments(out), **plain_job(tiny)))
    assert_same_history(ours, stock)


def test_a_second_train_keeps_or_drops_the_moments_as_the_stock_one_does(tiny, scratch):
    launched(1, train_twice, tiny, scratch)


def compare_under_autocast(tiny, nvme, out):
    def train(trainer_class, model, **more):
        dtypes = set()
        model.lm_head.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
        trainer = trainer_class(model, arguments(out, bf16=True), **plain_job(tiny), **more)
        trainer.train()
        assert dtypes == {torch.bfloat16}
        return trainer

    stock = train(transformers.Trainer, AUTO.from_pretrained(tiny))
    ours = train(Trainer, overspill.from_pretrained(tiny), offload=nvme)
    assert_same_history(ours, stock)


def test_reproduces_the_stock_trainer_under_bf16_autocast(tiny, nvme, scratch):
    launched(1, compare_under_autocast, tiny, nvme, scratch)


def compare_trl(tiny, nvme, out):
    import datasets
    import trl

    texts = datasets.Dataset.from_dict({"text": SENTENCES})
    pairs = datasets.Dataset.from_list(
        [{"prompt": s[:9], "chosen": s[9:], "rejected": s[:8:-1]} for s in SENTENCES]
    )
    for base, kind, data in (
        (trl.SFTTrainer, trl.SFTConfig, texts),
        (trl.DPOTrainer, trl.DPOConfig, pairs),
    ):
        job = {"train_dataset": data, "eval_dataset": data.select(range(4))}
        stock = base(AUTO.from_pretrained(tiny), args=arguments(out, kind), **job)
        stock.train()
        ours = type("Ours", (TrainerMixin, base), {})(
            str(tiny), args=arguments(out, kind), **job, offload=nvme
        )
        ours.train()
        assert_same_history(ours, stock)
        assert_saves_the_same(ours, stock, out / "saved")
    assert ours.state.log_history[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert ours.reference_engine.plan.trainable_parameters == 0
    assert ours.reference_engine.stats()["nvme_read_bytes"] > 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_trl_trainers_through_the_mixin(ranks, tiny, nvme, scratch):
    pytest.importorskip("trl")
    launched(ranks, compare_trl, tiny, nvme, scratch)


def distil(tiny, nvme, out):
    import datasets
    import trl
    from trl.experimental import gkd

    teacher = out / f"teacher{os.environ.get('RANK')}"
    llama(hidden_size=24, num_hidden_layers=3, eos_token_id=256).save_pretrained(teacher)
    turns = [
        [{"role": "user", "content": s[:9]}, {"role": "assistant", "content": s[9:]}]
        for s in SENTENCES
    ]
    prompts = {"prompt": [each[:1] for each in turns]}
    for base, kind, data, more in (
        (trl.DistillationTrainer, trl.DistillationConfig, prompts, {"max_completion_length": 3}),
        (gkd.GKDTrainer, gkd.GKDConfig, {"messages": turns}, {"lmbda": 0.0}),
    ):
        more |= {"max_steps": 2, "warmup_steps": 0, "eval_strategy": "no"}

        def train(trainer_class, kind=kind, data=data, more=more, **offload):
            trainer = trainer_class(
                model=str(tiny),
                teacher_model=str(teacher),
                args=arguments(out, kind, gradient_accumulation_steps=1, **more),
                train_dataset=datasets.Dataset.from_dict(data),
                processing_class=transformers.AutoTokenizer.from_pretrained(tiny),
                **offload,
            )
            trainer.train()
            history = trainer.state.log_history[:2]
            return trainer, [entry[key] for entry in history for key in ("loss", "grad_norm")]

        _, expected = train(base)
        with mock.patch.object(trl_models, "from_pretrained", wraps=overspill.from_pretrained) as f:
            ours, seen = train(type("Ours", (TrainerMixin, base), {}), offload=nvme)
        assert [call.args[0] for call in f.call_args_list] == [str(tiny), str(teacher)]
        assert seen == pytest.approx(expected, rel=1e-3) and min(seen) > 0
        assert ours.frozen_engines == [ours.reference_engine]
        assert ours.reference_engine.plan.trainable_parameters == 0
        assert ours.reference_engine.stats()["nvme_read_bytes"] > 0


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_trl_teachers_are_opened_lazily_and_offloaded(ranks, tiny, nvme, scratch):
    pytest.importorskip("trl.experimental.gkd")
    launched(ranks, distil, tiny, nvme, scratch)


def merge_and_save(tiny, nvme, out):
    import peft

    lora = peft.LoraConfig(r=4, target_modules="all-linear")
    model = peft.get_peft_model(overspill.from_pretrained(tiny), lora)
    args = arguments(out, max_steps=2, warmup_steps=0, eval_strategy="no", learning_rate=0.05)
    trainer = Trainer(model, args, **plain_job(tiny), offload=nvme)
    trainer.train()
    trainer.save_model()  # The merged model must replace this adapter.
    ids = torch.arange(9)[None]
    expected = model.eval()(ids.to(trainer.engine.device)).logits.cpu()
    assert not torch.allclose(AUTO.from_pretrained(tiny)(ids).logits, expected, atol=1e-2)
    trainer.model = model.merge_and_unload()
    trainer.save_model()
    assert not (out / "adapter_config.json").exists()
    torch.testing.assert_close(AUTO.from_pretrained(out)(ids).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_save_model_holds_the_merged_model(ranks, tiny, nvme, scratch):
    launched(ranks, merge_and_save, tiny, nvme, scratch)


def compile_in_the_trainer(tiny, nvme, out):
    def train(**more):
        args = arguments(out, max_steps=2, eval_strategy="no", gradient_checkpointing=True, **more)
        trainer = Trainer(overspill.from_pretrained(tiny), args, **plain_job(tiny), offload=nvme)
        trainer.train()
        return [entry["grad_norm"] for entry in trainer.state.log_history[:2]]

    expected, counters = train(), torch._dynamo.utils.counters
    assert train(torch_compile_backend="aot_eager") == pytest.approx(expected, rel=1e-4)
    assert counters["stats"]["unique_graphs"] > 0 and not counters["graph_break"]


def test_torch_compile_compiles_whole_blocks_under_checkpointing(tiny, nvme, scratch):
    launched(1, compile_in_the_trainer, tiny, nvme, scratch)


def bring_an_optimizer(tiny, out):
    trainers = []
    for trainer_class in (transformers.Trainer, Trainer):
        model = AUTO.from_pretrained(tiny)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)
        trainers.append(
            trainer_class(
                model, arguments(out), **plain_job(tiny), optimizers=(optimizer, scheduler)
            )
        )
        trainers[-1].train()
    assert_same_history(*trainers)
    trainers = [
        kind(AUTO.from_pretrained(tiny), arguments(out, optim="adafactor"), **plain_job(tiny))
        for kind in (transformers.Trainer, Trainer)
    ]
    for trainer in trainers:
        trainer.train()
    assert_same_history(*trainers)


def test_a_users_optimizer_and_that_of_optim_are_adopted(tiny, scratch):
    launched(1, bring_an_optimizer, tiny, scratch)


def choose_an_8_bit_adamw(tiny, out):
    sys.modules.update(bitsandbytes=None, torchao=None)  # Importing either would now fail.

    def train(optim, **settings):
        args = arguments(out, optim=optim, max_steps=2, eval_strategy="no", warmup_steps=0)
        model = overspill.from_pretrained(tiny)
        with mock.patch.object(logging.getLogger("overspill"), "warning") as warned:
            trainer = Trainer(model, args, **plain_job(tiny), offload=settings)
        trainer.train()
        assert trainer.args.optim == optim
        said = [call.args[0] % call.args[1:] for call in warned.call_args_list]
        return whole_state(trainer.engine, model), any(f"'{optim}' selects" in s for s in said)

    exact, compact = (train("adamw_torch", moments=kind)[0] for kind in ("fp32", "int8"))
    with pytest.raises(AssertionError):
        assert_same_bits(compact, exact)
    for name in ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"):
        assert_same_bits(train(name), (compact, True))
    assert_same_bits(train("adamw_8bit", moments="int8"), (compact, True))
    assert_same_bits(train("paged_adamw_32bit"), (exact, False))
    with pytest.raises(overspill.ConfigError, match=r"adamw_8bit.*moments=fp32"):
        train("adamw_8bit", moments="fp32")


def test_the_8_bit_adamws_select_int8_moments(tiny, scratch):
    launched(1, choose_an_8_bit_adamw, tiny, scratch)


def move_the_activations(tiny, out):
    def train(home):
        args = arguments(out, gradient_checkpointing=True, max_steps=2)
        settings = {"activations": home, "nvme_dirs": [out]}
        trainer = Trainer(
            overspill.from_pretrained(tiny), args, **plain_job(tiny), offload=settings
        )
        trainer.train()
        assert (trainer.engine.stats()["nvme_written_bytes"] > 0) == (home == "nvme")
        return whole_state(trainer.engine, trainer.model)

    assert_same_bits(train("nvme"), train("device"))


def test_the_trainer_moves_activations_of_batches_that_differ_in_length(tiny, scratch):
    launched(1, move_the_activations, tiny, scratch)


def resume_trainer(tiny, nvme, out):
    def trainer():
        model = overspill.from_pretrained(tiny, attention_dropout=0.2)
        saving = {"save_strategy": "steps", "save_steps": 3, "load_best_model_at_end": True}
        return Trainer(model, arguments(out, **saving), **plain_job(tiny), offload=nvme)

    whole = trainer()
    whole.train()
    if whole.engine.rank == 0:
        (out / "checkpoint-6/trainer_state.json").unlink()  # As if it had been killed there.
    whole.accelerator.wait_for_everyone()
    resumed = trainer()
    resumed.train(resume_from_checkpoint=True)
    assert resumed.engine.stats()["steps"] == 3
    assert_same_bits(*(whole_state(each.engine, each.model) for each in (resumed, whole)))


@pytest.mark.parametrize("ranks", [1, 2])
def test_resumes_from_the_last_complete_checkpoint_to_the_same_bits(ranks, tiny, nvme, scratch):
    launched(ranks, resume_trainer, tiny, nvme, scratch)


def resume_at_the_saved_stage(tiny, out):
    def trainer(**settings):
        saving = {"save_strategy": "steps", "save_steps": 3}
        return Trainer(
            overspill.from_pretrained(tiny),
            arguments(out, **saving),
            **plain_job(tiny),
            offload=settings,
        )

    def pack_as_release_0_1(value, name, pack=checkpoints.pack):
        return pack({key: item for key, item in value.items() if key != "stage"}, name)

    # That release took the lowest stage that fits, which with the optimizer in RAM is 1.
    for stage, pack in ((2, checkpoints.pack), (1, pack_as_release_0_1)):
        whole = trainer(stage=stage, optimizer="host")
        with mock.patch.object(checkpoints, "pack", pack):
            whole.train()
        whole.accelerator.wait_for_everyone()
        resumed = trainer(optimizer="host")
        resumed.train(resume_from_checkpoint=str(out / "checkpoint-3"))
        assert (resumed.engine.plan.stage, resumed.engine.stats()["steps"]) == (stage, 3)
        assert_same_bits(*(whole_state(each.engine, each.model) for each in (resumed, whole)))


def test_a_resumed_trainer_keeps_its_stage_on_two_ranks(tiny, scratch):
    launched(2, resume_at_the_saved_stage, tiny, scratch)


def resume_tied_adapters(tiny, out):
    import peft

    def train(resume=None, **settings):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=4, target_modules=["embed_tokens"], ensure_weight_tying=True)
        base = AUTO.from_config(transformers.AutoConfig.from_pretrained(tiny, **tied))
        args = arguments(out, save_strategy="steps", save_steps=3, eval_strategy="no")
        trainer = Trainer(
            peft.get_peft_model(base, lora), args, **plain_job(tiny), offload=settings
        )
        first = trainer.engine
        trainer.train(resume)
        assert (trainer.engine is not first) == bool(resume)
        return whole_state(trainer.engine, trainer.model)

    tied = {"tie_word_embeddings": True}
    assert_same_bits(train(stage=2), train(str(out / "checkpoint-3")))


def test_tied_adapters_stay_tied_when_a_resume_changes_the_stage(tiny, scratch):
    launched(1, resume_tied_adapters, tiny, scratch)


def resume_a_pruned_model(tiny, out):
    from torch.nn.utils import prune

    def train(resume=None):
        model = AUTO.from_pretrained(tiny)
        prune.identity(model.model.norm, "weight")
        args = arguments(out, save_strategy="steps", save_steps=3, eval_strategy="no")
        trainer = Trainer(model, args, **plain_job(tiny))
        trainer.train(resume)
        with pytest.raises(overspill.ConfigError, match="would not load as this model"):
            trainer.save_model(out / "model")
        return whole_state(trainer.engine, trainer.model)

    with mock.patch.object(logging.getLogger("overspill"), "warning") as warning:
        assert_same_bits(train(), train(str(out / "checkpoint-3")))
    assert any("holds no model" in call.args[0] for call in warning.call_args_list)


def test_a_model_that_cannot_be_exported_still_has_checkpoints(tiny, scratch):
    launched(1, resume_a_pruned_model, tiny, scratch)


def plan_for_the_batches(tiny, out):
    import datasets

    rows = [{"input_ids": [1] * length} for length in (5, 9, 3, 11)]
    for dataset, settings, expected in (
        (rows, {}, (20, 3)),
        (datasets.Dataset.from_list(rows), {}, (20, 3)),
        (None, {}, (4096, 3)),
        (rows, {"tokens": 7, "accumulate": 2}, (7, 2)),
    ):
        model = overspill.from_pretrained(tiny)
        head = 2 * model.lm_head.weight.numel()
        with mock.patch("overspill._core.set_workload") as told:
            args = arguments(out, eval_strategy="no")
            Trainer(model, args, train_dataset=dataset, offload=settings)
        _, calls, accumulate, *_ = told.call_args.args
        assert (calls[-1][1] / head, accumulate) == expected


def test_the_trainer_tells_the_planner_of_its_batches(tiny, scratch):
    pytest.importorskip("datasets")
    launched(1, plan_for_the_batches, tiny, scratch)
