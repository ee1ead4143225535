"""What the library asks of the code that knows particular kinds of models and trainers."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from overspill import _core
from overspill._library.parameters.units import Unit


class StepChecks(Protocol):
    """Watches one engine's training for mistakes of a trainer."""

    def note_inputs(self, inputs: Any) -> None:
        """Sees the arguments of each forward pass."""

    def before_step(self, *, is_adopted: bool) -> None:
        """Raises to refuse the step. An optimizer that is not adopted is `overspill.AdamW`."""


class Integration(Protocol):
    """`build_engine` takes one. Every rank calls each method."""

    def units(self, model: nn.Module, config: _core.Config, ranks: int) -> list[Unit]:
        """Divides the model. It may split parameters: see `parameters/splits.py`."""

    def slice_tokens(
        self, model: nn.Module, units: list[Unit], config: _core.Config, ranks: int
    ) -> int:
        """What `slice_tokens=auto` stands for, or 0 for no slices."""

    def build_with_workload(
        self,
        model: nn.Module,
        units: list[Unit],
        config: _core.Config,
        build: Callable[[_core.Config], _core.Engine],
    ) -> _core.Engine:
        """Calls `build` with a config that tells the planner what the units compute."""

    def step_checks(self, core: _core.Engine) -> StepChecks: ...

    def export(
        self,
        core: _core.Engine,
        model: nn.Module,
        directory: Path,
        dtype: torch.dtype | None,
        tokenizer: Any,
        *,
        merge: bool,
    ) -> None:
        """Does the work of `Engine.export`."""

    def describe_export(self, model: nn.Module) -> dict[str, Any]:
        """What a checkpoint must record, so that it can be exported without the model."""

    def save_for_export(
        self, core: _core.Engine, model: nn.Module, directory: Path
    ) -> Collection[str]:
        """Writes the files that such an export needs beside a checkpoint. Returns their names."""

    def merge_status(self, model: nn.Module) -> str:
        """Which adapters are merged into the weights. A load requires the same as its save had."""
