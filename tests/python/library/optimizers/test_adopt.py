"""Adopted optimizers, beside the stock classes on fp32 master weights."""

import copy
import logging
import weakref

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode

import overspill
from processes import on_ranks
from twins import WIDTH, Stack, relative_error


class Factored(optim.Optimizer):
    """Its state has other shapes and types than the weights, and it counts steps in its groups."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                rows = p.grad.reshape(len(p), -1)
                if not (state := self.state[p]):
                    state.update(sums=[rows.new_zeros(len(p), 1), rows.new_zeros(())], seen=0)
                    state["signs"] = torch.zeros_like(p, dtype=torch.int8)
                state["sums"][0] += rows.square().mean(1, keepdim=True)
                state["sums"][1] = state["sums"][1] + rows.norm()
                state["signs"] += p.grad.sign().to(torch.int8)
                state["seen"] += 1
                update = rows / (state["sums"][0].sqrt() + state["sums"][1] / state["seen"])
                p -= group["lr"] * (update.view_as(p) + state["signs"] / group["count"])


class SharesItsRate(optim.Optimizer):
    """As Prodigy, it takes one step size from all the gradients."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        used = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        total = sum(p.grad.abs().sum() for p in used)
        for p in used:
            p -= self.defaults["lr"] * p.grad / total


def one(kind, **options):
    def build(parameters):
        groups = [{"params": parameters[:3], "lr": 3e-3}, {"params": parameters[3:]}]
        return [kind(groups, lr=1e-2, **options)]

    return build


def muon_beside_adamw(parameters):
    return [
        optim.Muon([p for p in parameters if p.dim() == 2], lr=1e-2),
        optim.AdamW([p for p in parameters if p.dim() != 2], lr=1e-2),
    ]


STOCK = {
    name: kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name != "Optimizer"
}
REFUSED = {
    "LBFGS": (lambda parameters: [optim.LBFGS(parameters)], "all parameters at once"),
    "SparseAdam": (one(optim.SparseAdam), "dense gradients"),
    "amsgrad": (one(optim.AdamW, amsgrad=True), "12 bytes a parameter.*room for 8.*amsgrad"),
    "one rate": (one(SharesItsRate), "all parameters at once"),
}
ADOPTED = {name: one(kind) for name, kind in STOCK.items() if name not in REFUSED} | {
    "Muon": muon_beside_adamw,
    "fused AdamW": one(optim.AdamW, fused=True, maximize=True),
    "Adam with decay": one(optim.Adam, weight_decay=0.1),
    "SGD with momentum": one(optim.SGD, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "Nesterov": one(optim.SGD, momentum=0.9, nesterov=True),
    "Factored": one(Factored),
}
#: One of each way through the engine.
KINDS = ["SGD with momentum", "Muon", "Adagrad", "Factored"]


class Pair:
    """The stock optimizers get the engine's gradients, once those are checked against a twin's."""

    def __init__(self, name, dtype=torch.float32, *, adopts=True, **settings):
        self.name, self.model, self.twin = name, Stack(3).to(dtype), Stack(3).to(dtype)
        self.ours = ADOPTED[name](list(self.model.parameters()))
        self.engine = overspill.offload(self.model, **{"timeout": 120} | settings)
        self.twin.to(self.engine.device)
        self.masters = [nn.Parameter(p.detach().float().clone()) for p in self.twin.parameters()]
        self.theirs = ADOPTED[name](self.masters)
        self.schedulers = [
            optim.lr_scheduler.ExponentialLR(each, 0.9) for each in self.ours + self.theirs
        ]
        self.steps = 0
        if adopts:
            self.adopt()

    def adopt(self):
        assert all(self.engine.adopt(each) is each for each in self.ours)

    def backward(self, path):
        engine, ranks = self.engine, self.engine.world_size

        def run(model, rank, batch):
            torch.manual_seed(100 * self.steps + 10 * rank + batch)
            model(path).backward()

        engine.accumulate(lambda batch: run(self.model, engine.rank, batch), range(2))
        self.twin.zero_grad()
        for rank in range(ranks):
            run(self.twin, rank, 0)
            run(self.twin, rank, 1)
        tensors = self.model.parameters(), self.twin.parameters(), self.masters
        for p, twin, master in zip(*tensors, strict=True):
            assert (p.grad is None) == (twin.grad is None and master.grad is None)
            if twin.grad is not None:
                master.grad = engine.full_state(p, "grad")["grad"].to(engine.device)
                most = 1e-4 if p.dtype == torch.float32 else 2e-2
                assert relative_error([master.grad], [twin.grad / ranks]) < most

    def step(self, path=None, *, clips=False, set_to_none=True):
        self.steps += 1
        self.backward(path)
        if clips:
            norms = [clip_grad_norm_(ps, 0.05) for ps in (self.model.parameters(), self.masters)]
            assert norms[1] > 0.05
            torch.testing.assert_close(*norms, rtol=1e-4, atol=0)
        before = [master.detach().clone() for master in self.masters]
        for each in self.ours + self.theirs + self.schedulers:
            each.step()
        for each in self.ours + self.theirs:
            each.zero_grad(set_to_none)
        weights = self.weights()
        for weight, master, old in zip(weights, self.masters, before, strict=True):
            # Muon rounds to bf16, so the last bit of a clipped gradient shows.
            share = 0.05 if self.name == "Muon" and clips else 1e-3
            error, move = (weight - master).norm(), (master - old).norm()
            assert error <= share * move + 1e-7 * old.norm(), (self.name, self.steps)
        self.follow(weights)

    def weights(self):
        states = (self.engine.full_state(p, "weight") for p in self.model.parameters())
        return [state["weight"].to(self.engine.device) for state in states]

    @torch.no_grad()
    def follow(self, weights):
        for weight, master, twin in zip(weights, self.masters, self.twin.parameters(), strict=True):
            master.copy_(weight)
            twin.copy_(weight)

    def check_state(self):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            got, expected = ours.state_dict(), theirs.state_dict()
            assert got["param_groups"] == expected["param_groups"], self.name
            # PyTorch's own loader turns integers into floats.
            loose = {"check_device": False, "check_dtype": self.name != "Factored"}
            torch.testing.assert_close(
                got["state"], expected["state"], rtol=2e-3, atol=1e-7, **loose
            )

    def train(self):
        self.step([0, 1])
        self.step(clips=True, set_to_none=False)
        self.step([0, 2])
        self.step([1], clips=True)
        self.check_state()
        return self


def train_each(names, dtype, settings, folder=None):
    for name in names:
        pair = Pair(name, dtype, **settings)
        with pair.engine:
            pair.train()
            if folder:
                pair.engine.save(folder / name, [each.state_dict() for each in pair.theirs])


def resume_each(names, dtype, settings, folder):
    for number, name in enumerate(names):
        pair = Pair(name, dtype, adopts=number % 2, **settings)
        with pair.engine:
            states, _ = pair.engine.load(folder / name)
            pair.adopt()
            for ours, theirs, state in zip(pair.ours, pair.theirs, states, strict=True):
                theirs.load_state_dict(state)
                if number % 2 == 0:  # Adopted after the load, so it keeps its own settings.
                    for group, saved in zip(ours.param_groups, theirs.param_groups, strict=True):
                        group["lr"] = saved["lr"]
            pair.follow(pair.weights())
            pair.check_state()
            pair.step(clips=True)
            pair.check_state()


DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@DTYPES
def test_every_optimizer_matches_and_resumes(dtype, nvme, scratch):
    train_each(ADOPTED, dtype, nvme | {"lockstep": 2}, scratch)
    resume_each(ADOPTED, dtype, {}, scratch)


def test_each_kind_matches_on_three_ranks_and_resumes_on_two_ranks(nvme, scratch):
    on_ranks(3, train_each, KINDS, torch.bfloat16, nvme | {"lockstep": 2}, scratch)
    on_ranks(2, resume_each, KINDS, torch.bfloat16, nvme, scratch)


@pytest.mark.slow
@DTYPES
@pytest.mark.parametrize("count", [2, 3], ids="{}ranks".format)
def test_every_optimizer_matches_and_resumes_on_other_ranks(count, dtype, nvme, scratch):
    on_ranks(count, train_each, list(ADOPTED), dtype, nvme | {"lockstep": 2}, scratch)
    on_ranks(count - 1, resume_each, list(ADOPTED), dtype, nvme, scratch)


def train_on_each_route(routes):
    for settings in routes:
        train_each(["Nesterov", "Adam with decay", "Muon"], torch.bfloat16, settings)


@pytest.mark.parametrize("name", ["SGD", "Muon"])
def test_the_last_micro_batch_of_a_group_may_clip_and_step(name):
    def train(lockstep):
        pair = Pair(name, lockstep=lockstep)

        def run(batch):
            torch.manual_seed(batch)
            pair.model([0, 1 + batch]).backward()
            if batch == 1:
                clip_grad_norm_(pair.model.parameters(), 0.05)
                for optimizer in pair.ours:
                    optimizer.step()

        pair.engine.accumulate(run, range(2))
        return pair.weights()

    torch.testing.assert_close(train(2), train(1), rtol=0, atol=1e-6)


def test_every_route_matches(nvme):
    host = {"optimizer": "host"}
    routes = [host | {"update": "device"}, host | {"write_moments": "backward"}]
    train_on_each_route([*routes, nvme | {"gradient_dtype": "fp32", "update": "device"}])


def test_lower_stages_match_on_two_ranks():
    # Below stage 2, the clipped gradients that the first optimizer leaves are summed again, and so
    # rounded. PyTorch's clipping rounds bf16 gradients too, but the twin's are fp32.
    exact = {"gradient_dtype": "fp32", "reduce_dtype": "fp32"}
    routes = [exact | {"stage": 0}, exact | {"stage": 1}, {"stage": 2, "optimizer": "host"}]
    on_ranks(2, train_on_each_route, routes)


def refuse_each():
    model = Stack()
    with overspill.offload(model) as engine:
        before = model.blocks[0].weight.clone()
        for build, reason in REFUSED.values():
            with pytest.raises(overspill.ConfigError, match=reason):
                engine.adopt(*build(list(model.parameters())))
        assert model.blocks[0].weight.equal(before)


def test_what_cannot_run_by_parts_is_refused_with_the_reason(ranks):
    on_ranks(ranks, refuse_each)


@pytest.mark.parametrize(
    ("settings", "name", "remedy"),
    [
        ({"algorithm": "sgd"}, "AdamW", "algorithm=adamw"),
        ({"algorithm": "muon"}, "Adamax", "algorithm=adamw"),
        ({"moments": "int8"}, "Adagrad", "moments out"),
        ({"moments": "bf16"}, "Nesterov", "moments out"),
    ],
)
def test_state_beyond_the_planned_room_is_refused_with_the_remedy(settings, name, remedy):
    with pytest.raises(overspill.ConfigError, match=remedy):
        Pair(name, **settings)


@pytest.mark.parametrize(("algorithm", "name"), [("sgd", "Nesterov"), ("muon", "Muon")])
def test_a_plan_with_one_moment_is_smaller_and_shares_checkpoints(algorithm, name, nvme, scratch):
    small = nvme | {"algorithm": algorithm}
    for first, then in ((small, {}), ({}, small)):
        train_each([name], torch.float32, first, scratch)
        resume_each([name], torch.float32, then, scratch)
    plans = [overspill.offload(Stack(width=512), **s).plan for s in (small, nvme)]
    assert plans[0].optimizer_bytes["nvme"] < 0.55 * plans[1].optimizer_bytes["nvme"]


def test_a_checkpoint_of_another_class_starts_afresh_or_is_refused(scratch, caplog):
    train_each(["Adamax"], torch.float32, {}, scratch)
    with pytest.raises(overspill.CheckpointError, match="Set algorithm"):
        Pair("SGD", adopts=False, algorithm="sgd").engine.load(scratch / "Adamax")
    pair = Pair("AdamW", adopts=False)
    pair.engine.load(scratch / "Adamax")
    pair.adopt()
    pair.follow(pair.weights())
    with caplog.at_level(logging.WARNING, "overspill"):
        pair.train()
    assert "Adamax's own step, so Adam starts afresh" in caplog.text


def move_state_both_ways(nvme):
    for name in KINDS:
        first, second = Pair(name, **nvme).train(), Pair(name, adopts=name == "Muon", **nvme)
        for pairs in ((second.ours, first.theirs), (second.theirs, first.ours)):
            for taker, giver in zip(*pairs, strict=True):
                taker.load_state_dict(copy.deepcopy(giver.state_dict()))
        second.adopt()
        second.check_state()
        second.step(clips=True)
        first.engine.close()
        second.engine.close()


@pytest.mark.parametrize(
    "count", [1, pytest.param(3, marks=pytest.mark.slow)], ids="{}ranks".format
)
def test_state_dicts_move_to_and_from_plain_pytorch(count, nvme):
    on_ranks(count, move_state_both_ways, nvme)


@pytest.mark.parametrize("name", ["AdamW", "Adamax"])
def test_hooks_closures_new_groups_and_edits_of_state_work(name):
    pair, calls = Pair(name).train(), []
    pair.ours[0].register_step_pre_hook(lambda *_: calls.append("pre"))
    pair.ours[0].register_step_post_hook(lambda *_: calls.append("post"))
    for (optimizer,), (first, second, *_) in (
        (pair.ours, pair.model.parameters()),
        (pair.theirs, pair.masters),
    ):
        optimizer.state[first]["exp_avg"].mul_(3)
        del optimizer.state[second]
        optimizer.add_param_group({"params": optimizer.param_groups[1]["params"].pop(), "lr": 0.1})
    pair.schedulers.clear()
    pair.train()
    assert calls == ["pre", "post"] * 4
    assert pair.ours[0].step(lambda: 5) == 5


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_a_loop_that_never_zeroes_raises_and_a_bad_step_is_skipped(name):
    pair = Pair(name).train()
    (optimizer,), before = pair.ours, pair.weights()
    (pair.model() * torch.inf).backward()
    clip_grad_norm_(pair.model.parameters(), 1)
    optimizer.step()
    assert optimizer.step_was_skipped
    pair.model().backward()
    for use in (optimizer.step, lambda: pair.model.blocks[0].bias.grad.sum()):
        with pytest.raises(overspill.UsageError, match="zero_grad"):
            use()
    torch.testing.assert_close(pair.weights(), before, rtol=0, atol=0)
    pair.model.zero_grad()
    pair.train()


def fail_on_one_rank():
    class Fails(optim.Adamax):
        def step(self):
            if any(p.grad.abs().max() == 7 for p in self.param_groups[0]["params"]):
                raise ArithmeticError("seven")
            super().step()

    model = Stack()
    with overspill.offload(model) as engine:
        optimizer = engine.adopt(Fails(model.parameters()))
        model().backward()
        model.blocks[2].weight.grad.fill_(7)
        with pytest.raises((ArithmeticError, overspill.UsageError), match="seven"):
            optimizer.step()
        with pytest.raises(overspill.UsageError, match="zero_grad"):
            optimizer.step()
        optimizer.zero_grad()
        model().backward()
        optimizer.step()


def test_an_exception_in_a_step_reaches_three_ranks_and_training_goes_on():
    on_ranks(3, fail_on_one_rank)


def count_the_work():
    done = []

    class Counts(optim.Adamax):
        def step(self):
            done.extend(p.numel() for p in self.param_groups[0]["params"])
            super().step()

    model = Stack(blocks=6)
    with overspill.offload(model) as engine:
        optimizer = engine.adopt(Counts(model.parameters()))
        done.clear()
        model().backward()
        optimizer.step()
        assert sum(done) == 2 * (WIDTH * WIDTH + WIDTH)


def test_three_ranks_share_the_tensors_out():
    on_ranks(3, count_the_work)


class PeakBytes(TorchDispatchMode):
    """The most bytes of results that are alive at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            storage = result.untyped_storage()
            self.alive[weakref.ref(storage, lambda ref: self.alive.pop(ref, 0))] = storage.nbytes()
            self.most = max(self.most, sum(self.alive.values()))
        return result


def test_memory_does_not_grow_with_the_state(nvme):
    def peak(blocks):
        model = Stack(blocks, width=256)
        with overspill.offload(model, **nvme) as engine:
            optimizer = engine.adopt(optim.Adamax(model.parameters()))
            with PeakBytes() as counter:
                for _ in range(2):
                    model().backward()
                    counter.most = 0
                    optimizer.step()
                    optimizer.zero_grad()
            return counter.most

    assert 4 * 4 * 256 * 256 < peak(16) < 1.05 * peak(2)
