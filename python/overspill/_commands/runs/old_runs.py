"""Resumes the runs that releases 0.1.0 and 0.2.0 began. No new run needs anything here.

Such a run keeps the rules that it began with. Those for tokenising are in `data/old_runs.py`.
"""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from overspill._commands.jobs.options import TrainOptions

RELEASES = ("0.1.0", "0.2.0")


def complete_position(saved: Mapping[str, Any], export: Mapping[str, Any]) -> dict[str, Any]:
    """0.2.0 saved only whether 0.1.0 had begun the run. 0.1.0 saved neither that nor the config."""
    values = dict(saved)
    values.setdefault("release", "0.1.0" if values.pop("began_in_release_1", True) else "0.2.0")
    config = export.get("files", {}).get("config.json", b"")
    return values | {"config": values.get("config") or config.decode()}


def missing_flags(options: TrainOptions) -> dict[str, Any]:
    """0.1.0 joined every kind of data, and saved no --packing. `auto` is accepted for that."""
    is_auto = "packing" in options.given and options.packing == "auto"
    return {"packing": "auto" if is_auto else "joined"}


def packing(release: str, flag: str) -> str:
    return "joined" if release == "0.1.0" else flag


def possible_days(checkpoint: Path, step: int) -> list[str]:
    """0.1.0 did not save the day on which a run began, so that is estimated from its times."""
    saved_at = json.loads((checkpoint / "manifest.json").read_bytes())["saved_at"] / 1e9
    seconds = 0.0
    with suppress(OSError, ValueError, KeyError, TypeError):
        for line in checkpoint.parent.with_name("metrics.jsonl").read_text().splitlines():
            row = json.loads(line)
            seconds += row["seconds"] * (row["step"] <= step)
    began = datetime.date.fromtimestamp(saved_at - seconds)
    return [(began + datetime.timedelta(days)).isoformat() for days in (0, -1, 1, -2)]


def keeps_its_shapes(release: str) -> bool:
    """Padding and attention by rows would change the draws of dropout."""
    return release in RELEASES


def checks_its_tokenizer(release: str) -> bool:
    """Their checkpoints have no checksums for the tokenizer, so their copy may be the wrong one."""
    return release not in RELEASES


def parameter_groups(release: str, model: nn.Module) -> list[dict[str, Any]] | None:
    """They had one group, so weight decay did not spare norms and biases."""
    return [{"params": list(model.parameters())}] if release in RELEASES else None


def model_class(model_config: Any, export: Mapping[str, Any]) -> Any:
    """They built Qwen3.5 and others without the tower, which gives the weights other names."""
    if type(model_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    saved = (export.get("base_configs") or export.get("files", {})).get("config.json")
    has_tower = saved and json.loads(saved)["model_type"] == model_config.model_type
    return None if has_tower else transformers.AutoModelForCausalLM
