"""Exports a live model as files that stock transformers, or PEFT, loads."""

from __future__ import annotations

import functools
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill import _core
from overspill._models.quantization import has_4_bit_layers
from overspill._models.stored_form import (
    as_stored,
    is_from_transformers,
    is_stored_differently,
    write_configs,
)
from overspill._parameters.held import Held
from overspill._storage.exporter import WEIGHTS, dtype_to_read, dtype_to_write, unread, write_export


def export_model(
    core: _core.Engine, model: Any, directory: Path, dtype: torch.dtype | None, tokenizer: Any
) -> None:
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise _core.ConfigError(f"Cannot export as {dtype!r}. Pass a dtype such as torch.bfloat16.")
    files: dict[str, dict[str, Tensor]] = {}
    savers: list[Callable[[Path], object]] = []
    if getattr(model, "peft_config", None):
        savers.append(
            functools.partial(model.save_pretrained, state_dict=_with_adapters_read(model, dtype))
        )
    elif refusal := _refusal(model):
        raise _core.ConfigError(refusal)
    else:
        files[WEIGHTS] = _unread_state(model, dtype)
        if is_from_transformers(model):
            files[WEIGHTS] = as_stored(model, files[WEIGHTS])
            savers.append(lambda folder: write_configs(model, folder, dtype or model.dtype))
    if tokenizer is not None:
        savers.append(tokenizer.save_pretrained)
    write_export(core, directory, files, lambda folder: [save(folder) for save in savers])


def describe_export(model: Any) -> dict[str, Any]:
    """What a checkpoint carries for `overspill export`: configs, and the tensor for each key."""
    if refusal := _refusal(model):
        return {"refusal": refusal}
    state = model.state_dict(keep_vars=True)
    names = {id(v): held.name if (held := Held.of(v)) else k for k, v in state.items()}
    tensors = {WEIGHTS: _untied_state(model)}
    differently = False
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary)
        try:
            if adapters := getattr(model, "peft_config", None):
                tensors = {}
                for adapter, config in adapters.items():
                    folder = "" if adapter == "default" else f"{adapter}/"
                    tensors[f"{folder}adapter_{WEIGHTS}"] = _adapter_state(model, state, adapter)
                    config.save_pretrained(path / folder)
            elif is_from_transformers(model):
                write_configs(model, path, model.dtype)
                differently = is_stored_differently(model, tensors[WEIGHTS])
        except Exception as error:  # A missing config must not stop the save.
            logging.getLogger("overspill").warning("The checkpoint lacks a config: %s", error)
        files = {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}
    keys = {
        file: {
            key: held.name if (held := Held.of(v)) else names.get(id(v)) for key, v in state.items()
        }
        for file, state in tensors.items()
    }
    return {"tensors": keys, "files": files, "stored_differently": differently}


def _refusal(model: Any) -> str | None:
    """4-bit layers keep their scales in a form of ours, which transformers could not load."""
    if getattr(model, "peft_config", None) or not has_4_bit_layers(model):
        return None
    return (
        "A model with 4-bit layers is exported only as a PEFT adapter. Wrap it with "
        "peft.get_peft_model, and list other layers to train in modules_to_save."
    )


def _read(held: Held, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype_to_write(held.dtype, dtype)
    return held.read_field(_core.Field.WEIGHT, dtype_to_read(held.dtype, dtype)).to(dtype)


def _unread_state(model: Any, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """The model's tensors. Only the weight that was read last stays in memory."""
    whole = functools.lru_cache(maxsize=1)(lambda held: _read(held, dtype).view(-1))

    def weight(key: str, held: Held) -> Tensor:
        def read(first: int, count: int) -> Tensor:
            return whole(held)[first : first + count]

        return unread(key, held.meta.shape, dtype_to_write(held.dtype, dtype), read)

    return {
        key: weight(key, held) if (held := Held.of(tensor)) else tensor.detach().cpu().contiguous()
        for key, tensor in _untied_state(model).items()
    }


def _untied_state(model: Any) -> dict[str, Tensor]:
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    # transformers ties these again on loading. Other tied weights are written under each name.
    for name, source in dict(getattr(model, "all_tied_weights_keys", {})).items():
        if name in state and state[name] is state.get(source):
            del state[name]
    return state


def _adapter_state(model: Any, state: dict[str, Tensor], adapter: str) -> dict[str, Tensor]:
    import peft

    return dict(peft.get_peft_model_state_dict(model, dict(state), adapter))


def _with_adapters_read(model: Any, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """The state dict, with real values for the tensors that PEFT saves."""
    state = model.state_dict()
    needed = {
        Held.of(tensor)
        for adapter in model.peft_config
        for tensor in _adapter_state(model, state, adapter).values()
    }
    return {
        key: _read(held, dtype) if (held := Held.of(tensor)) and held in needed else tensor
        for key, tensor in state.items()
    }
