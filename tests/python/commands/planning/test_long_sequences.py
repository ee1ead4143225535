"""When the planner chooses slices, and the memory that it counts for them."""

import numpy as np
import pytest
import transformers

import overspill
from commands.planning.test_planning_commands import H100, machine_with, plan
from library.passes.test_slices import kinds_sliced
from overspill._commands.cli.arguments import parse
from overspill._commands.data.sequences import batch_of
from overspill._commands.jobs.building import random_model
from overspill._commands.jobs.job import read_job
from overspill._commands.planning.machine import job_and_machine
from overspill._commands.planning.workload import Workload
from overspill._commands.steps import loop
from overspill._commands.steps.loss import summed_loss
from overspill._integrations.models.row_attention import attend_by_rows
from overspill._integrations.offload import offload_with
from peaks import peak_bytes
from places import ROOT
from twins import checkpointed, llama, llama_config, tokens

SIZES = {"hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 2, "vocab_size": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16}
SIZES |= {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 4, "intermediate_size": 64}
#: The model's type, its changes, the flags, and how far above the peak the estimate may be.
JOBS = {
    "wide": ("llama", {"intermediate_size": 1024, "num_key_value_heads": 4}, [], 1.1),
    "bf16": ("llama", {}, ["--dtype", "bf16"], 1.1),
    "LoRA": ("llama", {}, ["--dtype", "bf16", "--lora-rank", 2], 1.2),
    "sinks and experts": ("gpt_oss", EXPERTS | {"sliding_window": 32}, [], 1.4),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_estimate_is_just_above_the_profilers_peak(name, scratch):
    kind, changes, flags, most = JOBS[name]
    transformers.AutoConfig.for_model(kind, **SIZES | changes).save_pretrained(scratch)
    words = ["plan", "--model", scratch, "--seq-len", 64, "--batch-size", 16, "--device", "cpu"]
    job = read_job(parse([*map(str, (*words, "--slice-tokens", 128, *flags))]), 1)
    loop.prepare(model := random_model(job))
    workload, batch = Workload(job, model), batch_of([[np.arange(64, dtype="uint32") % 16]] * 16)
    with offload_with(model, None, job.config, workload.usage) as engine:
        if workload.usage.attends_by_rows:
            attend_by_rows(model)
        summed_loss(engine, model, **vars(batch)).backward()  # The trials allocate too.
        peak = peak_bytes(lambda: summed_loss(engine, model, **vars(batch)).backward())
    assert peak <= workload.activation_bytes + workload.gradient_bytes <= most * peak


def test_auto_takes_the_largest_slices_that_fit_and_charges_their_time(scratch):
    llama_config(intermediate_size=8192, max_position_embeddings=1 << 16).save_pretrained(scratch)

    def workload(memory):
        machine = machine_with(scratch, gpus=1, device_memory=memory)
        words = ["plan", "--model", scratch, "--machine", machine, "--seq-len", 1 << 16]
        return Workload(job_and_machine(parse([*map(str, words)]))[0])

    whole, *sliced = map(workload, ("16GB", "6GB", "2GB"))
    assert [each.usage.slice_tokens for each in (whole, *sliced)] == [0, 16384, 4096]
    moved = [sum(call[6] for call in each.arithmetic.calls(1 << 16)) for each in (whole, *sliced)]
    assert moved == sorted(set(moved))


@pytest.mark.parametrize(("memory", "slices"), [("3MB", True), ("30MB", False)])
def test_offload_slices_if_the_hinted_batch_exceeds_the_trainers_memory(memory, slices):
    model = checkpointed(llama(num_hidden_layers=1, intermediate_size=99), reentrant=False)
    with overspill.offload(model, tokens=2048, activation_memory=memory):
        model(tokens(model, 64, 32), use_cache=False)
        assert ("mlp" in kinds_sliced(model)) == slices


def test_70b_takes_131072_tokens_at_nearly_the_speed_of_compute():
    result = plan("--model", ROOT / "models/llama-70b", "--machine", H100, "--seq-len", 131072)
    assert result["slice_tokens"] and result["step_seconds"] <= 1.25 * result["compute_seconds"]
