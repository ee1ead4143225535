"""`state_dict`, `torch.save` and `save_pretrained` of an offloaded model."""

import copy
import pickle
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import overspill
from integrations.trainers.test_trainer import launched
from overspill._support import attendance
from processes import in_processes, on_ranks
from twins import Stack, Twins, assert_same_bits, language_loss, llama, stack_loss

AUTO = transformers.AutoModelForCausalLM


def values_of(model):
    return {name: p.detach().clone().cpu() for name, p in model.named_parameters()}


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))


def save_models(nvme, folder):
    base = {"tie_word_embeddings": True, "vocab_size": 2000}  # So that one copy is a file.
    for kind, model in (("whole", llama(**base)), ("adapter", lora(llama(**base)))):
        with overspill.offload(model, **nvme) as engine:
            optimizer, out = overspill.AdamW(model.parameters()), folder / f"{kind}{engine.rank}"
            for _ in range(2):
                optimizer.backward_and_step(language_loss(model))
                model.save_pretrained(out, max_shard_size="300kB")
            if kind == "whole":
                loaded = AUTO.from_pretrained(out)
            else:
                loaded = peft.PeftModel.from_pretrained(llama(**base), out)
            assert_same_bits(values_of(loaded), values_of(model))


def test_save_pretrained_writes_models_and_adapters(ranks, nvme, scratch):
    on_ranks(ranks, save_models, nvme, scratch)


def use_state_dicts(nvme, folder):
    twins = Twins(Stack(width=300), **nvme).train(stack_loss)
    model, rank = twins.model, twins.engine.rank
    state, before = model.state_dict(), values_of(model)
    if rank == 0:
        torch.save(state, folder / "state.pt")
        assert_same_bits({name: value.detach().cpu() + 0 for name, value in state.items()}, before)
    twins.engine.barrier()
    twins.train(stack_loss)
    assert_same_bits(pickle.loads(pickle.dumps(state)), values_of(model))  # It has followed.
    model.load_state_dict(torch.load(folder / "state.pt"))
    assert_same_bits(values_of(model), before)

    backup = model.state_dict()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter)
    model.load_state_dict(backup)
    assert_same_bits(values_of(model), before)
    assert_same_bits(copy.deepcopy(model).cpu().state_dict(), before)


def test_a_state_dict_follows_the_weights_and_one_rank_can_write_it(ranks, nvme, scratch):
    on_ranks(ranks, use_state_dicts, nvme, scratch)


def save_on_rank_0_alone(folder):
    attendance.PATIENCE_SECONDS = 0.2
    model = llama()
    with overspill.offload(model) as engine:
        optimizer = engine.adopt(torch.optim.AdamW(model.parameters()))
        optimizer.backward_and_step(language_loss(model))
        for save in (
            ()
            if engine.rank
            else (
                lambda: model.save_pretrained(folder / "alone"),
                lambda: torch.save(model.lm_head.weight, folder / "weight.pt"),
                optimizer.state_dict,
            )
        ):
            with pytest.raises(overspill.UsageError, match=r"on every rank.*Engine\.export"):
                save()
        attendance.PATIENCE_SECONDS = 60
        engine.save(folder / "checkpoint")
        assert len(optimizer.state_dict()["state"]) == len(model.state_dict())


@pytest.mark.parametrize("start", [in_processes, launched], ids=["in a folder", "in a store"])
def test_a_save_on_one_of_two_ranks_raises_and_the_run_can_still_be_saved(start, scratch):
    start(2, save_on_rank_0_alone, scratch)


def anonymous_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def save_in_little_memory(nvme, folder):
    model, peaks = llama(hidden_size=384, intermediate_size=2048, num_hidden_layers=6), []
    size = sum(p.nbytes for p in model.parameters())
    with overspill.offload(model, **nvme):
        serialize = safetensors.torch.serialize_file

        def measured(*args, **kwargs):
            peaks.append(anonymous_bytes())  # All of the file's tensors have an address by now.
            serialize(*args, **kwargs)

        safetensors.torch.serialize_file = measured
        model.lm_head.weight.clone()
        before = anonymous_bytes()
        model.save_pretrained(folder)
        assert max(peaks) - before < size / 4


def test_save_pretrained_keeps_no_copy_of_the_model_in_ram(nvme, scratch):
    in_processes(1, save_in_little_memory, nvme, scratch)
