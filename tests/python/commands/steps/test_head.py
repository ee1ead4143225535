"""The loss that `overspill train` takes in chunks, and its estimate of PyTorch's memory."""

import copy
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import overspill
from integrations.models.test_architectures import DECODER, ENCODER, build
from overspill._commands.cli.arguments import parse
from overspill._commands.data.layouts import IGNORED
from overspill._commands.jobs.job import read_job
from overspill._commands.planning.workload import Workload
from overspill._commands.steps import loop
from overspill._commands.steps.head import CHUNK_LOGITS, chunk_tokens
from overspill._commands.steps.loss import summed_loss
from processes import GPUS, on_ranks
from twins import Twins, llama, llama_config, relative_error, tokens


def plain_loss(model, inputs, targets):
    logits = model(input_ids=inputs, use_cache=False).logits
    return nn.functional.cross_entropy(logits[0].float(), targets[0], reduction="sum")


def test_many_chunks_in_bf16_are_as_exact_as_one():
    start = llama(num_hidden_layers=1, hidden_size=12).bfloat16()
    inputs, targets = torch.randint(257, (2, 1, 1536))
    exact = copy.deepcopy(start).float()
    plain_loss(exact, inputs, targets).backward()

    def error(chunk):
        model = copy.deepcopy(start)
        with overspill.offload(model) as engine:
            optimizer = overspill.AdamW(model.parameters(), betas=(0.0, 0.9))
            batch = inputs.to(engine.device), targets.to(engine.device)
            optimizer.backward_and_step(summed_loss(engine, model, *batch, 257 * chunk))
            gradient = engine.full_state(model.lm_head.weight)["exp_avg"]
        return relative_error([gradient], [exact.lm_head.weight.grad])

    assert error(12) < 1.25 * error(1536) < 0.01


def test_a_chunk_on_a_gpu_is_as_long_as_the_model_is_wide():
    config = llama_config(vocab_size=128256, hidden_size=8192, num_attention_heads=64)
    sizes = [chunk_tokens(config, on_cpu=cpu, chunk_logits=CHUNK_LOGITS) for cpu in (True, False)]
    assert sizes == [261, 8192]


def heads():
    """Tied, capped, with a bias, with more layers, and with an adapter."""
    layered = transformers.BertConfig(**ENCODER, vocab_size=257, is_decoder=True)
    adapter = peft.LoraConfig(target_modules=["lm_head", "v_proj"], init_lora_weights=False)
    return [
        llama(num_hidden_layers=1, tie_word_embeddings=True),
        build("Gemma2ForCausalLM"),
        transformers.PhiForCausalLM(transformers.PhiConfig(**DECODER)),
        transformers.BertLMHeadModel(layered).eval(),
        peft.get_peft_model(llama(num_hidden_layers=1), adapter),
    ]


def train_each_head():
    for model in heads():
        twins = Twins(model, stage=3)

        def loss_of(model, rank, twins=twins):
            # Rank 1's sequence is a single chunk.
            inputs, targets = (tokens(model, 1, 4 if rank else 80) for _ in range(2))
            targets[0, 1:3] = IGNORED
            if model is twins.reference:
                return plain_loss(model, inputs, targets) / 80
            return summed_loss(twins.engine, model, inputs, targets, 257 * 25) / 80

        twins.train(loss_of).engine.close()


@pytest.mark.parametrize("ranks", [1, 2], ids="{}ranks".format)
def test_every_kind_of_head_trains_in_chunks_as_in_pytorch(ranks):
    on_ranks(ranks, train_each_head)


class LiveBytes(TorchDispatchMode):
    """The most that the results of operations held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and id(tensor.untyped_storage()) not in self.live:
                storage = tensor.untyped_storage()
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


EAGER = {"attn_implementation": "eager", "num_attention_heads": 12}
WIDE_HEAD = {"vocab_size": 32768, "hidden_size": 96}
MODELS = {
    "large vocabulary": ("Llama", WIDE_HEAD, 192),
    "large vocabulary, capped": ("Gemma2", WIDE_HEAD, 192),
    "eager attention": ("Llama", EAGER, 512),
    "eager attention, capped": ("Gemma2", EAGER, 512),
    "attention with dropout": ("Llama", {"num_attention_heads": 12, "attention_dropout": 0.1}, 512),
}


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("name", MODELS)
def test_the_estimate_is_just_above_the_measured_peak(name, dtype, scratch, monkeypatch):
    if GPUS and "dropout" in name:
        pytest.skip("a GPU's fused attention has dropout")
    family, changes, length = MODELS[name]
    sizes = DECODER | {"hidden_size": 24, "head_dim": 2, "num_hidden_layers": 2} | changes
    chunk = 32768 * 32  # In proportion to the small head.
    monkeypatch.setattr("overspill._commands.planning.workload.CHUNK_LOGITS", chunk)
    llama_config().save_pretrained(scratch)
    words = ["plan", "--model", str(scratch), "--seq-len", str(length), "--dtype", dtype]
    job = read_job(parse(words), 1)
    config = getattr(transformers, f"{family}Config")(**sizes)
    model = overspill.from_config(config, job.dtype)
    loop.prepare(model)
    workload = Workload(job, model)
    estimate = workload.activation_bytes + workload.gradient_bytes
    with overspill.offload(model) as engine:
        inputs, targets = tokens(model, 1, length), tokens(model, 1, length)
        with LiveBytes() as measured:
            summed_loss(engine, model, inputs, targets, chunk).backward()
    assert measured.peak <= estimate <= 1.25 * measured.peak
