"""Several threads on one model, autograd's own among them, and callbacks."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import overspill
from library.optimizers.test_training import failing_loss
from processes import DEADLINE, on_ranks
from twins import WIDTH, Stack, Twins, assert_same_bits, device_of, stack_loss, whole_state


class Chain(Stack):
    """It draws no random numbers, since all threads share one generator."""

    def forward(self, rank=0):
        x = torch.full((3, WIDTH), 1.0 + rank, device=device_of(self))
        for block in self.blocks:
            x = x + block(x).tanh()
        return x.square().mean()


def chain_loss(model, rank):
    return model(rank)


def in_a_thread(work):
    """Joins it, and returns its result or its error."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future.exception(DEADLINE) or future.result()


def evaluate_together(nvme):
    twins = Twins(Chain(blocks=9), **nvme)
    expected = twins.reference().item(), twins.reference.blocks[3].weight.sum().item()

    def evaluate(mode):
        with mode():
            return {
                (twins.model().item(), twins.model.blocks[3].weight.sum().item()) for _ in range(15)
            }

    with ThreadPoolExecutor(3) as pool:
        modes = [torch.no_grad, torch.inference_mode, torch.enable_grad]
        assert list(pool.map(evaluate, modes)) == [{expected}] * 3
    twins.train(chain_loss)


def test_threads_that_evaluate_one_model_all_get_its_output(ranks, nvme):
    on_ranks(ranks, evaluate_together, nvme)


def evaluate_beside_training(nvme):
    twins = Twins(Chain(), **nvme)
    versions, done = [twins.reference().item()], threading.Event()
    twins.reference_optimizer.register_step_post_hook(
        lambda *_: versions.append(twins.reference().item())
    )

    def evaluate(mode):
        seen = []
        while not seen or not done.is_set():
            with mode():
                seen.append(twins.model().item())
        return seen

    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(evaluate, mode) for mode in (torch.no_grad, torch.enable_grad)]
        try:
            for _ in range(2):
                twins.backward(chain_loss)
                twins.model.zero_grad()
                twins.reference.zero_grad()
                twins.backward(chain_loss)
                twins.clip(0.05)
                twins.step()
                twins.backward_and_step(chain_loss)
        finally:
            done.set()
        # A rank serves the others' evaluations only while it is in the engine.
        while twins.engine._core.mean(not all(future.done() for future in futures)) > 0:
            twins.model()
    for output in (output for future in futures for output in future.result()):
        assert any(output == pytest.approx(version, rel=1e-5) for version in versions)
    twins.check()


def test_evaluation_beside_training_sees_whole_steps_and_changes_nothing(ranks, nvme):
    on_ranks(ranks, evaluate_beside_training, nvme)


def test_zero_grad_reaches_the_parameters_while_another_thread_calls_the_module():
    class Layer(nn.Linear):
        def forward(self, pause):
            pause()
            return self.weight.sum()

    model = Layer(4, 4)
    engine = overspill.offload(model)
    model(lambda: None).backward()
    model(lambda: in_a_thread(model.zero_grad))
    assert engine.clip_grad_norm_(1) == 0


def join_threads_in_hooks(nvme, scratch):
    twins = Twins(Chain(), **nvme)
    model, engine, results = twins.model, twins.engine, []
    earlier = model()
    calls = [model, lambda: engine.save(scratch), twins.optimizer.step]

    def try_all(*_):
        with ThreadPoolExecutor(len(calls)) as pool:
            results.extend(future.exception() for future in [pool.submit(c) for c in calls])
        assert in_a_thread(engine.stats)["steps"] == 0

    def arm(module, args, output):
        try_all()
        output.register_hook(try_all)

    if engine.device.type == "cpu":  # On a GPU, autograd itself would wait for the hook's thread.
        calls.append(lambda: earlier.backward(retain_graph=True))
    with model.blocks[2].register_forward_hook(arm):
        twins.backward(chain_loss)
    assert [type(result) for result in results] == [overspill.UsageError] * 2 * len(calls)
    assert all("thread" in str(result) for result in results)
    twins.step()
    twins.check()


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
def test_a_thread_that_a_hook_waits_for_is_refused_and_the_step_goes_on(ranks, nvme, scratch):
    on_ranks(ranks, join_threads_in_hooks, nvme, scratch)


def save_from_threads(nvme, scratch):
    twins = Twins(Chain(), **nvme)
    twins.backward_and_step(chain_loss)
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(twins.engine.save, scratch / "beside")
        while twins.engine._core.mean(not beside.done()) > 0:
            twins.backward_and_step(chain_loss)
    with pytest.raises(overspill.UsageError, match="same order"):
        beside.result()
    assert in_a_thread(lambda: twins.engine.save(scratch / "between")) is None
    twins.backward_and_step(chain_loss)
    twins.optimizer.zero_grad()
    twins.engine.load(scratch / "between")


def test_on_several_ranks_a_save_runs_only_while_the_trainers_thread_waits(nvme, scratch):
    on_ranks(2, save_from_threads, nvme, scratch)


class AsOnAGpu:
    """Runs backward on a thread of its own, which has no Python caller."""

    def __init__(self):
        self.engine = torch.autograd.Variable._execution_engine
        self.pool = ThreadPoolExecutor(1, initializer=self.note_thread)
        self.thread = None

    def note_thread(self):
        self.thread = threading.current_thread()

    def run_backward(self, *args, **kwargs):
        if threading.current_thread() is self.thread:
            return self.engine.run_backward(*args, **kwargs)
        return self.pool.submit(self.engine.run_backward, *args, **kwargs).result()

    def __getattr__(self, name):
        return getattr(self.engine, name)


def test_backward_on_autograds_own_thread(nvme):
    def with_forces(model, rank):
        """It runs a backward pass inside its forward, and another inside its backward."""

        def force(block, args, output):
            (slope,) = torch.autograd.grad(output.square().sum(), args, create_graph=True)
            return output + slope

        with model.blocks[2].register_forward_hook(force):
            loss = model(rank)
        x = torch.ones(WIDTH, requires_grad=True)
        return (
            loss + torch.utils.checkpoint.checkpoint(model.blocks[1], x, use_reentrant=True).sum()
        )

    twins = Twins(Chain(), device="cpu", **nvme)
    with mock.patch.object(torch.autograd.Variable, "_execution_engine", AsOnAGpu()):
        twins.train(with_forces)
        with pytest.raises(ZeroDivisionError):
            failing_loss(twins.model).backward()
        twins.optimizer.zero_grad()
        twins.train(chain_loss)


def test_a_failed_pass_that_is_dropped_late_leaves_the_next_its_leases(nvme):
    engine, callbacks = torch.autograd.Variable._execution_engine, []
    keeping = mock.Mock(wraps=engine)
    keeping.queue_callback = lambda call: (callbacks.append(call), engine.queue_callback(call))
    twins = Twins(Stack(), device="cpu", **nvme)
    with (
        mock.patch.object(torch.autograd.Variable, "_execution_engine", keeping),
        pytest.raises(ZeroDivisionError),
    ):
        failing_loss(twins.model).backward()
    twins.optimizer.zero_grad()
    leases, held = twins.engine._passes._leases, []

    def drop(*_):
        in_a_thread(callbacks.clear)
        held.append(len(leases._leases))

    with twins.model.blocks[1].register_forward_hook(drop):
        twins.backward(stack_loss)
    assert held == [1]
    twins.step()
    twins.check()


def call_from_progress(nvme, scratch):
    twins = Twins(Chain(), **nvme)
    model, engine, calls = twins.model, twins.engine, []
    twins.backward_and_step(chain_loss)
    weight = model.blocks[0].weight
    before, loss = whole_state(engine, model), weight.sum()
    tracing = contextlib.ExitStack()
    tracing.enter_context(engine.trace(scratch / "trace.json"))
    uses = [
        model,
        loss.backward,
        weight.sum,
        weight.detach().zero_,
        lambda: weight.grad,
        lambda: copy.deepcopy(model),
        twins.optimizer.step,
        lambda: twins.optimizer.backward_and_step(loss),
        lambda: engine.clip_grad_norm_(1),
        lambda: engine.full_state(weight),
        lambda: engine.save(scratch / "inner"),
        lambda: engine.export(scratch / "inner"),
        engine.stats,
        engine.synchronize,
        engine.close,
    ]

    def progress(done, total):
        for use in uses if calls else [*uses, tracing.close]:
            with pytest.raises(overspill.UsageError, match="progress callback"):
                use()
        if not calls:
            assert isinstance(in_a_thread(engine.stats), overspill.UsageError)
        calls.append(done)

    for call in (engine.save, engine.load):
        count = len(calls)
        call(scratch / "checkpoint", progress=progress)
        assert len(calls) > count
    assert_same_bits(whole_state(engine, model), before)
    twins.train(chain_loss)


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
def test_a_progress_callback_cannot_use_the_engine_and_harms_nothing(ranks, nvme, scratch):
    on_ranks(ranks, call_from_progress, nvme, scratch)
