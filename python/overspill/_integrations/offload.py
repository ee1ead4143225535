"""The public `offload`. It gives the library what is known of transformers, PEFT and Lightning."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overspill import _core
from overspill._integrations.exports.description import UNUSED, describe_export, save_unused
from overspill._integrations.exports.export_model import export_model
from overspill._integrations.lightning import LightningChecks
from overspill._integrations.models.adapters import merge_status
from overspill._integrations.models.arithmetic import Arithmetic, Usage, checkpoints_blocks
from overspill._integrations.models.division import ALLOCATOR_MARGIN, room_for_trainer, units_for
from overspill._integrations.models.hints import OFF_DEVICE, with_workload
from overspill._integrations.models.sizes import text_config
from overspill._integrations.models.slices import choose_slice
from overspill._library.api.engine import Engine, SavedStage, build_engine
from overspill._library.api.settings import config_of
from overspill._library.api.weights import Unit, UnitChoice


def offload(model: nn.Module, units: UnitChoice = None, **settings: Any) -> Engine:
    """Moves the model's parameters into an engine, in place. Every rank calls it.

    `units` lists the modules, or classes of them, that are fetched whole. The default finds the
    repeated blocks. Rank 0's weights and buffers win. See docs/settings.md for the settings.

    The default units are:
    - each member of a ModuleList or a Sequential, or its inner blocks if it mostly consists of
      repeated ones that are not experts;
    - each largest subtree between the blocks, such as the embedding;
    - the children of any of those that is too large for the device, and so on down.
    A unit needs room for its weights twice and its gradients once, and on several ranks for each
    once more. It is too large if that and a little staging exceed `device_memory`, or with `auto`
    what the activations leave of the GPU. On the CPU, modules are split only if `device_memory` is
    set.

    A stack of transformers' fused experts that cannot fit becomes up to 16 new parameters, such as
    `experts.groups.0.down_proj`, also in an optimizer that holds it. Exports and checkpoints hold
    the whole stack. Experts that are tied, or that PEFT adapts or trains, are never split.

    The GPU is the one that `torch.cuda.set_device` chose. If that is GPU 0, each rank takes the GPU
    of its local rank. PyTorch's cache is emptied first. On the CPU, glibc is told to keep up to 256
    MB of freed memory, unless `MALLOC_TRIM_THRESHOLD_` or a similar variable is set.
    """
    config = config_of(settings)
    return offload_with(model, units, config, guess_usage(model, config.activations))


def offload_with(
    model: nn.Module,
    choice: UnitChoice,
    config: _core.Config,
    usage: Usage,
    *,
    working_bytes: int = 0,
    of_a_run: bool = False,
    read_weights: bool = True,
    saved: SavedStage | None = None,
) -> Engine:
    """`offload` for a trainer. `_Models` and `build_engine` explain the keywords."""
    integration = _Models(choice, usage, working_bytes, of_a_run)
    return build_engine(model, config, integration, read_weights=read_weights, saved=saved)


def guess_usage(model: nn.Module, activations: object) -> Usage:
    """How an unknown trainer will run the model, given the setting `activations`."""
    recomputes = checkpoints_blocks(model)
    if recomputes is None:  # If the user has named a tier, reserve enough for either case.
        recomputes = activations not in OFF_DEVICE
    return Usage(recomputes_blocks=recomputes)


@dataclass(frozen=True)
class _Models:
    """The library's `Integration`, for any model."""

    choice: UnitChoice
    usage: Usage
    #: What the trainer needs on the device besides what forward keeps, or 0 if that is unknown.
    working_bytes: int
    #: Whether the model is that of `overspill train`. See `export_model`.
    of_a_run: bool

    def units(self, model: nn.Module, config: _core.Config, ranks: int) -> list[Unit]:
        return units_for(model, self.choice, config, ranks, None, self.usage.activation_bytes)

    def slice_tokens(
        self, model: nn.Module, units: list[Unit], config: _core.Config, ranks: int
    ) -> int:
        if self.working_bytes:  # The trainer has chosen, and has counted its memory for that.
            return self.usage.slice_tokens
        if not (config.tokens and self.usage.recomputes_blocks and text_config(model)):
            return 0
        arithmetic, tokens = Arithmetic(model, units, self.usage), config.tokens

        def need(size: int) -> float:
            block = arithmetic.block_bytes(tokens, size, on_cpu=config.device == "cpu")
            return ALLOCATOR_MARGIN * (block + arithmetic.sum_bytes(size))

        return choose_slice(tokens, need, room_for_trainer([], config, ranks))

    def build_with_workload(
        self,
        model: nn.Module,
        units: list[Unit],
        config: _core.Config,
        build: Callable[[_core.Config], _core.Engine],
    ) -> _core.Engine:
        usage = replace(self.usage, slice_tokens=config.slice_tokens or 0)
        arithmetic = Arithmetic(model, units, usage)
        try:
            core = build(with_workload(config, arithmetic, self.working_bytes))
            fits = core.plan.kept_activation_bytes["device"] <= core.plan.activation_bytes
        except _core.CapacityError:
            # `tokens` is only a hint, and the real batches may be smaller, so plan again without
            # the activations. With `activations=auto`, the planner does that itself.
            if self.working_bytes or not config.tokens or config.activations != "device":
                raise
            core, fits = build(with_workload(config, arithmetic, 0, keeps=False)), False
        if not fits and config.tokens and core.rank == 0:
            tokens = self.usage.tokens or config.tokens
            logging.getLogger("overspill").warning(
                "Forward is estimated to keep %s for %d tokens, and the plan has no room for that. "
                "If the device runs out of memory, checkpoint the blocks, use a smaller "
                "micro-batch, or give nvme_dirs and leave activations on auto.",
                _core.format_size(arithmetic.kept_bytes(tokens)),
                tokens,
            )
        return core

    def step_checks(self, core: _core.Engine) -> LightningChecks:
        return LightningChecks(core)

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
        export_model(core, model, directory, dtype, tokenizer, merge=merge, of_a_run=self.of_a_run)

    def describe_export(self, model: nn.Module) -> dict[str, Any]:
        return describe_export(model)

    def save_for_export(self, core: _core.Engine, model: nn.Module, directory: Path) -> list[str]:
        return [UNUSED] if save_unused(core, model, directory) else []

    def merge_status(self, model: nn.Module) -> str:
        return merge_status(model)
