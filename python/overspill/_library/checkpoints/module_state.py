"""What modules hold besides their parameters: buffers, and the values of `get_extra_state`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overspill._core import CheckpointError
from overspill._library.parameters.held import Held

_EXTRA = "_extra_state"


def _buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that an export needs, so extra state that is a tensor is among them."""
    state = model.state_dict(keep_vars=True)
    return {k: v for k, v in state.items() if isinstance(v, Tensor) and not Held.of(v)}


def module_state(model: nn.Module) -> dict[str, Any]:
    """The modules' part of a checkpoint."""
    buffers = _buffers_of(model).items()
    return {
        "buffers": {name: each.detach().as_subclass(Tensor) for name, each in buffers},
        "extra_state": {key: module.get_extra_state() for key, module in _stateful(model).items()},
    }


def unwrapped(name: str) -> str:
    """Release 0.1.0 stored the name of `torch.compile`'s wrapper."""
    return name.removeprefix("_orig_mod.")


class SavedModules:
    """A checkpoint's `module_state`."""

    def __init__(self, saved: dict[str, Any]) -> None:
        tensors = {unwrapped(name): value for name, value in saved["buffers"].items()}
        self._buffers = {name: value for name, value in tensors.items() if not _is_extra(name)}
        # Up to release 0.2.0, extra state was saved only if it was a tensor.
        self._is_complete = "extra_state" in saved
        self._extra = saved.get("extra_state", {n: v for n, v in tensors.items() if _is_extra(n)})

    def require_fitting(self, model: nn.Module, directory: Path) -> None:
        def form(buffer: Tensor | None) -> str:
            return "missing" if buffer is None else f"{buffer.dtype} {list(buffer.shape)}"

        live = {name: value for name, value in _buffers_of(model).items() if not _is_extra(name)}
        for name in sorted(self._buffers.keys() | live.keys()):
            if form(self._buffers.get(name)) != form(live.get(name)):
                raise CheckpointError(
                    f"The buffer '{name}' is {form(self._buffers.get(name))} in '{directory}', and "
                    f"{form(live.get(name))} in the model. Build the model as it was saved."
                )
        if self._is_complete and (odd := _stateful(model).keys() ^ self._extra.keys()):
            raise CheckpointError(
                f"Only one of '{directory}' and the model has '{min(odd)}'. Build the model as it "
                "was saved."
            )

    def restore_buffers(self, model: nn.Module) -> None:
        live = _buffers_of(model)
        with torch.no_grad():
            for name, saved in self._buffers.items():
                live[name].copy_(saved)

    def restore_extra_state(self, model: nn.Module) -> None:
        """It comes last, as in `load_state_dict`, since a module may look at its weights."""
        for key, module in _stateful(model).items():
            if key in self._extra:
                module.set_extra_state(self._extra[key])


def _is_extra(name: str) -> bool:
    return name.rpartition(".")[2] == _EXTRA


def _stateful(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have extra state, by its key in a state dict."""
    return {
        f"{name}.{_EXTRA}".lstrip("."): module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    }
