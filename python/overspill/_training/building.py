"""Builds a job's model as its flags ask: with its weights, with random ones, or with none."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from overspill import _core
from overspill._models.loading import build_empty, from_config, from_pretrained
from overspill._training.job import Job


def stored_model(job: Job, checkpoint: Path | None = None) -> Any:
    """A resumed run gets its weights from the checkpoint, so the first ones may be gone."""
    source = job.arguments.model
    if not job.arguments.random_init:
        saved = {"config": job.model_config} if checkpoint else {}
        try:
            model = from_pretrained(source, job.dtype, job.model_class, **_options(job), **saved)
        except _core.Error:
            if not checkpoint:
                raise
        else:
            return _with_adapters(job, model)
    tensors = _core.Checkpoint(checkpoint).tensors() if checkpoint else []
    mixed = any(dtype == _core.DType.FP32 and "lora_" not in name for name, _, dtype, *_ in tensors)
    model = _random_base(job, keep_in_fp32=mixed)
    if not job.arguments.random_init:
        with suppress(OSError, ValueError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(source)
    return _with_adapters(job, model)


def random_model(job: Job) -> Any:
    """With the dtypes that the stored weights would have."""
    return _with_adapters(job, _random_base(job, keep_in_fp32=True))


def _random_base(job: Job, *, keep_in_fp32: bool) -> Any:
    described = job.model_config, job.dtype, job.model_class, job.arguments.seed
    return from_config(*described, keep_in_fp32=keep_in_fp32, **_options(job))


def empty_model(job: Job) -> Any:
    """A tower may need a library that the planning machine lacks, as Gemma 3n's needs timm."""
    try:
        model = build_empty(job.model_class, job.model_config, job.dtype, **_options(job))
    except _core.ConfigError as error:
        text = job.model_config.get_text_config()
        separable = type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if not (separable and isinstance(error.__cause__, ImportError)):
            raise
        model = build_empty(transformers.AutoModelForCausalLM, text, job.dtype, **_options(job))
        logging.getLogger("overspill").warning("Only the language model is counted. %s", error)
    with torch.device("meta"):
        return _with_adapters(job, model)


def _options(job: Job) -> dict[str, Any]:
    arguments = job.arguments
    options: dict[str, Any] = {"trust_remote_code": arguments.trust_remote_code}
    options["attn_implementation"] = arguments.attention
    if arguments.quantize:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=arguments.quantize,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=job.dtype,
        )
    return options


def _with_adapters(job: Job, model: Any) -> Any:
    arguments = job.arguments
    if not arguments.lora_rank:
        return model
    try:
        import peft
    except ImportError as error:
        raise _core.ConfigError(
            f"--lora-rank needs PEFT: {error}. Run pip install 'overspill[lora]'."
        ) from error
    modules, stacks = _targets(model, arguments.lora_targets)
    alpha = arguments.lora_alpha
    config = peft.LoraConfig(
        r=arguments.lora_rank,
        lora_alpha=int(alpha) if alpha == int(alpha) else alpha,
        target_modules=modules,
        target_parameters=stacks or None,
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(arguments.seed)
    try:
        return peft.get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise _core.ConfigError(
            f"PEFT cannot adapt those layers: {str(error)[:300]} Give other --lora-targets."
        ) from error


def _targets(model: nn.Module, wanted: list[str]) -> tuple[str | list[str], list[str]]:
    """Names of layers, and of stacks of experts. PEFT would pass over a misspelt one in silence."""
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
    if "all-linear" not in wanted:
        return modules, stacks
    if modules:
        raise _core.ConfigError(
            f"all-linear cannot be combined with the layer '{modules[0]}'. Name every layer in "
            "--lora-targets."
        )
    return "all-linear", stacks


def chosen_units(job: Job, model: nn.Module) -> list[type[nn.Module]] | None:
    if not job.arguments.units:
        return None
    classes = {type(module) for module in model.modules() if any(True for _ in module.parameters())}
    names = {each.__name__ for each in classes}
    if unknown := set(job.arguments.units) - names:
        raise _core.ConfigError(
            f"--units names '{min(unknown)}', which the model lacks. Choose from "
            f"{', '.join(sorted(names))}."
        )
    return [each for each in classes if each.__name__ in job.arguments.units]


def parameter_count(model: nn.Module) -> int:
    """A 4-bit matrix counts by its weights, and not by its bytes and scales."""
    packed = [m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.itemsize == 1]
    stored = sum(p.numel() for m in packed for p in m.parameters() if p is not m.bias)
    weights = sum(m.in_features * m.out_features for m in packed)
    return sum(p.numel() for p in model.parameters()) - stored + weights
