"""Finds the checkpoint that a run of `overspill train` goes on from, and loads it."""

from __future__ import annotations

import datetime
import json
import math
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from overspill import __version__, _core
from overspill._commands.jobs.options import TrainOptions, flag_of
from overspill._commands.runs import old_runs
from overspill._integrations.exports.description import UNUSED
from overspill._library.api.engine import Engine
from overspill._library.api.weights import read_shared

_NAME = re.compile(r"step-(\d+)")

#: These flags decide what the weights and the position in the data mean, so they cannot change.
_FIXED = ("dtype", "packing", "lora_rank", "lora_alpha", "lora_targets", "quantize")


@dataclass
class Position:
    """How far a run has got, with the data and flags that resuming it needs."""

    step: int = 0
    sequences: int = 0
    sequences_per_step: int = 0
    data: str = ""
    flags: dict[str, Any] = field(default_factory=dict)
    #: The model's config.json, and the date that chat templates print.
    config: str = ""
    today: str = ""
    #: The version that began the run. Where later ones differ, the run keeps that one's rules.
    release: str = __version__
    #: Whether whole rows share sequences. None until that is found out.
    packs: bool | None = None
    #: Whether batches are padded to a few lengths. None until that is found out.
    pads: bool | None = None
    #: The text of --chat-template, so that resuming needs no file.
    chat_template: str = ""
    #: Names the run for W&B.
    identity: str = ""
    #: The engine's settings that change results.
    settings: dict[str, str] = field(default_factory=dict)


def numbered(root: Path) -> dict[int, Path]:
    """The directories of a run's steps, complete or not, with the newest first."""
    found = {int(m[1]): path for path in root.glob("step-*") if (m := _NAME.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


def folder_for(root: Path, reason: str) -> Path:
    """Where checkpoints are set aside. A rename cannot leave the drive that `root` is on."""
    return root / reason if root.is_symlink() or root.is_mount() else root.with_name(reason)


def set_aside(checkpoint: Path, reason: str) -> Path:
    """Moves it where --resume does not look. Nothing is deleted."""
    folder = folder_for(checkpoint.parent, reason)
    folder.mkdir(exist_ok=True)
    name = checkpoint.name
    while (folder / name).exists():
        name += "+"
    return checkpoint.rename(folder / name)


def require_same_flags(options: TrainOptions, earlier: Mapping[str, Any]) -> None:
    for name in _FIXED if earlier else ():
        if getattr(options, name) != (before := earlier.get(name)):
            had = f"had {flag_of(name)} {before}" if before else f"had no {flag_of(name)}"
            raise _core.ConfigError(
                f"The run in '{options.out}' {had}, and that cannot change. Leave the flag out, "
                "or give another --out."
            )


def seed_ranks(engine: Engine, position: Position) -> None:
    seed = position.flags["seed"]
    torch.manual_seed(seed * engine.world_size + engine.rank + (position.step << 32))


def random_state(engine: Engine) -> dict[str, torch.Tensor]:
    on_gpu = {"cuda": torch.cuda.get_rng_state()} if engine.device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state()} | on_gpu


def set_random_state(engine: Engine, state: Mapping[str, torch.Tensor]) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    if "cuda" in state and engine.device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"].cpu())


def _copy_kernels(given: Any, saved: Any) -> None:
    """transformers reads these choices from a config.json, but never writes them to one."""
    saved._attn_implementation = given._attn_implementation
    saved._experts_implementation = given._experts_implementation
    for name in given.sub_configs:
        if all(parts := [getattr(config, name, None) for config in (given, saved)]):
            _copy_kernels(*parts)


class Resumption:
    """It keeps all checkpoints as candidates, since damage may show only while one loads."""

    def __init__(self, out: Path, *, resume: bool) -> None:
        self._root = out / "checkpoints"
        self._left = [p for p in numbered(self._root).values() if (p / "manifest.json").exists()]
        latest = _core.Checkpoint.latest(self._root, lambda warning: None)
        if latest and latest not in self._left:
            self._left.insert(0, latest)
        self._damaged: dict[Path, str] = {}
        self.checkpoint: Path | None = None
        #: What the checkpoint keeps for an export.
        self.export: dict[str, Any] = {}
        self.position = Position(today=datetime.date.today().isoformat())
        if not self._left and not any(self._root.glob("*/manifest.json")):
            return
        if not resume:
            raise _core.ConfigError(
                f"'{self._root}' holds an earlier run. Add --resume to go on with it, or give "
                "another --out."
            )
        self.checkpoint, shared = self._first_that_works(self._read)
        self.export = shared["export"] or {}
        try:
            self.position = Position(**old_runs.complete_position(shared["extra"], self.export))
        except (TypeError, ValueError) as error:
            raise _core.CheckpointError(
                f"'{self.checkpoint}' was not saved by overspill train, or by a later release. "
                "Load it with Engine.load."
            ) from error

    def _read(self, directory: Path) -> dict[str, Any]:
        checkpoint = _core.Checkpoint(directory)
        checkpoint.verify_attachments(UNUSED)
        return read_shared(checkpoint, directory)

    @property
    def candidates(self) -> list[Path]:
        """The checkpoints that have shown no damage so far, with the newest first."""
        return list(self._left)

    def _first_that_works(self, use: Callable[[Path], Any]) -> tuple[Path, Any]:
        while self._left:
            try:
                return self._left[0], use(self._left[0])
            except _core.CheckpointError as error:
                self._damaged[self._left.pop(0)] = str(error)
        cause = next(iter(self._damaged.values()), "They are damaged.")
        raise _core.CheckpointError(
            f"No checkpoint in '{self._root}' can be used. {cause} Restore one, or give another "
            "--out."
        )

    def earlier_settings(self) -> dict[str, str]:
        if not self.checkpoint:
            return {}
        return self.position.settings | {"moments": _core.Checkpoint(self.checkpoint).moments}

    def earlier_flags(self, options: TrainOptions, ranks: int) -> dict[str, Any]:
        """The run's values for the flags that are left out."""
        if not self.position.flags:
            return {}
        flags = old_runs.missing_flags(options) | self.position.flags
        if options.given & {"steps", "epochs"}:  # Either replaces both.
            flags |= {"steps": None, "epochs": None}
        # A step keeps its number of sequences, if that divides evenly among the new ranks.
        share, rest = divmod(self.position.sequences_per_step, ranks)
        if not share or rest or options.given & {"batch_size", "accumulate"}:
            return flags
        size = math.gcd(share, flags["batch_size"])
        return flags | {"batch_size": size, "accumulate": share // size}

    def config_instead_of(self, given: Any, *, warn: Callable[[str], None]) -> Any:
        """Returns the checkpoint's config if it has one, since the weights were trained with it."""
        if not self.position.config:
            return given
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            print(self.position.config, file=file, flush=True)
            if json.loads(self.position.config).get("model_type") != given.model_type:
                raise _core.ConfigError(
                    f"'{self.checkpoint}' is of another type of model than '{given.name_or_path}'. "
                    "Give the run's own --model, or another --out."
                )
            saved = type(given).from_json_file(file.name)
        saved.name_or_path = given.name_or_path
        _copy_kernels(given, saved)
        then, now = (json.loads(config.to_json_string(use_diff=False)) for config in (saved, given))
        changed = [key for key in sorted(then | now) if then.get(key) != now.get(key)]
        if changed := [key for key in changed if key not in ("architectures", "dtype")]:
            warn(
                f"The config of '{given.name_or_path}' differs from the checkpoint's in "
                f"{', '.join(changed)}. The checkpoint's is used."
            )
        return saved

    def possible_days(self) -> list[str]:
        """The day on which the run began, or candidates for it."""
        if self.position.today or not self.checkpoint:
            return [self.position.today]
        return old_runs.possible_days(self.checkpoint, self.position.step)

    def load(
        self, engine: Engine, is_sound: Callable[[], bool], say: Callable[[str], None]
    ) -> None:
        """On another number of ranks, the random state is seeded afresh."""
        newest, loaded = self._first_that_works(engine.load)

        def load_if_sound(directory: Path) -> Any:
            extras = loaded if directory == newest else engine.load(directory)
            if not is_sound():
                raise _core.CheckpointError(
                    f"The weights in '{directory}' give no finite gradient."
                )
            return extras

        self.checkpoint, (extra, random) = newest, loaded
        if len(self._left) > 1:
            damaged = dict(self._damaged)
            try:
                self.checkpoint, (extra, random) = self._first_that_works(load_if_sound)
            except _core.CheckpointError:  # If all fail, the sample may be to blame.
                self._damaged = damaged
                engine.load(newest)
        self.position.step, self.position.sequences = extra["step"], extra["sequences"]
        for directory, cause in self._damaged.items() if engine.rank == 0 else ():
            say(f"{cause} It is passed over, and moved to '{set_aside(directory, 'damaged')}'.")
        say(f"Resuming from '{self.checkpoint}'.")
        seed_ranks(engine, self.position)
        if random is not None:
            set_random_state(engine, random)
