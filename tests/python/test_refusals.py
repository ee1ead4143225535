"""What `offload` will not take."""

import pytest
from torch import nn

import overspill
from twins import (
    Stack,
)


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
