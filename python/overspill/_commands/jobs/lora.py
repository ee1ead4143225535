"""Adds a job's LoRA adapters to its model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._commands.data.corpus import Corpus
from overspill._commands.jobs.job import Job
from overspill._commands.jobs.lora_targets import default_targets
from overspill._commands.jobs.markers import markers_to_train
from overspill._integrations.exports.adapter_names import unloadable
from overspill._library.checkpoints.save_and_load import read_shared
from overspill._library.exports.folders import ADAPTER_CONFIG


def with_adapters(
    job: Job, model: Any, checkpoint: Path | None = None, data: tuple[Any, Corpus] | None = None
) -> Any:
    """`data` is the tokenizer and the tokens. A resumed run keeps the adapters that it had."""
    arguments = job.arguments
    if not arguments.lora_rank:
        return model
    try:
        import peft
    except ImportError as error:
        raise _core.ConfigError(
            f"--lora-rank needs PEFT: {error}. Run pip install 'overspill[lora]'."
        ) from error
    whole: list[Tensor] = []
    if checkpoint and (saved := _saved_settings(checkpoint)):
        config = peft.LoraConfig.from_peft_type(**saved)
        config.inference_mode, config.base_model_name_or_path = False, None
    else:
        alpha = arguments.lora_alpha
        config = peft.LoraConfig(
            r=arguments.lora_rank,
            lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
            task_type="CAUSAL_LM",
            **_targets(model, arguments.lora_targets),
        )
        if data and not arguments.random_init:
            rows, whole = markers_to_train(model, *data, arguments.lora_targets)
            config.trainable_token_indices = rows or None
    torch.manual_seed(arguments.seed)
    try:
        model = peft.get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise _core.ConfigError(
            f"PEFT cannot adapt those layers: {str(error)[:300]} Give other --lora-targets."
        ) from error
    if checkpoint:
        trained = {row[0] for row in _core.Checkpoint(checkpoint).tensors() if row[3]}
        whole = [weight for name, weight in model.named_parameters() if name in trained]
    for weight in whole:  # The export puts it in the adapter's file, from which PEFT loads it.
        weight.requires_grad_()
    return model


def _saved_settings(checkpoint: Path) -> dict[str, Any]:
    recipe = read_shared(_core.Checkpoint(checkpoint), checkpoint)["export"] or {}
    return dict(json.loads(recipe.get("files", {}).get(ADAPTER_CONFIG, "{}")))


def _targets(model: nn.Module, wanted: list[str]) -> dict[str, Any]:
    """For PEFT's config. PEFT would pass over a misspelt name in silence."""
    layers = [f".{name}" for name, module in model.named_modules() if hasattr(module, "weight")]
    stacked = [f".{name}" for name, weight in model.named_parameters() if weight.dim() == 3]
    modules = [w for w in wanted if any(name.endswith(f".{w}") for name in layers)]
    stacks = [w for w in wanted if any(name.endswith(f".{w}") for name in stacked)]
    if unknown := set(wanted) - {*modules, *stacks, "all-linear"}:
        known = sorted({name.rpartition(".")[2] for name in layers + stacked} - {"weight"})
        raise _core.ConfigError(
            f"--lora-targets names '{min(unknown)}', which the model lacks. Choose from "
            f"all-linear, {', '.join(known)}."
        )
    ends = tuple(f".{name}" for name in modules)
    if lost := unloadable(model, (name[1:] for name in layers if name.endswith(ends))):
        raise _core.ConfigError(
            f"PEFT could not load an adapter of '{lost[0]}'. Leave it out of --lora-targets."
        )
    if "all-linear" not in wanted:
        return {"target_modules": modules, "target_parameters": stacks or None}
    if modules:
        raise _core.ConfigError(
            f"all-linear cannot be combined with the layer '{modules[0]}'. Name every layer in "
            "--lora-targets."
        )
    left_out, experts = default_targets(model)
    return {
        "target_modules": "all-linear",
        "exclude_modules": left_out or None,
        "target_parameters": stacks or experts or None,
    }
