"""Forks, leaks, scratch space and memory."""

import ctypes
import gc
import os
import re
import signal
from pathlib import Path

import pytest
import torch

import overspill
from overspill._commands.planning.resident import peak_resident_bytes
from processes import GPUS, in_processes, join, start_ranks
from twins import Stack, Twins, language_loss, llama_config, stack_loss


def resident_bytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def open_files():
    return [str(link.resolve()) for link in Path("/proc/self/fd").iterdir()]


class Memory(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return resident_bytes()


def fork_workers(nvme):
    twins = Twins(Stack(width=1500), **nvme | {"optimizer": "host"})
    twins.backward(stack_loss)
    twins.step()
    ours = resident_bytes()
    loader = torch.utils.data.DataLoader(Memory(), num_workers=2, multiprocessing_context="fork")
    for theirs in loader:
        assert theirs < ours - twins.engine.plan.total_bytes["host"]
        twins.backward(stack_loss)
        twins.step()
    twins.check()


def test_workers_forked_in_the_middle_get_no_state_and_harm_none(nvme):
    in_processes(1, fork_workers, nvme)


def look_for_leaks(nvme, scratch):
    def census():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # What malloc keeps for reuse is no leak.
        disk = sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file())
        return len(open_files()), len(os.listdir("/proc/self/task")), disk // 1000, resident_bytes()

    def assert_flat(marks):
        assert marks[-1][:3] == marks[0][:3]
        assert marks[-1][3] - marks[0][3] < 5e6

    marks = []
    model = Stack()
    with overspill.offload(model, **nvme) as engine:
        optimizer = overspill.AdamW(model.parameters())
        for step in range(1, 201):
            optimizer.backward_and_step(model())
            if step % 10 == 0:
                engine.save(scratch / "checkpoint")
            if step in (40, 200):
                marks.append(census())
    assert_flat(marks)
    marks.clear()
    for number in range(20):
        model = Stack(width=300)
        with overspill.offload(model, **nvme):
            overspill.AdamW(model.parameters()).backward_and_step(model())
        assert not any("forward" in vars(module) for module in model.modules())
        assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
        if number in (5, 19):
            marks.append(census())
    assert_flat(marks)
    assert not any(str(scratch) in name for name in open_files())


def test_two_hundred_steps_with_saves_and_twenty_engines_leak_nothing(nvme, scratch):
    in_processes(1, look_for_leaks, nvme, scratch)


def hold_scratch(nvme):
    twins = Twins(Stack(), **nvme)
    twins.backward_and_step(stack_loss)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_leaves_nothing_and_does_not_disturb_another(nvme, scratch, tmp_path):
    other = start_ranks(1, tmp_path, hold_scratch, nvme)
    twins = Twins(Stack(), **nvme)
    while other[0].is_alive():
        twins.backward_and_step(stack_loss)
    twins.train(stack_loss)
    assert join(other) == [-signal.SIGKILL]
    assert not any(scratch.iterdir())


def go_through_every_phase(nvme, scratch):
    def run(layers):
        config = llama_config(hidden_size=384, intermediate_size=1536, num_hidden_layers=layers)
        model = overspill.from_config(config)
        with overspill.offload(model, host_memory="32MB", **nvme) as engine:
            overspill.AdamW(model.parameters()).backward_and_step(language_loss(model))
            engine.save(scratch / "checkpoint")
            engine.load(scratch / "checkpoint")
            engine.export(scratch / "model")
        return engine.plan

    run(1)
    before = resident_bytes()
    plan = run(40)
    # An export holds 64 MB twice, and a save 32 MB. The weights alone are 346 MB.
    allowed = plan.total_bytes["device"] + plan.total_bytes["host"] + 200e6
    assert peak_resident_bytes() - before < allowed < 4 * plan.parameters


@pytest.mark.skipif(GPUS > 0, reason="CUDA's own memory grows as its kernels load")
def test_no_phase_holds_the_model_whole(nvme, scratch):
    in_processes(2, go_through_every_phase, nvme, scratch)
