"""Each command's options. A field is a flag, and holds its type, default and help.

The parser is built from these classes, so this module must not import PyTorch.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from overspill._commands.jobs.settings import PLACEMENTS, SETTINGS
from overspill._core import ConfigError


def _flag(default: Any, meaning: str, shown: str = "", *, stored: bool = False, **how: Any) -> Any:
    """`shown` describes the default where its value would not. `how` is for `add_argument`."""
    details = {"meaning": meaning, "shown": shown, "stored": stored, "how": how}
    return field(default=default, metadata=details)


#: A run stores such a flag. If it is left out, a DeepSpeed file or the resumed run may set it.
_stored = partial(_flag, stored=True)


def _at_least(least: float, kind: Callable[[str], Any]) -> dict[str, Any]:
    def convert(text: str) -> Any:
        try:
            if least <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        noun = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"'{text}' is not a {noun} of {least} or more")

    return {"type": convert, "metavar": "N" if kind is int else "X"}


_COUNT, _WHOLE, _AMOUNT = _at_least(1, int), _at_least(0, int), _at_least(0, float)
_FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}
_FOLDER: dict[str, Any] = {"type": Path, "metavar": "DIR"}
_ON: dict[str, Any] = {"action": "store_true"}
_ON_OR_OFF: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend"}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class Options:
    #: The engine's settings that this command takes as flags.
    setting_names: ClassVar[Sequence[str]] = ()
    #: The command line, with which more ranks can be started.
    words: Sequence[str] = ()
    #: The names of the flags that the command line has.
    given: frozenset[str] = frozenset()
    #: The engine's settings from the command line. C++ checks them, and has their defaults.
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def command(self) -> str:
        return next(name for name, kind in COMMANDS.items() if kind is type(self))


@dataclass(frozen=True, kw_only=True)
class JobOptions(Options):
    """What `train`, `plan` and `compare` share."""

    setting_names = tuple(SETTINGS)
    model: str = _flag(MISSING, "a model's directory, or its name on the hub")
    nproc: int | None = _flag(
        None,
        "ranks on this machine, one for each GPU; leave it out under torchrun, mpirun or srun",
        "1, or in plan and compare the GPUs of --machine",
        **_COUNT,
    )
    batch_size: int = _stored(1, "sequences in each rank's micro-batch", **_COUNT)
    seq_len: int = _stored(1024, "tokens in a sequence", "1024, or the model's limit", **_COUNT)
    accumulate: int = _stored(1, "micro-batches in a step", **_COUNT)
    dtype: str = _stored(
        "bf16", "the parameters' dtype", "bf16 on GPUs, fp32 on CPUs", choices=["bf16", "fp32"]
    )
    max_grad_norm: float = _stored(
        1.0, "clip to this norm; 0 clips nothing, and the update runs inside backward", **_AMOUNT
    )
    lora_rank: int | None = _stored(
        None, "train LoRA adapters of this rank on a frozen base; needs the extra 'lora'", **_COUNT
    )
    lora_alpha: float | None = _stored(
        None, "adapters are scaled by alpha / rank", "twice the rank", **_at_least(1e-6, float)
    )
    lora_targets: Sequence[str] | None = _stored(
        None,
        "layers such as q_proj, or stacks of experts such as experts.down_proj",
        "all-linear",
        **SEVERAL,
        metavar="NAME",
    )
    merge: bool = _stored(False, "export the base with the adapters added in", **_ON_OR_OFF)
    quantize: str | None = _stored(
        None, "hold the frozen base in 4 bits; needs the extra 'quantized'", choices=["nf4"]
    )
    packing: str = _stored(
        "auto",
        "how rows fill sequences: joined end to end, or whole and without attending to each "
        "other; auto joins them if all are text",
        choices=["auto", "joined", "whole"],
    )
    attention: str | None = _stored(
        None, "such as eager, sdpa or flash_attention_2", "the usual one, by rows", metavar="NAME"
    )
    compile: bool = _stored(False, "compile each block with torch.compile", **_ON_OR_OFF)
    trust_remote_code: bool = _flag(False, "run the code that comes with the model", **_ON)
    units: Sequence[str] | None = _stored(
        None, "module classes that are fetched whole", "the blocks", **SEVERAL, metavar="CLASS"
    )
    config: Path | None = _flag(
        None, "a JSON file of settings, or DeepSpeed's; flags win over it", **_FILE
    )
    #: Only `train` has a flag for it.
    seed: int = 0

    @property
    def stored(self) -> dict[str, Any]:
        """The flags that a run's checkpoints keep."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.metadata.get("stored")}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}

    def filled_from(self, *sources: Mapping[str, Any]) -> Self:
        """Each stored flag that was left out takes its value from the first source that has one."""
        left_out = self.stored.keys() - self.given
        pairs = (pair for source in reversed(sources) for pair in source.items())
        return replace(self, **{name: v for name, v in pairs if name in left_out and v is not None})

    def checked(self) -> Self:
        """Refuses flags that do not go together, and sets the defaults that depend on others."""
        if self.lora_rank:
            names = ",".join(self.lora_targets or ["all-linear"]).split(",")
            targets = sorted({name.strip() for name in names} - {""})
            alpha = self.lora_alpha or 2.0 * self.lora_rank
            return replace(self, lora_alpha=alpha, lora_targets=targets)
        for name in ("lora_alpha", "lora_targets", "merge", "quantize"):
            if getattr(self, name):
                raise ConfigError(f"{flag_of(name)} is for training adapters. Add --lora-rank.")
        return self


@dataclass(frozen=True, kw_only=True)
class TrainOptions(JobOptions):
    """Fine-tune a causal language model."""

    data: Path = _flag(MISSING, "a file, a folder, or a data set on the hub", type=Path)
    out: Path = _flag(MISSING, "the directory for the model, checkpoints and metrics", **_FOLDER)
    steps: int | None = _stored(None, "optimizer steps in all", "one pass over the data", **_COUNT)
    epochs: int | None = _stored(None, "passes over the data, in place of --steps", "1", **_COUNT)
    lr: float = _stored(2e-5, "the learning rate", **_AMOUNT)
    warmup_steps: int = _stored(0, "steps over which the learning rate rises linearly", **_WHOLE)
    schedule: str = _stored(
        "constant",
        "the learning rate after warm-up; linear and cosine fall towards 0",
        choices=["constant", "linear", "cosine"],
    )
    betas: Sequence[float] = _stored(
        (0.9, 0.999), "AdamW's betas; the first is SGD's momentum", **_AMOUNT, nargs=2
    )
    eps: float = _stored(1e-8, "AdamW's epsilon", **_AMOUNT)
    weight_decay: float = _stored(0.01, "the decay, which spares norms and biases", **_AMOUNT)
    router_loss: float | None = _stored(
        None, "the weight of the routers' balancing loss; 0 turns it off", "the config's", **_AMOUNT
    )
    seed: int = _stored(0, "seeds the data's order, dropout and new adapters", **_WHOLE)
    columns: Sequence[str] | None = _stored(
        None,
        "the columns to read, as in prompt=query completion=reply",
        "found by their names",
        **SEVERAL,
        metavar="ROLE=NAME",
    )
    chat_template: Path | None = _flag(
        None, "a chat template to train with and to export", "the tokenizer's", **_FILE
    )
    eval_data: str | None = _stored(
        None, "held-out data, evaluated before the first step and after the last", metavar="DATA"
    )
    eval_every: int | None = _stored(None, "also evaluate every N steps", **_COUNT)
    save_every: int | None = _stored(
        None, "save a checkpoint every N steps, and after the last", **_COUNT
    )
    keep_checkpoints: int = _stored(2, "how many of the newest checkpoints stay", **_COUNT)
    report_to: Sequence[str] = _stored(
        (),
        "trackers that get the metrics, beside metrics.jsonl; each needs the extra of its name",
        **SEVERAL,
        choices=["tensorboard", "wandb", "none"],
    )
    resume: bool = _flag(
        False,
        "go on from the newest complete checkpoint in --out, if there is one; flags that are left "
        "out keep the run's values, except --nproc, --trust-remote-code and the settings that "
        "change no result",
        **_ON,
    )
    overwrite: bool = _flag(False, "let a new run replace a finished model in --out", **_ON)
    random_init: bool = _stored(
        False, "start from random weights, so that --model needs only a config.json", **_ON_OR_OFF
    )

    def checked(self) -> Self:
        options = super().checked()
        if max(self.betas) >= 1:
            raise ConfigError("AdamW's beta1 and beta2 must be below 1. Lower --betas.")
        if self.seed >= 1 << 56:
            raise ConfigError("--seed must be below 2^56. Give a smaller one.")
        if self.eval_every and not self.eval_data:
            raise ConfigError("--eval-every has nothing to evaluate. Add --eval-data.")
        return replace(options, report_to=sorted(set(self.report_to) - {"none"}))


@dataclass(frozen=True, kw_only=True)
class PlanOptions(JobOptions):
    """Show what fits where, and predict how fast."""

    machine: Path | None = _flag(
        None, "simulate this file's machine, with a rank for each GPU", "this machine", **_FILE
    )
    json: bool = _flag(False, "print JSON", **_ON)


@dataclass(frozen=True, kw_only=True)
class CompareOptions(PlanOptions):
    """Measure or simulate what each placement costs."""

    baseline: str = _flag("none", "the placement that slowdowns refer to", choices=PLACEMENTS)
    steps: int = _flag(3, "steps that are timed at each placement", **_COUNT)
    out: Path | None = _flag(
        None, "write compare.json and compare.png there; needs the extra 'chart'", **_FOLDER
    )
    #: For the processes that `compare` starts: a placement's settings, and a file for the result.
    trial: Sequence[str] = _flag((), argparse.SUPPRESS, nargs=2)


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(Options):
    """Measure this machine, and name what would hold it back."""

    setting_names = ("nvme_dirs", "device", "io")
    json: bool = _flag(False, "print a machine file, for --machine", **_ON)


@dataclass(frozen=True, kw_only=True)
class VerifyOptions(Options):
    """Check every byte of a checkpoint."""

    checkpoint: Path = _flag(
        MISSING, "a checkpoint, or a directory of them for the newest", type=Path, metavar="CKPT"
    )


@dataclass(frozen=True, kw_only=True)
class ExportOptions(VerifyOptions):
    """Turn a checkpoint into a model that transformers loads."""

    out: Path = _flag(MISSING, "the directory for the model", **_FOLDER)
    dtype: str | None = _flag(
        None, "convert the weights", "the parameters' own", choices=["bf16", "fp16", "fp32"]
    )
    merge: bool | None = _flag(
        None, "add the adapters to the base", "the run's choice, or else off", **_ON_OR_OFF
    )
    trust_remote_code: bool = _flag(
        False, "run the code that comes with the model, which a merge needs", **_ON
    )


#: A class's docstring is its command's help.
COMMANDS: dict[str, type[Options]] = {
    "train": TrainOptions,
    "plan": PlanOptions,
    "compare": CompareOptions,
    "probe": ProbeOptions,
    "verify": VerifyOptions,
    "export": ExportOptions,
}
