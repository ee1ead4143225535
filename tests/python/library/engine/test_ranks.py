"""Launchers, cores, and ranks that fail."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import overspill
from processes import DEADLINE, GPUS, failures_in, free_port, join, on_ranks, start_ranks
from twins import Stack, Twins, language_loss, llama


def train_beside_torch_distributed(scratch):
    twins = Twins(llama(), stage=3, optimizer="nvme", nvme_dirs=[scratch]).train()
    assert twins.engine.world_size == 2
    dist.init_process_group("nccl" if GPUS else "gloo")
    twins = Twins(llama(), stage=3, weights="host")

    def loss_of(model, rank):
        loss = language_loss(model)
        count = torch.ones((), device=loss.device)
        dist.all_reduce(count)
        return loss * count

    twins.train(loss_of)
    dist.destroy_process_group()


@pytest.mark.skipif(GPUS == 1, reason="two nodes need a GPU each")
def test_two_torchrun_nodes_on_loopback(scratch):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", __file__, scratch],
            env=os.environ
            | {
                "CUDA_VISIBLE_DEVICES": str(node),
                "OMP_NUM_THREADS": "1",
                "PYTHONPATH": os.pathsep.join(sys.path),
            },
        )
        for node in range(2)
    ]
    try:
        assert [node.wait(DEADLINE) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()


def start_without_a_launcher(scratch):
    rank = int(os.environ.pop("RANK"))
    del os.environ["WORLD_SIZE"]
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    engine = overspill.offload(Stack())
    assert (engine.rank, engine.world_size) == (rank, 2)


def pass_weights_to_collectives(scratch):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    model = torch.nn.Linear(3, 3)
    with overspill.offload(model, device="cpu", stage=1):
        weight, before = model.weight.data, model.weight.detach().clone()
        dist.broadcast(weight, 0)
        gathered = [torch.zeros(3, 3), torch.zeros(3, 3)]
        dist.all_gather(gathered, weight)
        assert all(map(before.equal, gathered))
        with pytest.raises(overspill.UsageError, match=r"allreduce cannot write.*clone"):
            dist.all_reduce(weight)
        if rank == 0:
            dist.broadcast(before + 1, 0)
        else:
            with pytest.raises(overspill.UsageError, match="broadcast cannot write"):
                dist.broadcast(weight, 0)
        assert before.equal(model.weight.detach().clone())


def test_a_collective_reads_a_weight_and_cannot_write_it(tmp_path):
    on_ranks(2, pass_weights_to_collectives, tmp_path)


def test_ranks_that_only_torch_distributed_knows_of(tmp_path):
    on_ranks(2, start_without_a_launcher, tmp_path)


def run_unequal_passes(scratch):
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    model = Stack()
    with overspill.offload(model, stage=3, timeout=60) as engine, torch.no_grad():
        torch.manual_seed(0)
        expected = model()
        for index in range(3 * rank):  # Rank 0 serves these from the barrier.
            torch.manual_seed(0)
            assert model().equal(expected)
            (scratch / f"pass-{index}").touch()
        engine.barrier()
        assert (scratch / "pass-2").exists()
        dist.barrier()


def test_a_barrier_waits_for_a_rank_with_more_passes_and_serves_them(tmp_path):
    on_ranks(2, run_unequal_passes, tmp_path)


def take_cores(mask):
    os.environ["OMP_NUM_THREADS"] = "1"
    os.sched_setaffinity(0, mask)
    engine = overspill.offload(Stack())
    cores = set(engine.stats()["cores"])
    assert cores and cores <= mask
    claims = [engine._core.mean(core in cores) * engine.world_size for core in sorted(mask)]
    assert max(claims) == (1 if len(mask) >= engine.world_size else 2)
    threads = [os.sched_getaffinity(int(task.name)) for task in Path("/proc/self/task").iterdir()]
    assert cores in threads
    assert os.sched_getaffinity(0) == mask


@pytest.mark.parametrize("width", [1, 2])
def test_each_rank_has_its_own_cores_inside_the_mask(width):
    on_ranks(2, take_cores, set(sorted(os.sched_getaffinity(0))[-width:]))


def lose_a_rank(number, nvme):
    model = llama()
    with overspill.offload(model, timeout=8, **nvme) as engine:
        optimizer = overspill.AdamW(model.parameters())
        optimizer.backward_and_step(language_loss(model))

        def fail(*_):
            if number is None:
                raise ValueError("the data ran out")
            os.kill(os.getpid(), number)

        if engine.rank == 1:
            model.model.layers[1].mlp.register_full_backward_hook(fail)
        optimizer.backward_and_step(language_loss(model))


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (signal.SIGKILL, "died"),
        (signal.SIGSTOP, "stopped"),
        (None, "Rank 1 failed: ValueError: the data ran out"),
    ],
    ids=["killed", "stopped", "raised"],
)
def test_the_others_say_why_when_a_rank_is_lost(number, cause, nvme, tmp_path):
    processes = start_ranks(3, tmp_path, lose_a_rank, number, nvme)
    codes = join(processes[::2])
    processes[1].kill()
    assert codes == [1, 1]
    for rank in (0, 2):
        last_line = (tmp_path / f"{rank}.failure").read_text().splitlines()[-1]
        assert "RankError" in last_line or "TimeoutError" in last_line, failures_in(tmp_path)
        assert cause in last_line, failures_in(tmp_path)


def block_outside_the_engine(number, scratch):
    rank = int(os.environ["RANK"])
    os.dup2(os.open(scratch / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    model = Stack()
    overspill.offload(model, stage=3, timeout=5)
    overspill.AdamW(model.parameters()).backward_and_step(model())
    if rank == 1:
        os.kill(os.getpid(), number)
    torch.futures.Future().wait()


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "Rank 1 has died"), (signal.SIGSTOP, "Rank 1 has not answered")],
    ids=["killed", "stopped"],
)
def test_a_lost_rank_ends_trainers_that_are_blocked_in_pytorch(number, cause, scratch, tmp_path):
    processes = start_ranks(3, tmp_path, block_outside_the_engine, number, scratch)
    codes = join(processes[::2])
    processes[1].kill()
    assert codes == [1, 1]
    for rank in (0, 2):
        said = (scratch / f"{rank}.log").read_text() + failures_in(tmp_path)
        assert cause in said, said


def export_alone(out):
    model = Stack()
    engine = overspill.offload(model, timeout=60)
    with pytest.raises(overspill.RankError, match="diverged"):
        if engine.rank == 0:
            engine.export(out)
        else:
            model().backward()
    assert not out.exists() or not any(out.glob("*.safetensors"))


def test_a_call_that_one_rank_makes_alone_is_an_error_on_all(scratch):
    on_ranks(2, export_alone, scratch / "out")


if __name__ == "__main__":
    train_beside_torch_distributed(sys.argv[1])
