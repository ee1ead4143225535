"""Writes the weights as files that stock transformers, or PEFT, loads."""

from __future__ import annotations

import copy
import json
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from overspill import _core, _private
from overspill._draft import Draft
from overspill._held import Held

#: A file is whole in memory while it is written, so it takes only this much and one more unit.
_FILE_BYTES = 64 << 20
WEIGHTS = "model.safetensors"


def export(
    core: _core.Engine, model: nn.Module, directory: Path, dtype: torch.dtype | None, tokenizer: Any
) -> None:
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise _core.ConfigError(f"Cannot export as {dtype!r}. Pass a dtype such as torch.bfloat16.")
    with Draft(core, directory) as draft:
        write = _write_adapter if getattr(model, "peft_config", None) else _write_model
        write(draft, model, dtype)
        if tokenizer is not None:
            draft.write(tokenizer.save_pretrained)


def describe_export(model: Any) -> dict[str, Any]:
    """What `overspill export` needs: each file's keys with the tensors' names, and the configs."""
    state = model.state_dict(keep_vars=True)
    names = {id(v): home.name if (home := Held.of(v)) else k for k, v in state.items()}
    tensors = {WEIGHTS: _untied_state(model)}
    with tempfile.TemporaryDirectory() as temporary:
        path = Path(temporary)
        try:
            if adapters := getattr(model, "peft_config", None):
                tensors = {}
                for adapter, config in adapters.items():
                    folder = "" if adapter == "default" else f"{adapter}/"
                    tensors[f"{folder}adapter_{WEIGHTS}"] = _adapter_state(model, state, adapter)
                    config.save_pretrained(path / folder)
            elif _is_from_transformers(model):
                _write_configs(model, path, model.dtype)
        except Exception as error:  # The training state matters more.
            logging.getLogger("overspill").warning("The checkpoint lacks a config: %s", error)
        files = {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}
    keys = {
        file: {
            key: home.name if (home := Held.of(v)) else names.get(id(v)) for key, v in held.items()
        }
        for file, held in tensors.items()
    }
    return {"tensors": keys, "files": files}


def file_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors" if count > 1 else WEIGHTS


def index_text(sizes: dict[str, dict[str, int]]) -> str:
    """From the bytes of each file's tensors."""
    total = sum(size for tensors in sizes.values() for size in tensors.values())
    places = {key: file for file, tensors in sizes.items() for key in tensors}
    return json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)


def _read(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    home = Held.of(tensor)
    if home is None:
        return tensor.detach().to("cpu", copy=True).contiguous()
    dtype = dtype or tensor.dtype
    exact = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    return home.read_field(_core.Field.WEIGHT, exact).to(dtype)


def _in_files(state: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Keeps a unit's tensors together, since the files' names may fuse them."""
    file: dict[str, Tensor] = {}
    size, unit = 0, None
    for name, tensor in state.items():
        if home := Held.of(tensor):
            if home.unit != unit and size >= _FILE_BYTES:
                yield file
                file, size = {}, 0
            unit = home.unit
        file[name] = tensor
        size += tensor.nbytes
    yield file


def _untied_state(model: Any) -> dict[str, Tensor]:
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    # Its loader ties these again. Any other tied weight is written under each of its names.
    for name, source in dict(getattr(model, "all_tied_weights_keys", {})).items():
        if name in state and state[name] is state.get(source):
            del state[name]
    return state


def _is_from_transformers(model: Any) -> bool:
    models = sys.modules.get("transformers.modeling_utils")
    if models is None or not isinstance(model, models.PreTrainedModel):
        return False
    _private.require("transformers")
    return True


def _write_model(draft: Draft, model: Any, dtype: torch.dtype | None) -> None:
    is_transformers = _is_from_transformers(model)
    files = list(_in_files(_untied_state(model)))
    sizes: dict[str, dict[str, int]] = {}

    def write_file(name: str, tensors: dict[str, Tensor]) -> None:
        def write(path: Path) -> None:
            stored = _as_stored(model, tensors) if is_transformers else tensors
            safetensors.torch.save_file(stored, path / name, {"format": "pt"})
            sizes[name] = {key: tensor.nbytes for key, tensor in stored.items()}

        draft.write(write)

    for number, file in enumerate(files, 1):
        write_file(file_name(number, len(files)), {k: _read(v, dtype) for k, v in file.items()})
    if len(files) > 1:
        draft.write(lambda path: (path / f"{WEIGHTS}.index.json").write_text(index_text(sizes)))
    if is_transformers:
        draft.write(lambda path: _write_configs(model, path, dtype or model.dtype))


def _as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names and in the shapes of the architecture's own files."""
    from transformers.core_model_loading import revert_weight_conversion

    return {k: v.contiguous() for k, v in revert_weight_conversion(model, tensors).items()}


def _write_configs(model: Any, path: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    config.save_pretrained(path)
    if model.can_generate():
        model.generation_config.save_pretrained(path)
    if model._auto_class is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, path, config=config)


def _adapter_state(model: Any, state: dict[str, Tensor], adapter: str) -> dict[str, Tensor]:
    import peft

    return dict(peft.get_peft_model_state_dict(model, dict(state), adapter))


def _write_adapter(draft: Draft, model: Any, dtype: torch.dtype | None) -> None:
    state = model.state_dict()
    needed = {
        Held.of(tensor)
        for adapter in model.peft_config
        for tensor in _adapter_state(model, state, adapter).values()
    }
    state = {k: _read(v, dtype) if Held.of(v) in needed else v for k, v in state.items()}
    draft.write(lambda path: model.save_pretrained(path, state_dict=state))
