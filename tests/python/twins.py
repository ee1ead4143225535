"""Trains a model with the engine and its twin with plain PyTorch, and compares after each step."""

import copy
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import overspill
from processes import GPUS

LR = 1e-3
VOCABULARY = 257
WIDTH = 67

#: A sum whose terms cancel is left with about this much of their size.
ROUNDING = 4 * torch.finfo(torch.float32).eps

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not GPUS, reason="needs a GPU"))]

torch.backends.cudnn.allow_tf32 = False


def llama_config(**changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 36,
        "intermediate_size": 53,
        "num_hidden_layers": 4,
    }
    heads = {
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "architectures": ["LlamaForCausalLM"],
    }
    return transformers.LlamaConfig(**sizes | heads | changes)


def llama(**changes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(llama_config(**changes))


def checkpointed(model, *, reentrant):
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    return model


def device_of(model):
    return next(model.parameters()).device


def tokens(model, rows=2, length=9):
    return torch.randint(VOCABULARY, (rows, length)).to(device_of(model))


def language_loss(model, rank=0):
    ids = tokens(model)
    return model(input_ids=ids, labels=ids, use_cache=False).loss


class Stack(nn.Module):
    """Blocks that the caller picks. Each is wide enough to reach the shards of three ranks."""

    def __init__(self, blocks=5, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.width = width
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))

    def forward(self, path=None):
        x = torch.randn(3, self.width).to(self.blocks[0].weight.device, self.blocks[0].weight.dtype)
        for index in range(len(self.blocks)) if path is None else path:
            x = x + self.blocks[index](x).tanh()
        return x.square().mean()


def stack_loss(model, rank=0):
    return model()


class LiveResults(TorchDispatchMode):
    """Counts the results of these operations, as large as a `Stack`'s weights, alive at once."""

    def __init__(self, *operations):
        super().__init__()
        self.operations, self.alive, self.most = operations, [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in self.operations and result.shape == (WIDTH, WIDTH):
            self.alive = [ref for ref in self.alive if ref() is not None]
            self.alive.append(weakref.ref(result.untyped_storage()))
            self.most = max(self.most, len(self.alive))
        return result


def relative_error(values, expected):
    values, expected = (
        torch.cat([t.flatten().cpu().double() for t in ts]) for ts in (values, expected)
    )
    return float((values - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_same_moments(key, moments, expected):
    """Over the whole model, and then for each tensor, so that a small one cannot hide.

    Some gradients are zero in exact arithmetic, such as that of a bias which a softmax cancels.
    Both sides then hold only rounding errors, and the engine's must be as small as those.
    """

    def size(moment):
        gradient = moment.double().sqrt() if key == "exp_avg_sq" else moment.double()
        return float(gradient.norm()) / max(1, gradient.numel()) ** 0.5

    assert relative_error(moments.values(), expected.values()) < 2e-3, key
    zero = ROUNDING * max(map(size, expected.values()))
    for name, moment in moments.items():
        error = relative_error([moment], [expected[name]])
        both_zero = max(size(moment), size(expected[name])) <= zero
        assert error < 2e-3 or both_zero, f"{key} of {name} is off by {error:.2g}"


def whole_state(engine, model):
    return {name: engine.full_state(parameter) for name, parameter in model.named_parameters()}


def assert_same_bits(state, expected):
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


class Twins:
    """A loss is a function of a model and a rank. Each call starts from its own seed."""

    def __init__(self, model, *, reference=None, groups=None, lr=LR, **settings):
        self.reference = copy.deepcopy(model) if reference is None else reference
        self.model = model
        self.engine = overspill.offload(model, **{"timeout": 120} | settings)
        self.reference.to(self.engine.device)
        groups = groups or (lambda model: model.parameters())
        self.optimizer = overspill.AdamW(groups(model), lr=lr)
        self.reference_optimizer = torch.optim.AdamW(groups(self.reference), lr=lr, foreach=False)
        self.lr = lr
        self.calls = 0

    def losses(self, loss_of):
        """This rank's loss, and the reference's mean over the ranks."""
        self.calls += 1
        expected = []
        for rank in range(self.engine.world_size):
            torch.manual_seed(self.calls * 8 + rank)
            expected.append(loss_of(self.reference, rank))
        torch.manual_seed(self.calls * 8 + self.engine.rank)
        loss = loss_of(self.model, self.engine.rank)
        torch.testing.assert_close(loss, expected[self.engine.rank], rtol=1e-4, atol=1e-7)
        return loss, sum(expected) / len(expected)

    def backward(self, loss_of=language_loss):
        for loss in self.losses(loss_of):
            loss.backward()

    def clip(self, max_norm):
        norm = self.engine.clip_grad_norm_(max_norm)
        expected = nn.utils.clip_grad_norm_(self.reference.parameters(), max_norm)
        torch.testing.assert_close(norm.cpu(), expected.cpu(), rtol=1e-3, atol=0)
        return float(norm)

    def step(self):
        self.optimizer.step()
        self._step_reference()

    def backward_and_step(self, loss_of=language_loss):
        loss, expected = self.losses(loss_of)
        self.optimizer.backward_and_step(loss)
        expected.backward()
        self._step_reference()

    def train(self, loss_of=language_loss):
        """Both timings, with and without clipping, and one step that nothing looks at."""
        self.backward_and_step(loss_of)
        self.check()
        self.backward(loss_of)
        self.step()
        self.backward(loss_of)
        self.backward(loss_of)
        self.clip(0.05)
        self.step()
        self.check()
        self.backward(loss_of)
        self.backward_and_step(loss_of)
        self.check()
        return self

    def check(self, weights=True):
        ours, theirs = {"exp_avg": {}, "exp_avg_sq": {}}, {"exp_avg": {}, "exp_avg_sq": {}}
        pairs = zip(self.model.named_parameters(), self.reference.parameters(), strict=True)
        for (name, parameter), twin in pairs:
            state, expected = (
                self.engine.full_state(parameter),
                self.reference_optimizer.state.get(twin, {}),
            )
            assert state["step"] == expected.get("step", 0), name
            close = torch.allclose(state["weight"], twin.cpu().float(), rtol=0, atol=self.lr / 2)
            assert close or not weights, name
            for key in ours:
                ours[key][name] = state[key]
                theirs[key][name] = expected.get(key, torch.zeros_like(twin))
        for key in ours:
            assert_same_moments(key, ours[key], theirs[key])

    def _step_reference(self):
        gradients = [p.grad for p in self.reference.parameters() if p.grad is not None]
        norm = float(nn.utils.get_total_norm(gradients))
        assert abs(self.optimizer.grad_norm - norm) <= 1e-3 * norm
        self.reference_optimizer.step()
        self.reference_optimizer.zero_grad()
