"""Compiled blocks: their graphs, their results, and the weights that they are lent."""

import copy

import peft
import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import overspill
from overspill._library.modules.compiling import compile_blocks
from overspill._library.parameters import leases
from processes import on_ranks
from twins import (
    WIDTH,
    Stack,
    Twins,
    assert_same_bits,
    checkpointed,
    device_of,
    language_loss,
    llama,
    stack_loss,
)


class Graphs(list):
    """A backend that keeps the number of products in each graph."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self):
        torch.compiler.reset()
        counters.clear()

    def __call__(self, graph, inputs):
        nodes = [node for part in graph.modules() for node in part.graph.nodes]
        self.append(sum(node.target is nn.functional.linear for node in nodes))
        return aot_eager(graph, inputs)

    def require(self, *products):
        assert list(self) == list(products)
        assert not counters["graph_break"]


@pytest.fixture
def recalls(monkeypatch):
    """The sizes of the views that outlived their lease, and so were copied."""
    sizes, swap = [], leases._SWAP
    if swap is None:
        pytest.skip("this PyTorch is lent copies")
    monkeypatch.setattr(leases, "_SWAP", lambda old, new: (sizes.append(len(old)), swap(old, new)))
    return sizes


def train_llama(nvme, when, reentrant):
    graphs, model = Graphs(), llama(num_hidden_layers=6)
    if reentrant is not None:
        checkpointed(model, reentrant=reentrant)
    reference = copy.deepcopy(model)
    if when == "before":
        compile_blocks(model, backend=graphs, fullgraph=True)
    twins = Twins(model, reference=reference, **nvme)
    if when == "after":
        compile_blocks(model, backend=graphs, fullgraph=True)
    if when == "whole":
        twins.model = torch.compile(model, backend=graphs, fullgraph=True)
    twins.train()
    assert twins.engine.stats()["updates_in_backward"]
    # Where transformers checkpoints from outside a block, its first call is without gradients.
    graphs.require(*[7] * (len(graphs) if reentrant and len(graphs) == 2 else 1))


@pytest.mark.parametrize(
    ("when", "reentrant"), [("before", None), ("after", False), ("whole", False), ("before", True)]
)
def test_all_blocks_share_one_graph_and_no_weight_is_copied(when, reentrant, nvme, recalls):
    train_llama(nvme, when, reentrant)
    assert not recalls


def test_compiled_blocks_on_two_ranks(nvme):
    on_ranks(2, train_llama, nvme, "whole", False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Tower(Stack):
    def __init__(self, blocks=6, recomputed=False):
        super().__init__(blocks=0)
        self.recomputed = recomputed
        self.blocks.extend(Block() for _ in range(blocks))

    def forward(self):
        x = torch.randn(3, WIDTH).to(device_of(self)).requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputed else block(x)
        return x.square().mean()


def each(change):
    def apply(model, **options):
        for index, block in enumerate(model.blocks):
            model.blocks[index] = change(block, **options) or block

    return apply


SPELLINGS = {
    "method": (each(nn.Module.compile), 2),
    "forward": (each(lambda b, **o: setattr(b, "forward", torch.compile(b.forward, **o))), 2),
    "wrapper": (each(torch.compile), 2),
    "layer": (each(lambda block, **options: block.down.compile(**options)), 1),
    "model's method": (nn.Module.compile, 2),
    "model": (torch.compile, 2),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_way_to_compile_gives_one_graph_that_recomputation_uses(spelling, when, nvme, recalls):
    graphs, model = Graphs(), Tower(recomputed=True)
    how, products = SPELLINGS[spelling]
    if when == "before":
        model = how(model, backend=graphs, fullgraph=True) or model
    twins = Twins(model, reference=Tower(), **nvme)
    if when == "after":
        twins.model = how(model, backend=graphs, fullgraph=spelling != "forward") or model
    twins.train(stack_loss)
    assert list(graphs) == [products]
    assert not recalls


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_block_that_is_several_units_is_one_graph_if_all_can_be_on_lease(when, recalls):
    graphs, model = Graphs(), Stack(blocks=0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)) for _ in range(3))
    model.blocks.extend(layers)
    reference, compile_all = copy.deepcopy(model), each(nn.Module.compile)
    if when == "before":
        compile_all(model, backend=graphs, fullgraph=True)
    twins = Twins(model, reference=reference, units=nn.Linear)
    if when == "after":
        compile_all(model, backend=graphs, fullgraph=True)
    x = torch.ones(2, WIDTH, device=twins.engine.device, requires_grad=True)
    twins.train(lambda model, _: sum(block(x) for block in model.blocks).square().mean())
    graphs.require(2)
    assert not recalls


def test_a_compiled_function_that_calls_the_model_compiles_its_blocks(nvme):
    graphs, twins = Graphs(), Twins(Tower(), **nvme)
    compiled = torch.compile(lambda model: model() * 2, backend=graphs)
    twins.train(lambda model, _: compiled(model) if model is twins.model else model() * 2)
    assert sorted(graphs) == [0, 2]


def test_inductor_matches_the_uncompiled_model(nvme, recalls):
    torch.compiler.reset()
    twins = Twins(Tower(), **nvme)
    twins.model.compile(fullgraph=True)
    twins.train(stack_loss)
    assert not recalls


def test_adapters_ties_evaluation_and_moved_activations(nvme, recalls):
    graphs, model = Graphs(), llama()
    layers = model.model.layers
    layers[3].mlp.up_proj.weight = layers[0].mlp.up_proj.weight
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.enable_input_require_grads()
    twins = Twins(model, activations="nvme", tokens=18, **nvme)
    compile_blocks(model, backend=graphs, fullgraph=True)
    twins.train()
    model.disable_input_require_grads()
    with torch.inference_mode():
        twins.losses(language_loss)
    graphs.require(9, 9)
    assert not recalls


class Odd(nn.Linear):
    """Does one odd thing with its weight."""

    def __init__(self, habit):
        super().__init__(WIDTH, WIDTH)
        self.habit, self.kept = habit, None

    def forward(self, x):
        return self.habit(self, x)


def odd_stack(habit, nvme, **options):
    torch.compiler.reset()
    model = Stack(blocks=0)
    model.blocks.extend(Odd(habit) for _ in range(8))
    twins = Twins(model, **nvme)
    compile_blocks(model, **{"backend": "aot_eager"} | options)
    return twins


def keeps_a_view(layer, x):
    if layer.kept is None:
        layer.kept = layer.weight.detach().T
    return x @ layer.kept + x @ layer.weight + layer.bias


@pytest.mark.parametrize("lends", ["views", "copies"])
def test_a_view_that_outlives_its_call_leaves_the_slot_and_follows_updates(
    lends, nvme, monkeypatch
):
    if lends == "copies":
        monkeypatch.setattr(leases, "_SWAP", None)
    twins = odd_stack(keeps_a_view, nvme).train(stack_loss)
    twins.losses(stack_loss)
    expected = [twins.engine.full_state(block.weight)["weight"].T for block in twins.model.blocks]
    twins.engine.close()
    assert_same_bits([block.kept.cpu() for block in twins.model.blocks], expected)


def edits(layer, x):
    layer.bias.data.mul_(0.5)
    return nn.functional.linear(x, layer.weight, layer.bias)


def assigns(layer, x):
    layer.bias.data = layer.bias.data * 0.5
    return nn.functional.linear(x, layer.weight, layer.bias)


def assigns_and_puts_back(layer, x):
    before = layer.bias.data
    layer.bias.data = before * 0.5
    result = x @ layer.weight + layer.bias
    layer.bias.data = before
    return result


@pytest.mark.parametrize("habit", [edits, assigns, assigns_and_puts_back])
@pytest.mark.parametrize("way", ["aot_eager", "eager", "skipped"])
def test_an_edit_in_compiled_code_reaches_the_engine(habit, way, nvme):
    if way == "skipped":
        habit, way = torch.compiler.disable(habit), "aot_eager"
    odd_stack(habit, nvme, backend=way).train(stack_loss)
    assert torch.Tensor.data is torch._C.TensorBase.data


def test_a_block_that_uses_data_has_no_graph_break(nvme):
    graphs = Graphs()
    odd_stack(edits, nvme, backend=graphs, fullgraph=True).train(stack_loss)
    graphs.require(1, 1)  # The first block's input needs no gradient.


def test_compiled_code_cannot_give_a_weight_another_shape(nvme):
    def shortens(layer, x):
        layer.bias.data = layer.bias.data[:1]
        return x

    with pytest.raises(overspill.UsageError, match=r"blocks.0.bias.*shape, dtype and device"):
        odd_stack(torch.compiler.disable(shortens), nvme).model()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_layer_sees_the_attributes_of_its_parameters(compiled, nvme):
    def scales(layer, x):
        return x @ layer.weight * getattr(layer.weight, "multiplier", 1) + layer.bias

    twins = odd_stack(scales, nvme, disable=not compiled)
    for block in (*twins.model.blocks, *twins.reference.blocks):
        block.weight.multiplier = 3
    twins.train(stack_loss)


def test_an_edit_that_changes_nothing_is_written_only_the_first_time(nvme):
    twins = odd_stack(lambda layer, x: x + layer.bias.data.clamp_(-9, 9), nvme)
    written = []
    for _ in range(2):
        twins.losses(stack_loss)
        twins.engine.synchronize()
        written.append(twins.engine.stats()["nvme_written_bytes"])
    assert written[0] == written[1]


def edit_by_rank(nvme):
    twins = odd_stack(lambda layer, x: x + layer.bias.data.add_(x[0]), nvme)
    torch.manual_seed(twins.engine.rank)
    with pytest.raises(overspill.UsageError, match="same edit on every rank"):
        twins.model()
    bias = twins.model.blocks[0].bias
    assert_same_bits(bias.detach().clone().cpu(), twins.engine.full_state(bias)["weight"])


def test_an_edit_in_compiled_code_that_differs_between_ranks_raises_on_all(nvme):
    on_ranks(2, edit_by_rank, nvme)


def breaks(layer, x):
    x = checkpoint(
        lambda x: torch._dynamo.graph_break() or x @ layer.weight, x, use_reentrant=False
    )
    torch._dynamo.graph_break()
    return (x.tanh() @ layer.weight.T) * layer.bias


def test_a_block_with_graph_breaks(nvme, recalls):
    odd_stack(breaks, nvme).train(stack_loss)
    assert not recalls


def test_backward_refuses_weights_that_changed_and_a_failed_call_leaves_no_lease(nvme):
    twins = odd_stack(nn.Linear.forward, nvme)
    loss = twins.model()
    twins.backward_and_step(stack_loss)
    with pytest.raises(overspill.UsageError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError):
        twins.model.blocks[0](torch.ones(2, 3, device=twins.engine.device))
    twins.optimizer.zero_grad()
    twins.train(stack_loss)


def test_a_compiled_hook_that_sees_guards_is_right(nvme):
    torch.compiler.reset()
    twins = Twins(Stack(), **nvme)
    for block in (*twins.model.blocks, *twins.reference.blocks):
        block.register_forward_hook(lambda block, _, y: (y @ block.weight.T).sin() * block.bias)
    compile_blocks(twins.model, backend="aot_eager")
    twins.train(stack_loss)


def test_cuda_graphs_are_refused(monkeypatch):
    twins = Twins(Stack())
    for options in ({"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}):
        with pytest.raises(overspill.ConfigError, match="no-cudagraphs"):
            compile_blocks(twins.model, **options)
        with pytest.raises(overspill.ConfigError, match="no-cudagraphs"):
            torch.compile(twins.model, **options)()
    compile_blocks(twins.model, backend="eager")
    with monkeypatch.context() as patch:
        patch.setattr(leases, "current_stream", lambda device: 7)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(overspill.UsageError, match="CUDA graph"):
            twins.model()
    twins.train(stack_loss)


def test_export_is_refused_with_a_remedy_that_works():
    model = Block()
    x = torch.ones(WIDTH, device=overspill.offload(model).device)
    with pytest.raises(overspill.UsageError, match=r"copy\.deepcopy"):
        torch.export.export(model, (x,))
    exported = torch.export.export(copy.deepcopy(model), (x,)).module()
    torch.testing.assert_close(exported(x), model(x))


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_pass_without_gradients_does_not_change_how_blocks_are_recomputed(compiled_first):
    twins = Twins(Tower(recomputed=True), reference=Tower())
    ways = [torch.compile(twins.model, backend=Graphs()), twins.model]
    for trained, evaluated in (ways, ways[::-1])[:: 1 if compiled_first else -1]:
        twins.model = trained
        losses = [*twins.losses(stack_loss), *twins.losses(stack_loss)]
        with torch.no_grad():
            evaluated()
        sum(losses).backward()
        twins.step()
        twins.check()


def test_compiled_and_uncompiled_passes_before_one_backward_are_refused():
    model = Tower(recomputed=True)
    with overspill.offload(model):
        loss = torch.compile(model, backend=Graphs())() + model()
        with pytest.raises(overspill.UsageError, match="both compiled and uncompiled"):
            loss.backward()
