"""Engine.save and Engine.load, and the commands that work on what they write."""

import copy
import itertools
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import overspill
from integrations.models.test_architectures import build
from library.parameters.test_models import lora
from overspill._integrations.exports.description import describe_export
from overspill._integrations.exports.stored_names import as_stored
from overspill._integrations.trainers.atomic import load_weights
from overspill._library.exports.exporter import unread, write_export
from overspill._library.parameters.guard import Geometry
from overspill._library.parameters.pending import read_view
from places import ROOT
from processes import command, in_processes, on_ranks, succeed
from twins import Stack, assert_same_bits, device_of, language_loss, llama, whole_state

FIXTURES = ROOT / "tests/fixtures"


class Run:
    """With dropout, warm-up, two groups, a tied weight and running statistics."""

    def __init__(self, dtype=torch.float32, **settings):
        self.model = llama(num_hidden_layers=1, attention_dropout=0.3, tie_word_embeddings=True)
        self.model.to(dtype).statistics = nn.BatchNorm1d(3)
        self.engine = overspill.offload(self.model.train(), **settings)
        groups = [
            {"params": [p for p in self.model.parameters() if p.dim() == dim], "eps": 10.0**-dim}
            for dim in (1, 2)
        ]
        self.optimizer = overspill.AdamW(groups, lr=1e-2)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=5)
        self.random = torch.cuda if self.engine.device.type == "cuda" else torch
        torch.manual_seed(self.engine.rank)

    def train(self, steps):
        for _ in range(steps):
            noise = self.model.statistics(torch.randn(4, 3).to(self.engine.device))
            (language_loss(self.model) + noise.exp().mean()).backward()
            self.engine.clip_grad_norm_(0.5)
            self.optimizer.step()
            self.scheduler.step()
        return self

    def save(self, path):
        states = [torch.get_rng_state(), self.random.get_rng_state()]
        self.engine.save(path, self.scheduler.state_dict(), states)

    def load(self, path):
        schedule, states = self.engine.load(path)
        self.scheduler.load_state_dict(schedule)
        if states is not None:
            torch.set_rng_state(states[0])
            self.random.set_rng_state(states[1])
        return states

    def state(self):
        buffers = dict(self.model.statistics.named_buffers())
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return whole_state(self.engine, self.model), buffers, rates


def three_steps_and_three_more(scratch):
    run = Run(optimizer="nvme", nvme_dirs=[scratch / "first"]).train(3)
    run.save(scratch / "checkpoint")
    torch.save(run.train(3).state(), scratch / f"{run.engine.rank}.pt")


def resume(scratch):
    run = Run(optimizer="nvme", nvme_dirs=[scratch / "second"])
    run.load(overspill.latest_checkpoint(scratch))
    assert_same_bits(run.train(3).state(), torch.load(scratch / f"{run.engine.rank}.pt"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_resuming_in_new_processes_gives_the_same_bits(ranks, scratch):
    in_processes(ranks, three_steps_and_three_more, scratch)
    shutil.rmtree(scratch / "first")
    in_processes(ranks, resume, scratch)


def save_in_bf16(scratch):
    run = Run(torch.bfloat16, stage=2, optimizer="host").train(2)
    run.save(scratch / "checkpoint")
    torch.save(run.state(), scratch / f"{run.engine.rank}.pt")


def load_elsewhere(scratch, settings):
    run = Run(torch.bfloat16, **settings)
    assert run.load(scratch / "checkpoint") is None
    assert_same_bits(run.state(), torch.load(scratch / "0.pt"))


def test_two_ranks_load_on_one_and_three_and_safetensors_reads_the_files(nvme, scratch):
    on_ranks(2, save_in_bf16, scratch)
    on_ranks(1, load_elsewhere, scratch, nvme | {"units": [nn.Linear]})
    on_ranks(3, load_elsewhere, scratch, {"stage": 0})

    files = sorted((scratch / "checkpoint").glob("*.safetensors"))
    pieces = [item for file in files for item in safetensors.torch.load_file(file).items()]
    for name, state in torch.load(scratch / "0.pt")[0].items():
        mine = [v for k, v in pieces if k.startswith("exp_avg:") and k.endswith(f":{name}")]
        assert torch.equal(torch.cat(mine), state["exp_avg"].flatten())


def test_progress_rises_to_its_total(scratch):
    engine, calls = overspill.offload(Stack()), []
    for call in (engine.save, engine.load):
        calls.clear()
        call(scratch, progress=lambda *done: calls.append(done))
        assert calls == sorted(calls) and calls[-1][0] == calls[-1][1] > 0


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def load_damage(scratch):
    run, twin = Run(torch.bfloat16).train(2), Run(torch.bfloat16).train(2)
    run.save(scratch)
    if run.engine.rank == 0:
        flip_a_bit(max(scratch.glob("*.safetensors")))
    run.engine.barrier()
    with pytest.raises(overspill.CheckpointError, match="checksum"):
        run.load(scratch)
    for each in (run, twin):
        torch.manual_seed(1)
        each.train(1)
    assert_same_bits(run.state(), twin.state())


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_goes_on_after_the_last_save_turns_out_to_be_damaged(ranks, scratch):
    on_ranks(ranks, load_damage, scratch)


def test_ctrl_c_in_a_load_leaves_the_old_state_or_the_new_one(scratch):
    run = Run().train(1)
    run.save(scratch)
    saved = copy.deepcopy(run.state())
    live = copy.deepcopy(run.train(1).state())
    for share, expected in ((0, live), (0.5, saved)):

        def interrupt(done, total, share=share):
            if done > share * total:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            run.engine.load(scratch, progress=interrupt)
        assert_same_bits(run.state(), expected)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_load_of_the_weights_restores_the_masters_and_keeps_the_optimizer(steps, nvme, scratch):
    run, twin = (Run(torch.bfloat16, **nvme).train(steps) for _ in range(2))
    run.save(scratch / "best")
    saved, buffers, _ = copy.deepcopy(run.state())
    for each in (run, twin):
        torch.manual_seed(1)
        each.train(2)
    load_weights(run.engine, scratch / "best")
    later, _, rates = twin.state()
    expected = {name: later[name] | {"weight": saved[name]["weight"]} for name in later}
    assert_same_bits(run.state(), (expected, buffers, rates))


def test_what_would_resume_wrongly_is_refused(scratch):
    model = Stack()
    engine = overspill.offload(model)
    first, *rest = model.parameters()
    optimizer = overspill.AdamW([{"params": [first], "lr": 0.5}, {"params": rest}])
    model().backward()
    with pytest.raises(overspill.UsageError, match="gradients that no step has used"):
        engine.save(scratch)
    optimizer.zero_grad()
    engine.save(scratch)
    stale = model()
    engine.load(scratch)
    with pytest.raises(RuntimeError, match="modified"):
        stale.backward()
    optimizer = overspill.AdamW([{"params": rest}, {"params": [first]}])
    with pytest.raises(overspill.CheckpointError, match="is in another"):
        engine.load(scratch)
    model.register_buffer("count", torch.zeros(2))
    with pytest.raises(overspill.CheckpointError, match="'count' is missing in"):
        engine.load(scratch)


def test_a_checkpoint_of_format_1_opens_whole():
    model = llama(num_hidden_layers=1, vocab_size=11, hidden_size=6, intermediate_size=5).bfloat16()
    engine = overspill.offload(model)
    optimizer = overspill.AdamW(model.parameters())
    extra, _ = engine.load(FIXTURES / "checkpoint-v1")
    assert (extra["bytes"], optimizer.param_groups[0]["lr"]) == (b"\1\2", 0.01)
    state = {f"{k}/{f}": v for k, s in whole_state(engine, model).items() for f, v in s.items()}
    assert_same_bits(state, safetensors.torch.load_file(FIXTURES / "checkpoint-v1.safetensors"))


def test_a_compiled_model_loads_the_names_that_release_0_1_gave_it(scratch):
    def start(wrap):
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        engine = overspill.offload(wrap(model))
        groups = [{"params": layer.parameters()} for layer in model]
        return model, engine, overspill.AdamW(groups)

    # That release took the wrapper for the model, with `_orig_mod` as its child.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("overspill._library.engine.offload.without_compiler", lambda model: model)
        old, saver, optimizer = start(lambda model: torch.nn.ModuleDict({"_orig_mod": model}))
    optimizer.backward_and_step(old(torch.randn(4, 3, device=saver.device)).pow(3).sum())
    saver.save(scratch)
    assert "_orig_mod.0.weight" in (scratch / "manifest.json").read_text()
    new, loader, optimizer = start(torch.compile)
    loader.load(scratch)
    assert_same_bits(whole_state(loader, new), whole_state(saver, old))
    assert_same_bits(new[1].running_mean, old[1].running_mean)


@pytest.mark.parametrize("kind", ["tied", "experts", "adapter"])
def test_export_writes_what_transformers_or_peft_loads(kind, scratch):
    def fresh():
        return build("MixtralForCausalLM") if kind == "experts" else llama(tie_word_embeddings=True)

    model = lora(fresh()) if kind == "adapter" else fresh()
    engine = overspill.offload(model)
    overspill.AdamW(model.parameters()).backward_and_step(language_loss(model))
    engine.save(scratch / "checkpoint")
    succeed("export", scratch / "checkpoint", scratch / "out")
    if kind == "adapter":
        loaded = peft.PeftModel.from_pretrained(fresh(), scratch / "out")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(scratch / "out")
        assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (kind == "tied")
    ids = torch.arange(9)[None].to(device_of(model))
    torch.testing.assert_close(loaded.to(ids.device)(ids).logits, model.eval()(ids).logits)


def exported(directory):
    return safetensors.torch.load_file(directory / "model.safetensors")


def export_experts(scratch, nvme):
    model = overspill.from_pretrained(scratch / "stock")
    with overspill.offload(model, **nvme) as engine:
        engine.export(scratch / "live")
        engine.save(scratch / "checkpoint")
        # Release 0.1.0 wrote the same, without this key.
        older = describe_export(model)
        del older["stored_differently"]
        with mock.patch("overspill._integrations.offload.describe_export", lambda _: older):
            engine.save(scratch / "older")


def test_every_export_of_mixtral_is_what_save_pretrained_writes(ranks, scratch, nvme):
    build("MixtralForCausalLM").save_pretrained(scratch / "stock")
    expected = exported(scratch / "stock")
    assert any("experts.7.w1" in key for key in expected)
    on_ranks(ranks, export_experts, scratch, nvme)
    assert_same_bits(exported(scratch / "live"), expected)
    for name in ("checkpoint", "older"):
        succeed("export", scratch / name, scratch / "out")
        assert_same_bits(exported(scratch / "out"), expected)


def test_split_experts_are_read_once_and_one_at_a_time(scratch):
    model = build("MixtralForCausalLM")
    state, counts = model.state_dict(), []

    def read(values, first, count):
        counts.append(count)
        return values.flatten()[first : first + count]

    lazy = {k: unread(k, v.shape, v.dtype, partial(read, v)) for k, v in state.items()}
    stored = as_stored(model, {k: v for k, v in lazy.items() if "experts" in k})
    assert counts == []
    write_export(None, scratch, {"model.safetensors": stored}, lambda _: None)
    assert counts == [tensor.numel() for tensor in stored.values()]


def test_any_range_of_any_view_can_be_read():
    whole = torch.arange(60.0).view(3, 4, 5)
    views = (whole, whole[1], whole[:, 2:], whole[..., ::2], whole.permute(2, 0, 1), whole[:, 1, 1])
    for view in views:
        for first, end in itertools.combinations(range(view.numel() + 1), 2):
            part = read_view(
                lambda at, count: whole.flatten()[at : at + count],
                Geometry.of(view),
                first,
                end - first,
            )
            assert torch.equal(part, view.flatten()[first:end])


def test_an_export_that_fails_leaves_the_earlier_one(scratch):
    engine = overspill.offload(Stack())
    engine.export(scratch)
    before = {file: file.read_bytes() for file in scratch.iterdir()}
    for error, raised in (
        (OSError("full"), overspill.IoError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ):
        tokenizer = mock.Mock(**{"save_pretrained.side_effect": error})
        with pytest.raises(raised):
            engine.export(scratch, torch.bfloat16, tokenizer)
        assert {file: file.read_bytes() for file in scratch.iterdir()} == before


def test_verify_and_export_name_the_damaged_file(scratch):
    place = Path(shutil.copytree(FIXTURES / "checkpoint-v1", scratch / "checkpoints/a"))
    assert "is whole" in succeed("verify", scratch).out
    succeed("export", place, scratch / "out", "--dtype", "fp32")
    expected = safetensors.torch.load_file(FIXTURES / "checkpoint-v1.safetensors")
    for name, weight in safetensors.torch.load_file(scratch / "out/model.safetensors").items():
        assert torch.equal(weight, expected[f"{name}/weight"])
    assert json.loads((scratch / "out/config.json").read_text())["dtype"] == "float32"

    file = max(place.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    for words in (["verify", place], ["export", place, scratch / "out"]):
        result = command(*words)
        assert result.status == 2 and file.name in result.err
    assert (scratch / "out/model.safetensors").exists()


def test_verify_imports_no_pytorch():
    code = "import sys; from overspill._commands.cli import main\n"
    code += "sys.exit(main() or 'torch' in sys.modules)"
    words = [sys.executable, "-c", code, "verify", FIXTURES / "checkpoint-v1"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0 and "is whole" in done.stdout, done
