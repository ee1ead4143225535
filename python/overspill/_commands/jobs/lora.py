"""Adds a job's LoRA adapters to its model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from overspill import _core
from overspill._commands.jobs.extras import import_extra
from overspill._commands.jobs.job import AnyJob
from overspill._commands.jobs.lora_targets import targets_for
from overspill._commands.jobs.markers import markers_to_train
from overspill._library.api.files import ADAPTER_CONFIG
from overspill._library.api.weights import read_shared

if TYPE_CHECKING:  # `plan` reads no data.
    from overspill._commands.data.corpus import Corpus


def with_adapters(
    job: AnyJob, model: Any, checkpoint: Path | None = None, data: tuple[Any, Corpus] | None = None
) -> Any:
    """A resumed run keeps the adapters that it had.

    `data` is the tokenizer and the tokens, which are searched for untrained markers.
    """
    options = job.options
    if not options.lora_rank:
        return model
    peft = import_extra("peft", extra="lora", needed_by="--lora-rank")
    whole: list[Tensor] = []
    files = export_description(checkpoint).get("files", {}) if checkpoint else {}
    if saved := json.loads(files.get(ADAPTER_CONFIG, "{}")):
        config = peft.LoraConfig.from_peft_type(**saved)
        config.inference_mode, config.base_model_name_or_path = False, None
    else:
        alpha, targets = options.lora_alpha, options.lora_targets
        assert alpha is not None and targets is not None  # `checked` has set them.
        config = peft.LoraConfig(
            r=options.lora_rank,
            lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
            task_type="CAUSAL_LM",
            **targets_for(model, targets),
        )
        if data:
            rows, whole = markers_to_train(model, *data, targets)
            config.trainable_token_indices = rows or None
    torch.manual_seed(options.seed)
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


def export_description(checkpoint: Path) -> dict[str, Any]:
    """What the checkpoint keeps for an export, such as the configs of the model and its adapter."""
    return read_shared(_core.Checkpoint(checkpoint), checkpoint).get("export") or {}
