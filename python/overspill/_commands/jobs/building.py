"""Builds a job's model as its flags ask: with its weights, with random ones, or with none."""

from __future__ import annotations

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from overspill import _core
from overspill._commands.jobs.job import AnyJob, Job
from overspill._commands.jobs.lora import export_description, with_adapters
from overspill._commands.jobs.options import TrainOptions
from overspill._integrations.exports.description import saved_origin
from overspill._integrations.loading.empty import build_empty
from overspill._integrations.loading.from_pretrained import from_config, from_pretrained
from overspill._integrations.loading.origin import adopt
from overspill._integrations.models.towers import give_text_alone

_OF_ADAPTERS = re.compile("lora_|trainable_tokens_")


def stored_model(job: Job[TrainOptions], checkpoint: Path | None = None) -> Any:
    """The model without adapters. With a checkpoint, the base's weights may be gone."""
    model = _opened(job, checkpoint)
    if checkpoint and (origin := saved_origin(checkpoint, export_description(checkpoint))):
        adopt(model, origin)
    give_text_alone(model)
    return model


def _opened(job: Job[TrainOptions], checkpoint: Path | None) -> Any:
    source = job.options.model
    if not job.options.random_init:
        saved = {"config": job.model_config} if checkpoint else {}
        try:
            return from_pretrained(source, job.dtype, job.model_class, **_keywords(job), **saved)
        except _core.Error:
            if not checkpoint:
                raise
    tensors = _core.Checkpoint(checkpoint).tensors() if checkpoint else []
    in_fp32 = (name for name, _, dtype, *_ in tensors if dtype == _core.DType.FP32)
    model = _random_base(job, keep_in_fp32=not all(map(_OF_ADAPTERS.search, in_fp32)))
    if not job.options.random_init:
        with suppress(OSError, ValueError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    return model


def random_model(job: AnyJob) -> Any:
    """Its parameters have the dtypes that the stored weights would have."""
    return with_adapters(job, _random_base(job, keep_in_fp32=True))


def _random_base(job: AnyJob, *, keep_in_fp32: bool) -> Any:
    described = job.model_config, job.dtype, job.model_class, job.options.seed
    return from_config(*described, keep_in_fp32=keep_in_fp32, **_keywords(job))


def empty_model(job: AnyJob) -> Any:
    """A tower may need a library that the planning machine lacks, as Gemma 3n's needs timm."""
    try:
        model = build_empty(job.model_class, job.model_config, job.dtype, **_keywords(job))
    except _core.ConfigError as error:
        text = job.model_config.get_text_config()
        separable = type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not (separable and isinstance(error.__cause__, ImportError)):
            raise
        model = build_empty(transformers.AutoModelForCausalLM, text, job.dtype, **_keywords(job))
        logging.getLogger("overspill").warning("Only the language model is counted. %s", error)
    with torch.device("meta"):
        return with_adapters(job, model)


def _keywords(job: AnyJob) -> dict[str, Any]:
    """For transformers' `from_pretrained` and `from_config`."""
    keywords: dict[str, Any] = {"trust_remote_code": job.options.trust_remote_code}
    keywords["attn_implementation"] = job.options.attention
    if job.options.quantize:
        keywords["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=job.options.quantize,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=job.dtype,
        )
    return keywords


def chosen_units(job: AnyJob, model: nn.Module) -> list[type[nn.Module]] | None:
    if not job.options.units:
        return None
    classes = {type(module) for module in model.modules() if any(True for _ in module.parameters())}
    names = {each.__name__ for each in classes}
    if unknown := set(job.options.units) - names:
        raise _core.ConfigError(
            f"--units names '{min(unknown)}', which the model lacks. Choose from "
            f"{', '.join(sorted(names))}."
        )
    return [each for each in classes if each.__name__ in job.options.units]


def parameter_count(model: nn.Module) -> int:
    """A 4-bit matrix counts by its weights, and not by its bytes and scales."""
    packed = [m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.itemsize == 1]
    stored = sum(p.numel() for m in packed for p in m.parameters() if p is not m.bias)
    weights = sum(m.in_features * m.out_features for m in packed)
    return sum(p.numel() for p in model.parameters()) - stored + weights
