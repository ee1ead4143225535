"""Writes the weights as files that stock transformers, or PEFT, loads."""

from __future__ import annotations

import copy
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from overspill import _core
from overspill._held import Held
from overspill._world import broadcast_json

#: A file is whole in memory while it is written, so it takes only this much and one more unit.
_FILE_BYTES = 64 << 20
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class _Draft:
    """Rank 0's new files. Its first error is kept, since the other ranks go on reading with it."""

    def __init__(self, core: _core.Engine, directory: Path) -> None:
        self._core = core
        self._directory = directory
        self._path: Path | None = None
        self._error: str | None = None
        if core.rank == 0:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                self._path = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=directory))
            except OSError as error:
                self._error = str(error)
        self._share_error()

    def write(self, action: Callable[[Path], object]) -> None:
        try:
            if self._path is not None and self._error is None:
                action(self._path)
        except Exception as error:  # Libraries wrap a full disk in types of their own.
            self._error = str(error) or repr(error)

    def commit(self) -> None:
        self.write(self._replace_files)
        self.discard()
        self._share_error()

    def discard(self) -> None:
        if self._path is not None:
            shutil.rmtree(self._path, ignore_errors=True)

    def _replace_files(self, path: Path) -> None:
        new = sorted(file for file in path.rglob("*") if file.is_file())
        # A loader must never find some old weights beside some new ones.
        if any(_WEIGHT_FILES.fullmatch(file.name) for file in new):
            for old in sorted(self._directory.iterdir(), reverse=True):
                if _WEIGHT_FILES.fullmatch(old.name):
                    old.unlink()
        for file in new:
            target = self._directory / file.relative_to(path)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)

    def _share_error(self) -> None:
        if error := broadcast_json(self._core, self._error):
            raise _core.IoError(
                f"Cannot export to '{self._directory}': {error}. Export to another directory."
            )


def export(
    core: _core.Engine, model: nn.Module, directory: Path, dtype: torch.dtype | None, tokenizer: Any
) -> None:
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise _core.ConfigError(f"Cannot export as {dtype!r}. Pass a dtype such as torch.bfloat16.")
    draft = _Draft(core, directory)
    try:
        write = _write_adapter if getattr(model, "peft_config", None) else _write_model
        write(draft, model, dtype)
        if tokenizer is not None:
            draft.write(tokenizer.save_pretrained)
        draft.commit()
    finally:
        draft.discard()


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


def _write_model(draft: _Draft, model: Any, dtype: torch.dtype | None) -> None:
    state = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    is_transformers = hasattr(model, "_from_config")
    # Its loader ties these again. Any other tied weight is written under each of its names.
    for name, source in dict(getattr(model, "all_tied_weights_keys", {})).items():
        if name in state and state[name] is state.get(source):
            del state[name]
    files = list(_in_files(state))
    index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}

    def write_file(name: str, tensors: dict[str, Tensor]) -> None:
        def write(path: Path) -> None:
            stored = _as_stored(model, tensors) if is_transformers else tensors
            safetensors.torch.save_file(stored, path / name, {"format": "pt"})
            index["weight_map"] |= dict.fromkeys(stored, name)
            index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in stored.values())

        draft.write(write)

    for number, file in enumerate(files, 1):
        part = f"-{number:05}-of-{len(files):05}" if len(files) > 1 else ""
        write_file(f"model{part}.safetensors", {k: _read(v, dtype) for k, v in file.items()})
    if len(files) > 1:
        text = json.dumps(index, indent=2)
        draft.write(lambda path: (path / "model.safetensors.index.json").write_text(text))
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


def _write_adapter(draft: _Draft, model: Any, dtype: torch.dtype | None) -> None:
    import peft

    state = model.state_dict()
    needed = {
        Held.of(tensor)
        for adapter in model.peft_config
        for tensor in peft.get_peft_model_state_dict(model, dict(state), adapter).values()
    }
    state = {k: _read(v, dtype) if Held.of(v) in needed else v for k, v in state.items()}
    draft.write(lambda path: model.save_pretrained(path, state_dict=state))
