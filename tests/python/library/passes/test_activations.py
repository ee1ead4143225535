"""What forward keeps for backward, when the plan moves it off the device."""

import contextlib
import copy
import gc
import itertools
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import overspill
from library.passes.test_interrupts import interrupt
from processes import on_ranks
from twins import Twins, assert_same_bits, checkpointed, device_of, llama, tokens, whole_state

ROWS, WIDTH, DEPTH = 64, 128, 6
BYTES = ROWS * WIDTH * 4


class Deep(nn.Module):
    """Each block's input is also saved by `between`. `inputs` shows which are still in memory."""

    def __init__(self, between=torch.sin):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.between = between
        self.inputs = []

    def forward(self, rows=ROWS):
        x = torch.linspace(-1, 1, rows * WIDTH).view(rows, WIDTH).to(device_of(self)).clone()
        self.inputs = []
        for block in self.blocks:
            self.inputs.append(weakref.ref(x.untyped_storage()))
            x = block(x) + self.between(x)
        return x.mean()

    def on_device(self):
        return [reference() is not None for reference in self.inputs]


#: The last input is in use until forward ends, and nothing is saved after that.
ONLY_THE_LAST = [False] * (DEPTH - 1) + [True]


@pytest.fixture
def away(scratch):
    return {"activations": "nvme", "nvme_dirs": [scratch], "tokens": ROWS}


def written(engine):
    engine.synchronize()
    return engine.stats()["nvme_written_bytes"]


def assert_moving_changes_no_bit(make, work, away):
    """`work` runs the model's passes. One step then turns its gradients into state."""

    def run(settings):
        model = make()
        with overspill.offload(model, **away | settings) as engine:
            seen = work(model)
            overspill.AdamW(model.parameters()).step()
            return (seen, whole_state(engine, model)), written(engine)

    (moved, bytes_moved), (kept, bytes_kept) = run({}), run({"activations": "device"})
    assert bytes_moved > 0 == bytes_kept
    assert_same_bits(moved, kept)


def train_llama(scratch, home, reentrant, autocast):
    def run(activations):
        model = llama(attention_dropout=0.1, attn_implementation="eager")
        model = model if reentrant is None else checkpointed(model, reentrant=reentrant)
        settings = {"activations": activations, "tokens": 128, "nvme_dirs": [scratch], "stage": 3}
        with overspill.offload(model, **settings) as engine:
            optimizer, losses = overspill.AdamW(model.parameters()), []
            torch.manual_seed(engine.rank)
            for step in range(3):
                ids = tokens(model, 2, 64 - 20 * engine.rank)
                with torch.autocast(engine.device.type, torch.bfloat16, enabled=autocast):
                    losses.append(model(input_ids=ids, labels=ids, use_cache=False).loss)
                if step == 1:
                    optimizer.backward_and_step(losses[-1])
                else:
                    losses[-1].backward()
                    engine.clip_grad_norm_(0.1)
                    optimizer.step()
            engine.synchronize()
            return (losses, whole_state(engine, model)), engine.stats()

    (moved, stats), (kept, baseline) = run(home), run("device")
    assert_same_bits(moved, kept)
    three_inputs_a_step = 3 * 3 * 88 * 36 * 4
    assert stats["from_device_bytes"] - baseline["from_device_bytes"] >= three_inputs_a_step
    assert (stats["nvme_written_bytes"] > 0) == (home == "nvme")


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(("home", "autocast"), [("host", False), ("nvme", True)])
def test_moved_activations_give_the_same_bits(home, autocast, reentrant, scratch):
    train_llama(scratch, home, reentrant, autocast)


def test_two_ranks_may_keep_different_amounts(scratch):
    on_ranks(2, train_llama, scratch, "nvme", False, False)


def test_training_matches_pytorch_with_everything_on_the_drives(nvme):
    twins = Twins(llama(), **nvme, activations="nvme", tokens=18).train()
    assert twins.engine.plan.kept_activation_bytes["nvme"] > 0


def test_a_tensor_leaves_the_device_once_however_often_it_is_saved(away):
    table = torch.rand(ROWS, WIDTH)
    model = Deep(lambda x: x[:, :1] * x.T.sin().T + x * table)
    with overspill.offload(model, **away | {"tokens": 2 * ROWS}) as engine:
        table = table.to(engine.device)
        loss = model()
        assert model.on_device()[:-1] == ONLY_THE_LAST[:-1]
        # Inputs and sines, but neither the shared table nor a weight. The first x needs no sine.
        assert written(engine) == (2 * (DEPTH - 1) - 1) * BYTES
        loss.backward()


def test_on_the_cpu_freed_memory_goes_back_to_the_system_in_both_passes(away):
    model, rows = Deep(), 2**20 // (4 * WIDTH)
    trim = mock.patch("overspill._library.activations.stashes.release_free_pages")
    with overspill.offload(model, **away | {"tokens": rows // 4, "device": "cpu"}), trim as trimmed:
        loss = model(rows)
        in_forward = trimmed.call_count
        loss.backward()
    assert 0 < in_forward < trimmed.call_count


def test_small_tensors_share_pages(away):
    model = Deep()
    with overspill.offload(model, **away | {"tokens": 6 * ROWS}) as engine:
        assert 2 * BYTES <= engine.plan._activation_page_bytes < 3 * BYTES
        loss = model()
        assert model.on_device() == [False] * 4 + [True] * 2
        loss.backward()
    assert_moving_changes_no_bit(
        lambda: Deep(lambda x: checkpoint(absolute_view, x, use_reentrant=False)),
        lambda model: model().backward(),
        away | {"tokens": 6 * ROWS},
    )


def absolute_view(x):
    return x.as_strided(x.shape, x.stride(), 0).sin()


class Inspect(torch.autograd.Function):
    """Requires that backward gets exactly what forward saved."""

    @staticmethod
    def forward(ctx, x, *others):
        ctx.save_for_backward(*others)
        ctx.expected = [(Inspect.form(t), t.clone()) for t in others]
        return x.clone()

    @staticmethod
    def form(t):
        strided = t.layout == torch.strided
        return t.dtype, t.device, t.layout, strided and (t.stride(), t.storage_offset())

    @staticmethod
    def backward(ctx, gradient):
        for tensor, (form, values) in zip(ctx.saved_tensors, ctx.expected, strict=True):
            assert Inspect.form(tensor) == form
            assert tensor.is_meta or torch.equal(tensor.to_dense(), values.to_dense())
        return gradient, *[None] * len(ctx.expected)


def test_every_kind_of_tensor_comes_back_as_it_was(away):
    def between(x):
        y = x.detach()
        views = (2 * y).T, (3 * y)[5:, ::3], (4 * y)[0].expand(9, -1), (5 * y).unfold(1, 4, 2)
        complex_ones = torch.complex(y, y).conj(), torch.complex(y, y).conj().imag
        others = y > 0, y.double(), y.to_sparse(), y[:0].clone(), y.sum(), y.to("meta")
        borrowed = torch.from_numpy(y.cpu().numpy().copy())
        return Inspect.apply(x, *views, *complex_ones, *others, borrowed) + torch.vmap(torch.sin)(x)

    assert_moving_changes_no_bit(
        lambda: Deep(between), lambda model: model().backward(), away | {"tokens": 4 * ROWS}
    )


def several_forwards(model):
    first, second, third = model(), model(ROWS // 2), model()
    second.backward()
    (first + third).backward()


def more_tokens_than_planned(model):
    model(5 * ROWS).backward()


def retained_graph(model):
    loss = model()
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def second_derivative(model):
    loss, bias = model(), model.blocks[0].bias
    (gradient,) = torch.autograd.grad(loss, bias, create_graph=True)
    gradient.square().sum().backward()


def other_threads(model):
    def in_a_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    losses = []
    in_a_thread(lambda: losses.append(model()))
    in_a_thread(model)
    in_a_thread(lambda: losses.pop().backward())
    assert not losses and model.blocks[0].weight.grad is not None


@pytest.mark.parametrize(
    "work",
    [several_forwards, more_tokens_than_planned, retained_graph, second_derivative, other_threads],
)
def test_other_orders_of_passes_give_the_same_bits(work, away):
    assert_moving_changes_no_bit(Deep, work, away)


def test_what_has_no_room_stays_on_the_device(away):
    model = Deep()
    with overspill.offload(model, **away):
        loss = model(6 * ROWS)
        assert model.on_device() == sorted(model.on_device()) and 1 < sum(model.on_device()) < DEPTH
        loss.backward()


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collections")
def test_a_forward_that_is_dropped_or_fails_gives_back_its_room_at_once(away):
    model = Deep(torch.tanh)  # It saves its own result, which could make a cycle.
    with overspill.offload(model, **away):
        for _ in range(4):
            model()
            assert not any(model.on_device())
            failure = model.blocks[-1].register_forward_hook(lambda *_: 1 / 0)
            with failure, contextlib.suppress(ZeroDivisionError):
                model()
        with torch.autograd.graph.disable_saved_tensors_hooks("A hook is left."):
            model().backward()
        loss = model()
        assert model.on_device()[:-1] == ONLY_THE_LAST[:-1]
        loss.backward()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_no_hook_and_takes_no_room():
    model = Deep()
    with overspill.offload(model, activations="host", tokens=ROWS, device="cpu") as engine:
        model().backward()
        norm = engine.clip_grad_norm_(1)
        for place in itertools.count(step=13):
            if not interrupt(lambda: model().backward(), [place]):
                break
            with torch.autograd.graph.disable_saved_tensors_hooks("A hook is left."):
                model.zero_grad()
            loss = model()
            assert model.on_device()[:-1] == ONLY_THE_LAST[:-1], place
            loss.backward()
            assert engine.clip_grad_norm_(1) == norm
        assert place > 500


def test_a_retained_graph_does_not_gather_on_the_device(away):
    fetched = []

    class Note(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            fetched.append(weakref.ref(ctx.saved_tensors[0].untyped_storage()))
            return gradient

    model = Deep(Note.apply)
    with overspill.offload(model, **away):
        loss = model()
        loss.backward(retain_graph=True)
        assert [reference() is None for reference in fetched] == [False, True, True, True, False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_moves_nothing(mode, away):
    model = Deep()
    with overspill.offload(model, **away) as engine, mode():
        model()
        assert written(engine) == 0


def test_a_users_own_hooks_win(away):
    model, packed = Deep(), []
    with overspill.offload(model, **away) as engine:
        with saved_tensors_hooks(lambda t: packed.append(t.shape) or t.detach(), lambda t: t):
            loss = model()
        assert packed.count((ROWS, WIDTH)) == 2 * DEPTH - 1 and written(engine) == 0
        loss.backward()


@pytest.mark.parametrize("rows", [ROWS, 1])
def test_a_change_in_place_is_refused_as_autograd_would(rows, away):
    def between(x):
        y = x[:rows, :99] + 1
        result = y.sin().sum()
        y.add_(1)
        return result

    model = Deep(between)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        copy.deepcopy(model)().backward()
    refusal = pytest.raises(overspill.UsageError, match=rf"\[{rows}, 99\].*modified by an inplace")
    with overspill.offload(model, **away), refusal:
        model().backward()


def test_a_change_that_autograd_cannot_see_reaches_backward_as_it_would(away):
    def between(x):
        y = x + 1
        result = y.sin() + x.cos()
        y.data.mul_(2)
        return result

    assert_moving_changes_no_bit(lambda: Deep(between), lambda model: model().backward(), away)


def test_a_graph_from_before_a_step_is_refused(away):
    model = Deep()
    with overspill.offload(model, **away):
        stale = model()
        overspill.AdamW(model.parameters()).backward_and_step(model())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


def test_after_close_a_saved_tensor_is_an_error(away):
    nodes = []

    def between(x):
        nodes.append((result := x.sin()).grad_fn)
        return result

    model = Deep(between)
    with overspill.offload(model, **away):
        loss = model()
    for use in (loss.backward, lambda: nodes[1]._saved_self):
        with pytest.raises(overspill.UsageError, match="closed"):
            use()


def kept_by(model, **settings):
    with overspill.offload(model, **settings) as engine:
        return engine.plan.kept_activation_bytes


def test_auto_moves_only_what_does_not_fit_and_only_if_the_tokens_are_known():
    small = {"activation_memory": 3 * BYTES}
    assert kept_by(Deep(), **small) == {"device": 0, "host": 0, "nvme": 0}
    assert kept_by(Deep(), tokens=ROWS) == {"device": DEPTH * BYTES, "host": 0, "nvme": 0}
    model = Deep()
    with overspill.offload(model, tokens=ROWS, **small) as engine:
        kept, loss = engine.plan.kept_activation_bytes, model()
        assert 0 < kept["device"] <= 3 * BYTES and kept["device"] + kept["host"] == DEPTH * BYTES
        assert model.on_device() == sorted(model.on_device()) and sum(model.on_device()) <= 3
        loss.backward()
    assert kept_by(Deep(), activations="host") == kept_by(Deep(), activations="host", tokens=4096)
    assert not any(kept_by(Deep().requires_grad_(False), tokens=ROWS, **small).values())


def test_nothing_is_hooked_unless_something_moves():
    model = Deep()
    with overspill.offload(model, tokens=ROWS), mock.patch.object(saved_tensors_hooks, "__enter__"):
        model().backward()
        saved_tensors_hooks.__enter__.assert_not_called()


def test_a_hint_that_cannot_be_met_warns_but_a_named_home_is_refused(caplog):
    for home, tokens_hinted in itertools.product(["auto", "device"], [ROWS, 10**9]):
        caplog.clear()
        kept = kept_by(Deep(), tokens=tokens_hinted, host_memory="50MB", activations=home)
        assert kept["host"] == kept["nvme"] == 0
        assert ("has no room for that" in caplog.text) == (tokens_hinted > ROWS)
    with pytest.raises(overspill.CapacityError, match="host"):
        kept_by(Deep(), tokens=10**9, host_memory="50MB", activations="host")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("recomputes", [False, True])
def test_the_planned_room_holds_what_the_blocks_keep(recomputes, dtype, away):
    model = llama(hidden_size=96, intermediate_size=256, num_hidden_layers=8).to(dtype)
    model = checkpointed(model, reentrant=False) if recomputes else model
    inputs = []
    for block in model.model.layers:
        watched = block if recomputes else block.mlp.down_proj
        watched.register_forward_pre_hook(
            lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
        )
    with overspill.offload(model, **away | {"tokens": 256}) as engine:
        ids = tokens(model, 2, 128)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        assert [reference() for reference in inputs[:-1]] == [None] * 7
        assert written(engine) > engine.plan.kept_activation_bytes["nvme"] / 2
        loss.backward()
        assert 0 < engine.stats()["nvme_read_bytes"] <= written(engine)  # No prefetch was wasted.
