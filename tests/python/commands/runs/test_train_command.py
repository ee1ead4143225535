import contextlib
import json
import os
import shutil
import signal

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import overspill
from integrations.models.test_architectures import build
from overspill._commands.cli import main
from overspill._commands.data.sequences import Joined
from overspill._commands.steps import loop
from overspill._commands.steps.groups import parameter_groups
from overspill._commands.steps.loss import summed_loss
from processes import GPUS, command, in_processes, on_ranks, succeed
from training_data import corpus_of
from twins import Twins, tokens

AUTO = transformers.AutoModelForCausalLM


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def job(tiny, text, out):
    return [
        "train",
        "--model",
        tiny,
        "--data",
        text,
        "--out",
        out,
        "--seq-len",
        32,
        "--dtype",
        "fp32",
    ]


def _rank_of_a_command(words, log, status, change):
    with open(f"{log}{os.environ['RANK']}", "w") as file, contextlib.redirect_stderr(file):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
        change()
        assert main([str(word) for word in words]) == status


def run_as_ranks(count, words, scratch, status=0, change=tuple):
    """Quicker than --nproc. Each process first calls `change`. Returns rank 0's messages."""
    in_processes(count, _rank_of_a_command, words, scratch / "log", status, change)
    return (scratch / "log0").read_text()


def plain_run(tiny, text, scratch, max_norm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    data = Joined(corpus_of(text, tokenizer), 32)
    model = AUTO.from_pretrained(tiny)
    matrices, norms = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    groups = [{"params": matrices}, {"params": norms, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    history = []
    for step in range(8):
        batch = data.batch(data.shuffled(0, step * 4, 4))
        inputs, targets = batch.inputs, batch.targets
        loss = torch.nn.functional.cross_entropy(model(inputs).logits.transpose(1, 2), targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm or torch.inf)
        history += [loss.item(), norm.item()]
        optimizer.step()
        optimizer.zero_grad()
    return model, history


@pytest.mark.parametrize(
    ("max_norm", "flags"),
    [(0, ["--batch-size", 2, "--accumulate", 2]), (0.5, ["--batch-size", 2, "--nproc", 2])],
    ids=["inside backward", "two ranks"],
)
def test_trains_as_plain_pytorch_would(max_norm, flags, tiny, text, scratch):
    if "--nproc" in flags and GPUS == 1:
        pytest.skip("two ranks need two GPUs")
    offloaded = [
        "--weights",
        "nvme",
        "--optimizer",
        "nvme",
        "--nvme-dirs",
        scratch / "a",
        scratch / "b",
    ]
    result = succeed(
        *job(tiny, text, scratch),
        "--steps",
        8,
        "--lr",
        3e-3,
        "--max-grad-norm",
        max_norm,
        *flags,
        *offloaded,
    )
    model, history = plain_run(tiny, text, scratch, max_norm)
    rows = metrics(scratch)
    assert [row[key] for row in rows for key in ("loss", "grad_norm")] == pytest.approx(
        history, rel=1e-3
    )
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert rows[-1]["loss"] < rows[0]["loss"]
    torch.testing.assert_close(
        AUTO.from_pretrained(scratch / "model").state_dict(), model.state_dict(), rtol=0, atol=1e-3
    )
    assert transformers.AutoTokenizer.from_pretrained(scratch / "model").eos_token == "<end>"
    assert result.out.count("Peak resident memory") == 1
    assert f" {0 if max_norm else 32} unit updates inside backward" in result.out
    assert "step 8/8" in result.err


@pytest.mark.parametrize(("kind", "more"), [("gpt2", []), ("gemma2", []), ("mamba", ["norm_f"])])
def test_weight_decay_spares_what_the_trainers_does_and_the_norms_that_it_misses(kind, more):
    with torch.device("meta"):
        model = AUTO.from_config(transformers.AutoConfig.for_model(kind, num_hidden_layers=1))
    names = {parameter: name for name, parameter in model.named_parameters()}
    decayed, spared = parameter_groups(model)
    wanted = set(transformers.Trainer.get_decay_parameter_names(None, model)) & {*names.values()}
    wanted -= {f"backbone.{norm}.weight" for norm in more}
    assert {names[p] for p in decayed["params"]} == wanted and "weight_decay" not in decayed
    assert {names[p] for p in spared["params"]} == {*names.values()} - wanted != set()
    assert spared["weight_decay"] == 0


def test_random_weights_need_only_a_config(tiny, text, scratch):
    (scratch / "config").mkdir()
    shutil.copy(tiny / "config.json", scratch / "config")
    words = [*job(scratch / "config", text, scratch), "--steps", 2]
    assert "tokenizer" in command(*words).err
    assert "bytes, for want of a tokenizer" in succeed(*words, "--random-init").err
    assert metrics(scratch)[0]["loss"] == pytest.approx(5.55, abs=0.1)


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        (["--device-memory", "10kB"], ["needs", "has 10 kB", "device_memory="]),
        (["--host-memory", "10kB", "--optimizer", "host"], ["needs", "host_memory="]),
        (["--model", "./nowhere"], ["no model at './nowhere'"]),
        (["--data", "nothing.txt"], ["no data at 'nothing.txt'"]),
        (["--out", "/proc/out"], ["/proc/out", "--out"]),
        (["--weights", "nvme", "--nvme-dirs", "/proc/x"], ["/proc/x", "nvme_dirs"]),
        (["--optimiser", "host"], ["Did you mean '--optimizer'"]),
        (["--weights", "ssd"], ["weights", "device, host"]),
        (["--device", "cuda:99"], ["cuda:99"]),
        (["--steps", "0"], ["--steps", "1 or more"]),
        (["--seq-len", "99999"], ["at most 2048"]),
        (["--betas", "0.9", "1"], ["beta2", "below 1"]),
        (["--epochs", "2", "--steps", "2"], ["--steps", "not allowed with"]),
        (["--eval-every", "2"], ["Add --eval-data"]),
        (["--eval-data", "none.jsonl"], ["no data at 'none.jsonl'"]),
        (["--quantize", "nf4"], ["Add --lora-rank"]),
        (["--lora-targets", "q_prog", "v_proj", "--lora-rank", "2"], ["'q_prog'", "q_proj"]),
        (["--units", "Block"], ["'Block'", "LlamaDecoderLayer"]),
        (["--attention", "quick"], ["quick", "eager"]),
        (["--nvme-dirs", "caf\udce9"], ["caf\\xe9", "not UTF-8", "Rename"]),
    ],
    ids=lambda value: value[0],
)
def test_bad_input_gets_one_line_and_status_2(flags, phrases, tiny, text, scratch):
    result = command(*job(tiny, text, scratch), *flags)
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1), result.err
    assert all(phrase in result.err for phrase in phrases), result.err
    assert not (scratch / "metrics.jsonl").exists()


def test_several_ranks_on_one_named_gpu_are_refused(tiny, text, scratch):
    result = command(*job(tiny, text, scratch), "--device", "cuda:0", "--nproc", 2)
    assert result.status == 2 and "all 2 ranks on one GPU" in result.err, result.err


class LargestLogits(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dim() == 3 and result.shape[-1] == 257:
            self.most = max(self.most, result.numel() // 257)
        return result


def train_in_chunks(nvme):
    for name in ("Gemma2ForCausalLM", "GPT2LMHeadModel", "MixtralForCausalLM"):
        model = build(name)
        loop.prepare(model)
        twins = Twins(model, **nvme)

        def loss_of(model, rank, twins=twins):
            inputs, targets = tokens(model, 2, 23), tokens(model, 2, 23)
            chunk = 257 * (5 if model is twins.model else 100)
            return summed_loss(twins.engine, model, inputs, targets, chunk) / 46

        twins.train(loss_of)
        with LargestLogits() as seen:
            loss_of(model, 0).backward()
        assert seen.most == (36 if GPUS else 5)  # On a GPU, the model's width.


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_loss_in_chunks_is_the_whole_loss(ranks, nvme):
    on_ranks(ranks, train_in_chunks, nvme)


def test_version():
    assert succeed("--version").out == f"overspill {overspill.__version__}\n"
