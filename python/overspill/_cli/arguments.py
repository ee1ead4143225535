"""The commands and their flags."""

from __future__ import annotations

import argparse
import difflib
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from overspill import __version__
from overspill._core import ConfigError

_TIERS = "auto|device|host|nvme"

SETTINGS = {
    "stage": ("auto|0|1|2|3", "ZeRO stage; auto is the lowest that fits"),
    "weights": (_TIERS, "home of the weights"),
    "gradients": (_TIERS, "home of the gradients"),
    "optimizer": (_TIERS, "home of the optimizer's state"),
    "device": ("auto|cuda|cpu", "where the model computes"),
    "device_memory": ("SIZE", "the engine's budget on each device, such as 60GiB"),
    "activation_memory": ("SIZE", "left on each device for activations; estimated if not given"),
    "host_memory": ("SIZE", "the engine's budget in RAM, for all ranks together"),
    "nvme_dirs": ("DIR", "scratch space: a directory on each drive"),
    "gradient_dtype": ("same|fp32", "precision in which gradients are accumulated"),
    "reduce_dtype": ("same|fp32", "precision in which gradients are summed over ranks"),
    "io": ("auto|io_uring|threads", "how the drives are read and written"),
    "timeout": ("SECONDS", "how long nothing may progress before that is an error"),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See '{self.prog} --help'.")


def _at_least(least: float, kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            if least <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"'{text}' is not a {noun} of {least} or more")

    return convert


_COUNT = _at_least(1, int)
_WHOLE = _at_least(0, int)
_AMOUNT = _at_least(0, float)


def _add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, help="a name on the Hugging Face hub, or a directory"
    )
    add = parser.add_argument_group("workload").add_argument
    add("--nproc", type=_COUNT, metavar="N", help="ranks on this machine, one for each GPU")
    add(
        "--batch-size",
        type=_COUNT,
        default=1,
        metavar="N",
        help="sequences for each rank and micro-batch (1)",
    )
    add(
        "--seq-len",
        type=_COUNT,
        metavar="N",
        help="tokens in a sequence (1024, or the model's limit)",
    )
    add("--accumulate", type=_COUNT, default=1, metavar="N", help="micro-batches in a step (1)")
    add("--dtype", choices=["bf16", "fp32"], help="of the parameters (bf16 on GPUs, fp32 on CPUs)")
    add(
        "--max-grad-norm",
        type=_AMOUNT,
        default=1.0,
        metavar="X",
        help="clip to this (1.0); at 0 the update runs inside backward",
    )
    add = parser.add_argument_group("settings").add_argument
    add("--config", type=Path, metavar="FILE", help="a JSON file of settings, which flags override")
    for name, (values, meaning) in SETTINGS.items():
        several: dict[str, Any] = {"nargs": "+", "action": "extend"} if name == "nvme_dirs" else {}
        add(f"--{name.replace('_', '-')}", metavar=values, help=meaning, **several)


def _add_train(parser: argparse.ArgumentParser) -> None:
    _add_job(parser)
    add = parser.add_argument
    add(
        "--data", type=Path, required=True, help="a .txt, .jsonl or .json file, or a folder of them"
    )
    add("--out", type=Path, required=True, help="directory for the model and the metrics")
    add("--steps", type=_COUNT, metavar="N", help="optimizer steps (one pass over the data)")
    add("--lr", type=_AMOUNT, default=2e-5, metavar="X", help="learning rate (2e-5)")
    add("--warmup-steps", type=_WHOLE, default=0, metavar="N", help="over which the rate rises (0)")
    add(
        "--schedule",
        choices=["constant", "linear", "cosine"],
        default="constant",
        help="of the rate after warm-up (constant)",
    )
    add(
        "--betas",
        type=_AMOUNT,
        nargs=2,
        default=[0.9, 0.999],
        metavar="X",
        help="AdamW's (0.9 0.999)",
    )
    add("--eps", type=_AMOUNT, default=1e-8, metavar="X", help="AdamW's (1e-8)")
    add("--weight-decay", type=_AMOUNT, default=0.01, metavar="X", help="AdamW's (0.01)")
    add(
        "--seed", type=_WHOLE, default=0, metavar="N", help="of the data's order and of dropout (0)"
    )
    add(
        "--random-init",
        action="store_true",
        help="start from random weights; needs only config.json",
    )


_COMMANDS = {
    "train": (_add_train, "fine-tune a causal language model"),
}


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="overspill", description="Train models that are too big for their GPUs.")
    parser.add_argument("--version", action="version", version=f"overspill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, purpose) in _COMMANDS.items():
        add_flags(commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}."))
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        flags = commands.choices[arguments.command]._option_string_actions
        nearest = difflib.get_close_matches(unknown[0].split("=")[0], flags, 1, 0)[0]
        raise ConfigError(f"Unknown argument '{unknown[0]}'. Did you mean '{nearest}'?")
    arguments.run = importlib.import_module(f"overspill._cli.{arguments.command}").run
    return arguments
