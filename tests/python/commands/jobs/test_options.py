"""Options: their help, where a flag that is left out gets its value, and what a run stores."""

import dataclasses
import re

import pytest

import overspill
from overspill._commands.cli.arguments import parse
from overspill._commands.jobs.options import COMMANDS
from overspill._commands.jobs.settings import SETTINGS

TRAIN = ["train", "--model", "m", "--data", "d", "--out", "o"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_gives_the_default_of_every_optional_flag(command, capsys):
    with pytest.raises(SystemExit):
        parse([command, "--help"])
    entries = re.findall(r"^  (--[\w-]+)(.*(?:\n {4,}.*)*)", capsys.readouterr().out, re.M)
    without = {flag for flag, text in entries if "(default:" not in text}
    required = {"train": {"--model", "--data", "--out"}, "plan": {"--model"}}
    assert without == required.get(command.replace("compare", "plan"), set())
    assert entries or command == "verify"


def test_help_has_the_defaults_of_the_engine():
    config = overspill._core.Config()
    for name in ("moments", "gradient_dtype", "reduce_dtype", "device", "activations"):
        assert SETTINGS[name][2] == getattr(config, name)
    assert float(SETTINGS["timeout"][2]) == config.timeout


def test_a_flag_wins_over_the_sources_even_with_its_default_value():
    given = parse([*TRAIN, "--lr", "2e-5", "--no-compile", "--stage", "2"])
    first = {"lr": 1.0, "eps": 0.5, "seed": None}
    second = {"compile": True, "eps": 0.25, "seed": 7, "nproc": 4}
    filled = given.filled_from(first, second)
    assert (filled.lr, filled.compile, filled.eps, filled.seed) == (2e-5, False, 0.5, 7)
    assert filled.nproc is None and filled.settings == {"stage": "2"}
    assert given.seed == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        given.seed = 1


def test_a_deepspeed_file_does_not_set_the_steps_that_compare_times():
    assert parse(["compare", "--model", "m"]).filled_from({"steps": 1000}).steps == 3


def test_a_run_stores_these_flags():
    """A flag that is renamed or dropped here would no longer be read from stored runs."""
    unset = """steps epochs router_loss save_every columns eval_data eval_every lora_rank lora_alpha
        lora_targets quantize attention units"""
    assert parse(TRAIN).checked().stored == dict.fromkeys(unset.split()) | {
        "batch_size": 1,
        "seq_len": 1024,
        "accumulate": 1,
        "dtype": "bf16",
        "max_grad_norm": 1.0,
        "lr": 2e-5,
        "warmup_steps": 0,
        "schedule": "constant",
        "betas": [0.9, 0.999],
        "eps": 1e-8,
        "weight_decay": 0.01,
        "seed": 0,
        "keep_checkpoints": 2,
        "packing": "auto",
        "report_to": [],
        "merge": False,
        "compile": False,
        "random_init": False,
    }
