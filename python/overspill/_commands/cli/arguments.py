"""The commands and their flags."""

from __future__ import annotations

import argparse
import difflib
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from overspill import __version__
from overspill._commands.jobs.options import DEFAULTS, PLACEMENTS, SETTINGS
from overspill._core import ConfigError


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

_SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}
#: None if it is left out, so that a resumed run keeps its earlier value.
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}

_Flags = dict[str, tuple[Callable[[str], Any], str]]

_WORKLOAD: _Flags = {
    "nproc": (_COUNT, "ranks on this machine, one for each GPU"),
    "batch-size": (_COUNT, "sequences for each rank and micro-batch"),
    "seq-len": (_COUNT, "tokens in a sequence (1024, or the model's limit)"),
    "accumulate": (_COUNT, "micro-batches in a step"),
    "max-grad-norm": (_AMOUNT, "clip to this; at 0 the update runs inside backward"),
    "lora-rank": (_COUNT, "train LoRA adapters of this rank on a frozen base"),
    "lora-alpha": (
        _at_least(1e-6, float),
        "the adapters count alpha / rank times (twice the rank)",
    ),
}

_TRAINING: _Flags = {
    "eval-every": (_COUNT, "steps between evaluations; the last step has one too"),
    "lr": (_AMOUNT, "learning rate"),
    "warmup-steps": (_WHOLE, "over which the rate rises"),
    "eps": (_AMOUNT, "AdamW's"),
    "weight-decay": (_AMOUNT, "AdamW's; it spares norms and biases"),
    "router-loss": (_AMOUNT, "weight of the routers' balancing loss (the config's)"),
    "seed": (_WHOLE, "of the data's order, of dropout and of new adapters"),
    "save-every": (_COUNT, "steps between checkpoints; the last step is saved too"),
    "keep-checkpoints": (_COUNT, "how many of the newest stay"),
}


def _add_numbers(add: Callable[..., Any], flags: _Flags) -> None:
    for name, (kind, meaning) in flags.items():
        default = DEFAULTS.get(name.replace("-", "_"))
        suffix = "" if default is None else f" ({default})"
        add(
            f"--{name}",
            type=kind,
            metavar="N" if kind in (_COUNT, _WHOLE) else "X",
            help=meaning + suffix,
        )


def _add_settings(add: Callable[..., Any], names: Iterable[str]) -> None:
    for name in names:
        values, meaning = SETTINGS[name]
        several = _SEVERAL if name == "nvme_dirs" else {}
        add(f"--{name.replace('_', '-')}", metavar=values, help=meaning, **several)


def _add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a directory, or a name on the hub")
    add = parser.add_argument_group("workload").add_argument
    _add_numbers(add, _WORKLOAD)
    add("--dtype", choices=["bf16", "fp32"], help="of the parameters (bf16 on GPUs, fp32 on CPUs)")
    add("--lora-targets", **_SEVERAL, metavar="NAME", help="layers, such as q_proj (all-linear)")
    add("--merge", **_SWITCH, help="export the base with the adapters added, not the adapters")
    add("--quantize", choices=["nf4"], help="hold the frozen base in 4 bits")
    add("--packing", choices=["auto", "joined", "whole"], help="of rows into sequences (auto)")
    add("--attention", metavar="NAME", help="such as eager, sdpa or flash_attention_2")
    add("--compile", **_SWITCH, help="compile the model, block by block")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add("--units", **_SEVERAL, metavar="CLASS", help="of modules that are fetched whole (blocks)")
    add = parser.add_argument_group("settings").add_argument
    add("--config", type=Path, metavar="FILE", help="JSON of settings, or DeepSpeed's; flags win")
    # --accumulate is among the workload's flags, and --machine means more to some commands.
    _add_settings(add, (name for name in SETTINGS if name not in ("accumulate", "machine")))


def _add_train(parser: argparse.ArgumentParser) -> None:
    _add_job(parser)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a file, a folder, or a data set on the hub")
    add("--out", type=Path, required=True, help="directory for model, checkpoints and metrics")
    _add_settings(add, ["machine"])
    length = parser.add_mutually_exclusive_group().add_argument
    length("--steps", type=_COUNT, metavar="N", help="optimizer steps in all (one pass)")
    length("--epochs", type=_COUNT, metavar="N", help="passes over the data")
    add("--overwrite", action="store_true", help="let a new run replace a finished model in --out")
    add("--columns", **_SEVERAL, metavar="ROLE=NAME", help="to read, such as prompt=query")
    add("--chat-template", type=Path, metavar="FILE", help="replaces the tokenizer's template")
    add("--eval-data", metavar="DATA", help="held-out data, for an evaluation loss")
    add(
        "--report-to",
        **_SEVERAL,
        choices=["tensorboard", "wandb", "none"],
        help="beside metrics.jsonl",
    )
    _add_numbers(add, _TRAINING)
    add("--schedule", choices=["constant", "linear", "cosine"], help="after warm-up (constant)")
    add("--betas", type=_AMOUNT, nargs=2, metavar="X", help="AdamW's (0.9 0.999)")
    add("--resume", action="store_true", help="go on from the newest complete checkpoint, if any")
    add("--random-init", **_SWITCH, help="start from random weights, with config.json")


def _add_plan(parser: argparse.ArgumentParser) -> None:
    _add_job(parser)
    add = parser.add_argument
    add("--machine", type=Path, metavar="FILE", help="simulate that machine, a rank for each GPU")
    add("--json", action="store_true", help="print JSON")


def _add_compare(parser: argparse.ArgumentParser) -> None:
    _add_plan(parser)
    add = parser.add_argument
    add("--baseline", choices=PLACEMENTS, default="none", help="what slowdowns refer to (none)")
    add("--steps", type=_COUNT, default=3, metavar="N", help="timed at each placement (3)")
    add("--out", type=Path, metavar="DIR", help="write compare.json and compare.png there")
    add("--trial", nargs=2, help=argparse.SUPPRESS)


def _add_probe(parser: argparse.ArgumentParser) -> None:
    _add_settings(parser.add_argument, ["nvme_dirs", "device", "io"])
    parser.add_argument("--json", action="store_true", help="print a machine file")


def _add_verify(parser: argparse.ArgumentParser) -> None:
    meaning = "a checkpoint, or a directory of them for the newest"
    parser.add_argument("checkpoint", type=Path, metavar="CKPT", help=meaning)


def _add_export(parser: argparse.ArgumentParser) -> None:
    _add_verify(parser)
    parser.add_argument("out", type=Path, metavar="DIR", help="for the model")
    parser.add_argument("--dtype", choices=["bf16", "fp16", "fp32"], help="(the parameters' own)")
    parser.add_argument("--merge", **_SWITCH, help="add the adapters to the base (as the run did)")
    meaning = "run the code that comes with the model, which a merge needs"
    parser.add_argument("--trust-remote-code", action="store_true", help=meaning)


_COMMANDS = {
    "train": (_add_train, "fine-tune a causal language model"),
    "plan": (_add_plan, "show what fits where, and predict how fast"),
    "compare": (_add_compare, "measure or simulate what each placement costs"),
    "probe": (_add_probe, "measure this machine, and name what would hold it back"),
    "verify": (_add_verify, "check every byte of a checkpoint"),
    "export": (_add_export, "turn a checkpoint into a model that transformers loads"),
}


def _require_utf_8(arguments: argparse.Namespace) -> None:
    """The libraries that read and write models take only such paths."""
    given = vars(arguments)
    written = [arguments.out] if arguments.command == "train" else []
    for path in filter(None, [given.get("model"), *written, *(given.get("nvme_dirs") or [])]):
        whole = os.fsencode(os.path.abspath(path))
        try:
            whole.decode()
        except UnicodeDecodeError as error:
            raise ConfigError(
                f"The path '{whole.decode(errors='backslashreplace')}' is not UTF-8. Rename it, or "
                "give a link to it that has a plain name."
            ) from error


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="overspill", description="Train models that are too big for their GPUs.")
    parser.add_argument("--version", action="version", version=f"overspill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, purpose) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        command.epilog = (Path(__file__).parent / "help" / f"{name}.txt").read_text("utf-8")
        command.formatter_class = argparse.RawDescriptionHelpFormatter
        add_flags(command)
    arguments, unknown = parser.parse_known_args(words)
    if unknown:
        flags = commands.choices[arguments.command]._option_string_actions
        nearest = difflib.get_close_matches(unknown[0].split("=")[0], flags, 1, 0)[0]
        raise ConfigError(f"Unknown argument '{unknown[0]}'. Did you mean '{nearest}'?")
    _require_utf_8(arguments)
    return arguments
