"""`Engine.accumulate`: micro-batches that share each fetch compute what they would alone."""

import contextvars
import copy
import gc
import os
import signal
import threading
import time
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import overspill
from overspill._library.api.engine import compile_blocks
from processes import on_ranks
from twins import (
    DEVICES,
    WIDTH,
    LiveResults,
    Stack,
    Twins,
    assert_same_bits,
    checkpointed,
    device_of,
    llama,
    tokens,
    whole_state,
)

ON_HOST = {"stage": 3, "weights": "host", "gradients": "host", "optimizer": "host"}


def language_loss(model, rank, index):
    ids = tokens(model, length=5 + (3 * index + rank) % 7)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def stack_loss(model, rank, index):
    return model()


class Group(Twins):
    """Each micro-batch seeds itself, so even the masks of dropout must be the reference's."""

    def __init__(self, model, loss_of=language_loss, count=3, **settings):
        super().__init__(model, **{"lockstep": count} | settings)
        self.loss_of, self.count = loss_of, count

    def accumulate(self, *, steps=False):
        self.calls += 1
        rank, ranks = self.engine.rank, self.engine.world_size

        def loss_for(model, rank, index):
            torch.manual_seed((self.calls * 8 + rank) * 64 + index)
            return self.loss_of(model, rank, index)

        def run(index):
            loss = loss_for(self.model, rank, index)
            if steps and index == self.count - 1:
                self.optimizer.backward_and_step(loss)
            else:
                loss.backward()
            return loss.detach()

        losses = self.engine.accumulate(run, range(self.count))
        for index, loss in enumerate(losses):
            for other in range(ranks):
                expected = loss_for(self.reference, other, index)
                (expected / ranks).backward()
                if other == rank:
                    torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=1e-7)
        if steps:
            self._step_reference()

    def train(self):
        self.accumulate()
        self.clip(0.05)
        self.step()
        self.accumulate(steps=True)
        self.check()
        return self

    def traffic(self, key="fetches"):
        """Of one more step."""
        self.engine.synchronize()
        before = self.engine.stats()[key]
        self.accumulate()
        self.step()
        self.engine.synchronize()
        return self.engine.stats()[key] - before


def train_llamas(nvme):
    for reentrant, settings in [
        (None, {"stage": 1, "count": 5, "lockstep": 2}),
        (False, nvme | {"activations": "nvme", "tokens": 32}),
        (True, {"stage": 2, "optimizer": "host"}),
    ]:
        model = llama(attention_dropout=0.3, tie_word_embeddings=bool(reentrant))
        model = model if reentrant is None else checkpointed(model, reentrant=reentrant)
        with Group(model, **settings).train().engine as engine:
            assert engine.plan.lockstep == settings.get("lockstep", 3)
            assert reentrant or engine.stats()["updates_in_backward"] == 7


def test_matches_plain_pytorch_with_dropout_ties_and_moved_activations(ranks, nvme):
    on_ranks(ranks, train_llamas, nvme)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_step_on_one_rank_has_the_bits_of_one_after_another(dtype):
    def state_with(lockstep):
        model = checkpointed(llama().to(dtype), reentrant=False)
        with overspill.offload(model, device="cpu", lockstep=lockstep, **ON_HOST) as engine:
            batches = [tokens(model, length=length) for length in (9, 4, 7, 2)]
            engine.accumulate(lambda ids: model(ids, labels=ids).loss.backward(), iter(batches))
            overspill.AdamW(model.parameters()).step()
            return whole_state(engine, model), torch.get_rng_state()

    assert_same_bits(state_with(4), state_with(1))


def kernel_bytes():
    with open("/proc/self/io") as counts:
        return sum(
            int(line.split()[1]) for line in counts if line.startswith(("read_b", "write_b"))
        )


@pytest.mark.parametrize("clips", [True, False], ids=["clipped", "in_backward"])
def test_a_step_of_eight_moves_the_bytes_of_a_step_of_one(clips, nvme):
    def moved(count, lockstep):
        model = llama(hidden_size=96, intermediate_size=256, num_hidden_layers=8)
        checkpointed(model, reentrant=False)
        with overspill.offload(model, lockstep=lockstep, **nvme) as engine:
            optimizer = overspill.AdamW(model.parameters())

            def run(index):
                loss = language_loss(model, 0, 0)
                loss.backward() if clips or index < count - 1 else optimizer.backward_and_step(loss)

            marks = []
            for _ in range(2):
                engine.accumulate(run, range(count))
                if clips:
                    engine.clip_grad_norm_(1)
                    optimizer.step()
                engine.synchronize()
                stats = engine.stats()
                marks.append(
                    (kernel_bytes(), stats["nvme_read_bytes"] + stats["nvme_written_bytes"])
                )
        by_kernel, by_engine = (after - before for before, after in zip(*marks, strict=True))
        return max(by_kernel, by_engine)  # Some file systems do not count.

    one = moved(1, 1)
    assert moved(8, 8) <= 1.02 * one
    assert moved(3, 1) > 1.5 * one


class Experts(nn.Module):
    """Each micro-batch chooses its own experts, and each expert is a unit."""

    def __init__(self, recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.offset = nn.Parameter(torch.randn(WIDTH))
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(7)) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 5)
        self.recomputes = recomputes

    def forward(self, chosen):
        def layer(x, shared, *experts):
            x = shared(x).tanh()
            return x + sum(experts[index](x) * x for index in chosen)

        x = torch.randn(3, WIDTH).to(device_of(self)) + self.offset
        for modules in self.layers:
            plain = not self.recomputes
            x = layer(x, *modules) if plain else checkpoint(layer, x, *modules, use_reentrant=False)
        return self.head(x).square().mean()


def route(recomputes):
    def loss_of(model, rank, index):
        return model([(), (0, 4), (1, 2), (2, 3, 4), (rank,)][(index + rank) % 5])

    group = Group(Experts(recomputes), loss_of, count=5, **ON_HOST).train()
    alike = Group(
        Experts(recomputes), lambda model, *_: model(range(5)), count=1, **ON_HOST
    ).train()
    assert group.traffic("from_device_bytes") == alike.traffic("from_device_bytes")
    assert group.traffic() <= alike.traffic()


@pytest.mark.parametrize("recomputes", [False, True])
def test_experts_that_only_some_micro_batches_use_are_fetched_once_a_pass(ranks, recomputes):
    on_ranks(ranks, route, recomputes)


def test_groups_of_experts_and_the_routers_loss():
    config = transformers.Qwen3MoeConfig(
        vocab_size=257,
        hidden_size=32,
        moe_intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts=8,
        num_experts_per_tok=2,
        output_router_logits=True,
        router_aux_loss_coef=0.5,
    )

    def results(lockstep, count):
        torch.manual_seed(0)
        model = checkpointed(transformers.Qwen3MoeForCausalLM(config), reentrant=False)
        with overspill.offload(model, lockstep=lockstep, device_memory="1MB", **ON_HOST) as engine:
            assert any("groups.7" in name for name, _ in model.named_parameters())

            def run(index):
                torch.manual_seed(index)
                (loss := language_loss(model, 0, index)).backward()
                return loss.item()

            for _ in range(2):  # The first call installs transformers' hooks on the routers.
                losses = engine.accumulate(run, range(count))
            return losses, engine.grad_norms(), engine.stats()["fetches"]

    losses, norms, fetches = results(3, 3)
    expected = results(1, 3)
    assert losses == pytest.approx(expected[0], rel=1e-6)
    assert norms == pytest.approx(expected[1], rel=1e-5)
    assert fetches == results(1, 1)[2] < expected[2]


def with_adapters():
    model = checkpointed(llama(), reentrant=False)
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.2, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def test_adapters_that_a_micro_batch_turns_off_stay_on_for_the_others():
    def loss_of(model, rank, index):
        loss = language_loss(model, rank, index)
        with model.disable_adapter(), torch.no_grad():
            reference = language_loss(model, rank, index)
        return loss * reference

    Group(with_adapters(), loss_of, **ON_HOST).train()


@pytest.mark.parametrize("how", ["blocks", "model"])
def test_compiled_blocks_share_their_fetches(how):
    def fetches(count):
        torch._dynamo.reset()
        group = Group(
            checkpointed(llama(), reentrant=False),
            lambda m, *_: language_loss(m, 0, 0),
            count,
            **ON_HOST,
        )
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        if how == "blocks":
            compile_blocks(group.model, backend=backend)
        else:
            group.model.compile(backend=backend)
        return group.train().traffic(), len(graphs)

    assert fetches(3) == fetches(1)


class Remembering(Stack):
    """It keeps state between its blocks in every place that a module has."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", None, persistent=False)
        self.register_buffer("seen", torch.zeros(()))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.first = None

    def forward(self, scale):
        x = torch.randn(4, WIDTH).to(device_of(self))
        self.mask, vars(self.norm)["scale"] = x > 0, scale
        self.seen = self.seen + x.mean()
        for block in self.blocks:
            x = x + block(x).tanh()
            self.first = x if self.first is None else self.first
        x, self.first = self.norm(x) * self.first * self.mask, None
        return x.square().mean() * vars(self.norm).pop("scale")


def remember():
    def loss_of(model, rank, index):
        seen = []
        with model.blocks[2].register_forward_hook(lambda *call: seen.append(call[2].mean())):
            model.last = [index]
            return model(1 + index) + sum(seen)

    group = Group(Remembering(), loss_of, **ON_HOST).train()
    assert group.model.last == [2] and not group.model.blocks[2]._forward_hooks
    for name, buffer in group.model.named_buffers():
        if group.engine.world_size == 1:
            torch.testing.assert_close(buffer, group.reference.get_buffer(name))
        elif name != "mask":
            assert group.engine.mean(buffer.sum()) == pytest.approx(float(buffer.sum()))


def test_attributes_and_hooks_stay_with_their_micro_batch_and_statistics_see_all(ranks):
    on_ranks(ranks, remember)


class Noting(nn.Module):
    """Its parts leave notes for each other: on the block, on a part and on the model."""

    def __init__(self, outer):
        super().__init__()
        self.parts = nn.ModuleDict({name: nn.Linear(256, 256) for name in "abcd"})
        vars(self)["outer"] = outer

    def forward(self, x):
        owners = self, self.parts["a"], self.outer
        for part in self.parts.values():
            for owner in owners:
                owner.note = x.mean()
            x = part(x).tanh() + sum(owner.note for owner in owners) * self.outer.blocks[0].scale
        return x


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Noting(self) for _ in range(2))

    def forward(self, scale):
        x, self.blocks[0].scale = torch.randn(3, 256).to(device_of(self)), scale
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def test_attributes_stay_with_their_micro_batch_inside_a_split_block():
    settings = ON_HOST | {"device_memory": "3MB"}
    group = Group(Split(), lambda model, _, index: model(1 + index), **settings).train()
    assert set(group.engine._lockstep._blocks) == set(group.model.blocks)


def test_dropout_differs_between_micro_batches_and_steps_and_follows_the_seed():
    model = llama(attention_dropout=0.5)
    with overspill.offload(model, lockstep=3) as engine, torch.no_grad():
        ids = tokens(model)

        def two_steps():
            torch.manual_seed(1)
            return engine.accumulate(lambda _: model(ids, labels=ids).loss.item(), range(6))

        assert len(set(two_steps())) == 6
        assert two_steps() == two_steps()


@pytest.mark.parametrize("device", DEVICES)
def test_the_callers_settings_reach_each_micro_batch(device):
    model, variable = Stack(), contextvars.ContextVar("variable")
    stream = torch.cuda.Stream() if device == "cuda" else None

    def settings(_):
        result = model.blocks[0](torch.ones(WIDTH, device=device))
        model()
        on_stream = stream is None or torch.cuda.current_stream() == stream
        where = torch.empty(0).device.type
        return (
            result.dtype,
            result.requires_grad,
            result.is_inference(),
            variable.get(),
            where,
            on_stream,
        )

    with overspill.offload(model, device=device, lockstep=2) as engine, torch.cuda.stream(stream):
        for number, context in enumerate(
            [
                torch.autocast(device, torch.bfloat16),
                torch.no_grad(),
                torch.inference_mode(),
                torch.device(device),
                torch.enable_grad(),
            ]
        ):
            variable.set(number)
            with context:
                assert engine.accumulate(settings, range(2)) == [settings(0)] * 2
        with torch.device("meta"):
            assert engine.accumulate(lambda _: torch.empty(0).is_meta, range(2)) == [True] * 2


@pytest.mark.parametrize("tied", [False, True])
def test_one_micro_batch_at_a_time_has_logits(tied):
    model, logits, most = llama(tie_word_embeddings=tied), [], []

    def note(module, inputs, output):
        logits.append(weakref.ref(output.untyped_storage()))
        most.append(sum(each() is not None for each in logits))

    model.lm_head.register_forward_hook(note)
    with overspill.offload(model, lockstep=4, **ON_HOST) as engine:
        engine.accumulate(lambda index: language_loss(model, 0, index).backward(), range(4))
        with torch.no_grad():
            engine.accumulate(lambda index: language_loss(model, 0, index), range(4))
    assert most == [1] * 8


def call_twice(graphs):
    logits, most = [], []

    def loss_of(model, rank, index):
        ids, found = tokens(model), []
        for has_graph in graphs:
            with torch.set_grad_enabled(has_graph):
                found.append(model(ids, use_cache=False).logits)
        if model is ours:
            logits.extend(weakref.ref(each.untyped_storage()) for each in found)
            most.append(sum(each() is not None for each in logits))
        return (found[0] * found[1].sin()).mean()

    ours = llama(attention_dropout=0.3, tie_word_embeddings=True)
    group = Group(checkpointed(ours, reentrant=False), loss_of, **ON_HOST).train()
    assert set(most) == {2}
    if not all(graphs):
        moved, group.count = group.traffic("from_device_bytes"), 1
        assert moved == group.traffic("from_device_bytes")


@pytest.mark.parametrize(
    ("graphs", "ranks"), [((True, False), 2), ((False, True), 1), ((True, True), 1)]
)
def test_a_micro_batch_that_calls_the_model_twice_keeps_no_logits_while_it_waits(graphs, ranks):
    on_ranks(ranks, call_twice, graphs)


def test_one_micro_batch_at_a_time_has_a_units_gradient():
    model = Stack()
    with (
        overspill.offload(model, lockstep=4) as engine,
        LiveResults(torch.ops.aten.mm.default) as live,
    ):
        engine.accumulate(lambda _: model().backward(), range(4))
    assert live.most == 1


def fail_everywhere():
    group = Group(Stack(), stack_loss, **ON_HOST)
    engine, model, ended = group.engine, group.model, []
    last = engine.world_size - 1

    def fail(*_):
        if engine.rank == last:
            raise ArithmeticError

    def run(index, where):
        try:
            if index == 1 and where == "forward":
                model.blocks[3].register_forward_hook(fail)
            hidden = model.blocks[0](torch.ones(WIDTH, device=engine.device))
            if index == 1 and where == "backward":
                hidden.register_hook(fail)
            loss = model() + hidden.sum()
            engine.mean(0)
            # Ranks cannot go on once they have updated different units.
            steps = index == 2 and (last == 0 or where == "forward")
            group.optimizer.backward_and_step(loss) if steps else loss.backward()
        finally:
            model.blocks[3]._forward_hooks.clear()
            ended.append(index)

    for where in ("forward", "backward"):
        with pytest.raises(ArithmeticError if engine.rank == last else overspill.RankError):
            engine.accumulate(lambda index: run(index, where), range(3))  # noqa: B023
        assert sorted(ended) == [0, 1, 2]
        ended.clear()
        group.optimizer.zero_grad()
        if where == "forward":
            group.train()
    engine.accumulate(lambda _: model().backward(), range(3))
    group.optimizer.step()


def test_an_exception_ends_the_group_on_all_ranks_and_training_goes_on(ranks):
    on_ranks(ranks, fail_everywhere)


@pytest.mark.parametrize("after_blocks", [1, 7, 14])
def test_ctrl_c_ends_the_group_and_zero_grad_lets_the_loop_go_on(after_blocks, request):
    # A shell's background jobs ignore the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    group, reached = Group(Stack(), stack_loss, **ON_HOST), []

    def count(*_):
        reached.append(None)
        if len(reached) == after_blocks:
            os.kill(os.getpid(), signal.SIGINT)
            deadline = time.monotonic() + 60
            while not group.engine._passes.turns.has_failed and time.monotonic() < deadline:
                time.sleep(0.01)

    hooks = [block.weight.register_hook(count) for block in group.model.blocks]
    with pytest.raises(KeyboardInterrupt):
        group.engine.accumulate(lambda _: group.model().backward(), range(3))
    assert len(reached) == after_blocks
    if after_blocks > 1:
        with pytest.raises(overspill.UsageError, match="zero_grad"):
            group.optimizer.step()
    for hook in hooks:
        hook.remove()
    group.optimizer.zero_grad()
    group.train()


def meet_in_order():
    model = Stack()
    with overspill.offload(model, lockstep=3, **ON_HOST) as engine:

        def run(index):
            seen = [engine.mean(index)]
            for _ in range((index + engine.rank) % 3):
                with torch.no_grad():
                    model([engine.rank])
            loss = model([0, 4 - (index + engine.rank) % 3])
            seen += [engine.mean(10 + index), engine.mean(20 + index)]
            loss.backward()
            return [*seen, engine.mean(30 + index)]

        assert engine.accumulate(run, range(3)) == [[i, 10 + i, 20 + i, 30 + i] for i in range(3)]
        with pytest.raises(overspill.RankError, match="different micro-batches"):
            engine.accumulate(lambda index: index == engine.rank and engine.barrier(), range(3))


def test_collectives_pair_the_same_micro_batches_though_ranks_diverge():
    on_ranks(2, meet_in_order)


def test_only_the_last_micro_batch_may_step_or_drop_gradients():
    group = Group(Stack(), stack_loss, **ON_HOST)
    engine, optimizer = group.engine, group.optimizer
    for call in (
        optimizer.step,
        optimizer.zero_grad,
        engine.grad_norms,
        lambda: engine.clip_grad_norm_(1),
    ):
        with pytest.raises(overspill.UsageError, match="lockstep=1"):
            engine.accumulate(lambda _: (group.model().backward(), call()), range(3))  # noqa: B023
        optimizer.zero_grad()

    def run(model, optimizer, index):
        torch.manual_seed(index)
        if index == 0:
            optimizer.zero_grad()
        model().backward()
        if index == 2:
            optimizer.step()
            optimizer.zero_grad()

    group.model().backward()
    engine.accumulate(lambda index: run(group.model, optimizer, index), range(3))
    for index in range(3):
        run(group.reference, group.reference_optimizer, index)
    group.check()


def test_a_graph_through_two_engines_and_one_that_micro_batches_share():
    first, second = (nn.Sequential(*Stack().blocks) for _ in range(2))
    plain = copy.deepcopy([first, second])
    settings = {"device": "cpu", "lockstep": 3, "timeout": 20} | ON_HOST
    engines = [overspill.offload(model, **settings) for model in (first, second)]

    def train(first, second, accumulate):
        prefix = first(torch.ones(WIDTH))

        def run(index):
            second(first(prefix + index)).sum().backward(retain_graph=True)
            first(second(prefix + index)).sum().backward(retain_graph=True)

        accumulate(run, range(3))

    train(first, second, engines[0].accumulate)
    train(*plain, lambda run, batches: list(map(run, batches)))
    for engine, model in zip(engines, plain, strict=True):
        expected = {name: float(p.grad.norm()) for name, p in model.named_parameters()}
        assert engine.grad_norms() == pytest.approx(expected, rel=1e-5)


def test_another_thread_waits_for_the_group_and_no_thread_outlives_the_engine():
    gc.collect()
    before, order = set(threading.enumerate()), []
    model = Stack()
    engine = overspill.offload(model, lockstep=2, **ON_HOST)
    other = threading.Thread(target=lambda: order.append(model() is not None and "other"))

    def run(index):
        if index == 0:
            other.start()
        assert engine.accumulate(lambda _: threading.get_ident(), [0]) == [threading.get_ident()]
        model().backward()
        order.append(index)

    engine.accumulate(run, range(2))
    other.join()
    assert order == [0, 1, "other"]
    engine.close()
    assert set(threading.enumerate()) <= before


def test_a_lock_that_a_waiting_micro_batch_holds_is_an_error_and_no_hang():
    model, lock = Stack(), threading.Lock()
    engine = overspill.offload(model, lockstep=2, timeout=0.3)

    def run(_):
        lock.acquire()
        model()

    with pytest.raises(overspill.UsageError, match="hold no lock"):
        engine.accumulate(run, range(2))
    lock.release()
    while engine._passes.turns.running:
        time.sleep(0.01)
    engine.close()
