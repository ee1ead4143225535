"""Inspects a PEFT model, and collects the tensors and configs of its adapters' files."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from overspill._core import ConfigError

#: Starts every key in an adapter's file, even if the adapter was added without a `PeftModel`.
PREFIX = "base_model.model."
#: Wrappers add these to a module's path: `torch.compile`'s, and that of `checkpoint_wrapper`.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def adapter_layers(model: nn.Module) -> Iterator[Any]:
    """The modules that PEFT has put in the place of the model's own."""
    if "peft" not in sys.modules:
        return iter(())
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return (m for m in model.modules() if isinstance(m, BaseTunerLayer | AuxiliaryTrainingWrapper))


def _is_wrapper(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(
        model, peft.PeftModel | peft.PeftMixedModel | peft.tuners.tuners_utils.BaseTuner
    )


def base_of(model: Any) -> Any:
    """The model inside PEFT's wrapper. With learned prompts, or no wrapper, it is `model`."""
    if not _is_wrapper(model):
        return model
    from peft.tuners.tuners_utils import BaseTuner

    tuner = model if isinstance(model, BaseTuner) else model.base_model
    return tuner.model if isinstance(tuner, BaseTuner) else model


def network_of(model: Any) -> Any:
    """The model that was opened, inside PEFT's and the compiler's wrappers."""
    model = getattr(model, "_orig_mod", model)
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else base_of(model)
    return getattr(base, "_orig_mod", base)


def is_unloaded(model: Any) -> bool:
    """After `merge_and_unload` or `unload`, PEFT's wrapper still lists the adapters."""
    return base_of(model) is not model and next(adapter_layers(model), None) is None


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None)) and not is_unloaded(model)


def merged_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in adapter_layers(model) if getattr(layer, "merged_adapters", None)]


def merge_status(model: Any) -> str:
    """Whether the base's weights include the adapters. Checkpoints store these strings."""
    if is_unloaded(model):
        return "unloaded"
    names = {name for layer in merged_layers(model) for name in layer.merged_adapters}
    return f"merged ({', '.join(sorted(names))})" if names else "not merged"


def folder_of(adapter: str) -> str:
    return "" if adapter == "default" else f"{adapter}/"


def adapters_parameters(model: Any) -> set[int]:
    """The ids of the adapters' parameters. Paths would mislead if a module is named like one."""
    names = getattr(model, "peft_config", {}).keys()
    return {
        id(parameter)
        for module in model.modules()
        if isinstance(module, nn.ModuleDict | nn.ParameterDict) and set(module.keys()) <= names
        for parameter in module.parameters()
    }


def adapter_state(
    model: Any, adapter: str, state: dict[str, Tensor], more: dict[str, Tensor]
) -> dict[str, Tensor]:
    """What PEFT would save, and `more`: trained weights of the base, which PEFT loads too."""
    import peft

    # Older PEFT looks a tensor up by its module's path, but some wrappers shorten the keys.
    by_path = {path: p for path, p in model.named_parameters() if _unwrapped(path) in state}
    tensors = dict(peft.get_peft_model_state_dict(model, by_path | state, adapter))
    saved = set(map(id, tensors.values()))
    _require_all_matrices(model, adapter, saved)
    tensors |= {key: tensor for key, tensor in more.items() if id(tensor) not in saved}
    prefix = "" if isinstance(model, peft.PeftModel | peft.PeftMixedModel) else PREFIX
    if _is_wrapper(model) and prefix:  # A tuner by itself, which calls its base `model`.
        prefix = "base_model."
    return {prefix + _unwrapped(key): tensor for key, tensor in tensors.items()}


def path_in_base(name: str) -> str:
    """A tensor's name in an adapted model, without the wrappers around that model."""
    return _unwrapped(name).removeprefix(PREFIX)


def _unwrapped(path: str) -> str:
    """The path in the model that a loader builds, which has no wrappers."""
    return ".".join(part for part in path.split(".") if part not in _WRAPPERS)


def _require_all_matrices(model: Any, adapter: str, saved: set[int]) -> None:
    """PEFT picks tensors by name, and can miss some. Only LoRA's can be checked by identity."""
    if model.peft_config[adapter].peft_type != "LORA":
        return
    ends = tuple(f".lora_{matrix}.{adapter}.weight" for matrix in "AB")
    for name, parameter in model.named_parameters():
        if name.endswith(ends) and id(parameter) not in saved:
            raise ConfigError(
                f"PEFT would leave '{name}' out of the adapter's file. Give no adapter the name "
                "of a module, or export with merge=True."
            )


def write_adapter_configs(model: Any, path: Path) -> None:
    base = network_of(model)
    for adapter, live in model.peft_config.items():
        config = copy.copy(live)
        if isinstance(targets := getattr(config, "target_modules", None), set | list):
            config.target_modules = set(map(_unwrapped, targets))
        config.inference_mode = True
        config.base_model_name_or_path = (
            config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        )
        origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(
            path / folder_of(adapter), auto_mapping_dict=None if config.task_type else origin
        )
    if isinstance(model, sys.modules["peft"].PeftModel):
        model.create_or_update_model_card(path)
