"""What a checkpoint holds besides the engine's state: extras, extra state and owners."""

import collections
import enum
import io
import random

import numpy as np
import pytest
import torch
from torch import nn

import overspill
from overspill._library.checkpoints.extras import pack, unpack
from processes import on_ranks
from twins import Stack, assert_same_bits, whole_state

Point = collections.namedtuple("Point", "x y")


class Phase(enum.IntEnum):
    WARM = 1


class Tags(list):
    pass


VALUES = [
    {"a": [1, 2.5, None, True, "é"], 3: (b"\0\xff", b"", float("inf")), (1, 2): 2**70},
    collections.Counter([2, 2, 5]),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], maxlen=2),
    [{1}, frozenset({2}), range(1, 9, 2), 1j, bytearray(b"a")],
    [Point(1, (2,)), Phase.WARM, Tags("ab")],
    [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu")],
    [np.float64(0.1), np.int8(3), np.bool_(True), np.arange(6).reshape(2, 3).T, np.dtype("u2")],
    [torch.arange(6).view(2, 3).T, torch.tensor(1.5).bfloat16(), torch.tensor([1j]).conj()],
    [torch.empty(0, 2), nn.Parameter(torch.ones(2))],
    [random.getstate(), np.random.get_state()],
]


def test_extras_come_back_with_their_types(scratch):
    engine = overspill.offload(Stack())
    engine.save(scratch, VALUES, VALUES)
    for loaded in engine.load(scratch):
        assert list(map(repr, loaded)) == list(map(repr, VALUES))
        assert list(map(type, loaded[6])) == [Point, Phase, Tags]
        assert np.array_equal(loaded[-1][1][1], VALUES[-1][1][1])
    assert unpack(pack(io.BytesIO(b"a"), ""), "").read() == b"a"
    state = nn.BatchNorm1d(1).state_dict()
    assert unpack(pack(state, ""), "")._metadata == state._metadata


def test_what_cannot_come_back_is_refused_and_the_last_save_stays(scratch):
    engine = overspill.offload(model := Stack())
    engine.save(scratch, "first")
    refusals = {
        r"\['extra'\]\['it'\] is a PosixPath": scratch,
        "factory is code": collections.defaultdict(lambda: 1),
        "holds the model's weights already": model.blocks[0].weight,
        r"Pass its state_dict\(\)": nn.ReLU(),
        "dense tensor": torch.eye(2).to_sparse(),
        "ndarray": np.array([None]),
    }
    for phrase, value in refusals.items():
        with pytest.raises(overspill.ConfigError, match=phrase):
            engine.save(scratch, {"it": value})
    assert engine.load(scratch) == ("first", None)


class Recording(nn.Linear):
    def __init__(self, state=None):
        super().__init__(2, 2)
        self.state, self.given = state, []

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.given.append((state, self.weight.sum().item()))


def restore_extra_state(scratch):
    def start(*states):
        model = nn.Sequential(*map(Recording, states))
        return model, overspill.offload(model)

    model, engine = start(None, None, None)
    states = torch.arange(3), {"rank": engine.rank, "seen": collections.Counter("aa")}, None
    for module, state in zip(model, states, strict=True):
        module.state = state
    engine.save(scratch)
    fresh, loader = start(torch.zeros(1), None, 5)
    loader.load(scratch)
    for module, saved in zip(fresh, model, strict=True):
        assert repr(module.given) == repr([(saved.state, saved.weight.sum().item())])
    plain = overspill.offload(nn.Sequential(*(nn.Linear(2, 2) for _ in states)))
    with pytest.raises(overspill.CheckpointError, match=r"'0\._extra_state'"):
        plain.load(scratch)


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_module_gets_its_extra_state_once_after_its_weights(ranks, scratch):
    on_ranks(ranks, restore_extra_state, scratch)


@pytest.mark.parametrize("wrap", [torch.tensor, float])
def test_what_hooks_add_to_a_state_dict_comes_back(wrap, scratch):
    def save(module, state, prefix, _):
        state[f"{prefix}scale"] = wrap(module.scale)

    def load(module, state, prefix, *_):
        module.scale = float(state.pop(f"{prefix}scale"))

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    for module, scale in zip(model, (5.0, 1.0), strict=True):
        module.scale = scale
        module.register_state_dict_post_hook(save)
        module.register_load_state_dict_pre_hook(load)
    with overspill.offload(model) as engine:
        engine.save(scratch)
        model[0].scale = 1.0
        engine.load(scratch)
    assert [module.scale for module in model] == [5, 1]


class Phases:
    """Steps 0 and 1 are one optimizer's, and steps 2 and 3 another's."""

    def __init__(self, style):
        self.style, self.optimizers = style, {}
        self.engine = overspill.offload(model := Stack())
        self.model = model
        for phase in {"in order": (0, 1), "reversed": (1, 0)}.get(style, ()):
            self.optimizer(phase)

    def optimizer(self, phase):
        if phase not in self.optimizers:
            if self.style == "dropped":
                self.optimizers.clear()
            self.optimizers[phase] = overspill.AdamW(self.model.parameters(), lr=0.1)
        return self.optimizers[phase]

    def train(self, steps):
        for step in steps:
            torch.manual_seed(step)
            self.optimizer(step // 2).backward_and_step(self.model())
            self.optimizer(step // 2).param_groups[0]["lr"] /= 2
        return whole_state(self.engine, self.model)


@pytest.mark.parametrize("style", ["in order", "reversed", "when needed", "dropped"])
@pytest.mark.parametrize(("step", "phase"), [(1, 0), (2, 0), (2, 1), (3, 1)])
def test_a_run_with_two_optimizers_resumes_exactly(style, step, phase, scratch):
    whole, resumed = Phases(style), Phases(style)
    whole.train(range(step))
    whole.optimizer(phase)
    whole.engine.save(scratch)
    resumed.optimizer(phase)
    resumed.engine.load(scratch)
    assert_same_bits(resumed.train(range(step, 4)), expected := whole.train(range(step, 4)))
    assert all(state["step"] == 2 for state in expected.values())


def test_an_optimizer_that_was_replaced_is_still_refused_after_a_load(scratch):
    whole, resumed = Phases("in order"), Phases("in order")
    whole.train(range(3))
    whole.engine.save(scratch)
    resumed.engine.load(scratch)
    with pytest.raises(overspill.UsageError, match="take turns"):
        resumed.train([0])


def test_loaded_moments_go_to_the_optimizer_that_the_program_uses(scratch, caplog):
    run = Phases("when needed")
    run.train([0])
    run.engine.save(scratch)
    expected = run.train([1])
    run.train([2])
    run.engine.load(scratch)  # Back into the first phase, while the second optimizer lives on.
    run.optimizer(0).param_groups[0]["lr"] = 0.05
    assert_same_bits(run.train([1]), expected)

    late = Phases("when needed")
    garbage = overspill.AdamW(late.model.parameters())
    garbage.itself = garbage
    del garbage
    late.engine.load(scratch)
    late.optimizer(0).param_groups[0]["lr"] = 0.05
    assert_same_bits(late.train([1]), expected)

    both = Phases("in order")
    both.train([0])
    both.engine.save(scratch)
    assert not caplog.text
    late.engine.load(scratch)
    assert "earlier optimizer" in caplog.text
