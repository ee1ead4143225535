"""What `offload` will not take, and what an offloaded model refuses."""

import copy
import gc
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import overspill
from integrations.trainers.test_trainer import launched
from processes import GPUS
from twins import Stack, Twins, stack_loss


def sharing_memory():
    model = Stack()
    model.blocks[1].weight.data = model.blocks[0].weight.data
    return model


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (lambda: Stack().half(), {}, r"blocks\.0\.weight' is torch\.float16.*bfloat16"),
        (lambda: Stack().to("meta"), {}, "has no value"),
        (lambda: nn.LazyLinear(3), {}, "no shape yet"),
        (sharing_memory, {}, "share memory"),
        (nn.ReLU, {}, "no parameters"),
        (Stack, {"units": [nn.Conv1d]}, "Conv1d"),
        (Stack, {"optimiser": "host"}, "Did you mean 'optimizer'"),
        (Stack, {"weights": "nvme"}, "nvme_dirs"),
        (Stack, {"nvme_dirs": ["/proc/scratch"]}, "/proc/scratch"),
        (Stack, {"device_memory": "1kB"}, r"needs .* and has 1 kB.*device_memory=\d+"),
    ],
)
def test_what_cannot_be_offloaded_is_named_and_left_as_it_was(build, settings, message):
    model = build()
    with pytest.raises((overspill.ConfigError, overspill.CapacityError), match=message):
        overspill.offload(model, **settings)
    assert all(type(p) in (nn.Parameter, nn.UninitializedParameter) for p in model.parameters())


def wrap_for_data_parallelism():
    import accelerate
    from torch.distributed.fsdp import fully_shard

    def refused(wrapper):
        return pytest.raises(overspill.UsageError, match=f"^{wrapper} cannot.*overspill.accelerate")

    stock = accelerate.Accelerator(cpu=not GPUS)
    assert dist.get_world_size() == int(os.environ["WORLD_SIZE"])
    twins = Twins(Stack())
    with refused("DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(nn.Sequential(twins.model))
    with refused("DistributedDataParallel"):
        stock.prepare(twins.model)
    with refused("DataParallel"):
        nn.DataParallel(twins.model)
    wrapped = stock.prepare(Stack())  # Other models are left alone.
    with refused("DistributedDataParallel"):
        overspill.offload(wrapped)
    twins.train(stack_loss)
    with refused("FSDP"):
        overspill.offload(fully_shard(Stack()))
    with refused("FSDP"):
        fully_shard(twins.model)()


def test_wrappers_for_data_parallelism_are_refused_on_two_ranks():
    launched(2, wrap_for_data_parallelism)


@pytest.mark.parametrize(
    "use",
    [
        lambda optimizer, weight: optimizer.state[weight],
        lambda optimizer, weight: optimizer.state.clear(),
        lambda optimizer, weight: optimizer.state.pop(weight, None),
        lambda optimizer, weight: setattr(optimizer, "state", {}),
        lambda optimizer, weight: copy.deepcopy(optimizer),
        lambda optimizer, weight: pickle.dumps(optimizer),
    ],
)
def test_the_optimizers_state_cannot_be_read_reset_or_copied_past_the_engine(use):
    model = Stack()
    with overspill.offload(model), pytest.raises(overspill.UsageError, match=r"engine.*Engine\."):
        use(overspill.AdamW(model.parameters()), model.blocks[0].weight)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adafactor"])
def test_an_optimizer_that_was_not_adopted_raises_and_changes_nothing(name):
    twins = Twins(Stack())
    with twins.engine:
        twins.backward(stack_loss)
        with pytest.raises(overspill.UsageError, match=r"engine\.adopt"):
            getattr(torch.optim, name)(twins.model.parameters()).step()
        twins.step()
        twins.check()


def test_collecting_an_engine_does_not_disturb_the_building_of_another_model():
    engines = [overspill.offload(torch.nn.Linear(4, 4))]

    def collect(*_):
        engines.clear()
        gc.collect()

    register = torch.nn.modules.module.register_module_module_registration_hook
    # PyTorch notices a removed hook only if another one is still to come.
    with register(collect), register(lambda *_: None):
        assert len(torch.nn.Sequential(torch.nn.ReLU())) == 1
    assert not engines
