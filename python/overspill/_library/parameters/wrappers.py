"""Refuses PyTorch's wrappers for data parallelism, which would copy what the engine holds."""

from __future__ import annotations

from torch import nn
from torch.utils.hooks import RemovableHandle

from overspill._core import UsageError
from overspill._library.parameters.held import Held

#: By name, since FSDP is slow to import. `fully_shard` adds FSDPModule to a module's classes.
_WRAPPERS = {
    "DistributedDataParallel": "DistributedDataParallel",
    "DataParallel": "DataParallel",
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
}


def require_unwrapped(model: nn.Module) -> None:
    """For a model that is about to be offloaded."""
    for module in model.modules():
        if wrapper := _wrapper_in(type(module)):
            raise _refusal(wrapper)


def refuse_wrappers() -> RemovableHandle:
    """Until the handle is removed, a wrapper raises as it takes an offloaded model."""
    return nn.modules.module.register_module_module_registration_hook(_check_new_child)


def require_unsharded(module: nn.Module) -> None:
    """For each call of a unit. `fully_shard` wraps nothing, so no hook sees it being applied."""
    if "_is_fsdp_managed_module" in module.__dict__:
        raise _refusal("FSDP")


def _check_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    wrapper = _wrapper_in(type(parent))
    if wrapper and child is not None and any(Held.of(p) for p in child.parameters()):
        raise _refusal(wrapper)


def _wrapper_in(kind: type) -> str | None:
    names = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("torch."))
    return next((_WRAPPERS[name] for name in names if name in _WRAPPERS), None)


def _refusal(wrapper: str) -> UsageError:
    return UsageError(
        f"{wrapper} cannot be combined with offload: it would keep weights or gradients of its "
        "own, and the engine already averages the gradients over the ranks. Use the model "
        "unwrapped, in one process for each GPU. With accelerate, use "
        "overspill.accelerate.Accelerator(offload={settings}), whose prepare offloads the model."
    )
