"""Refuses the models that an engine cannot hold, at offload and afterwards."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from overspill._core import ConfigError, UsageError
from overspill._library.parameters.guard import Guard, map_tensors
from overspill._library.parameters.held import Held
from overspill._library.parameters.transposes import transposed_pairs
from overspill._support.tensors import DTYPES, ELEMENT_TYPES

#: PyTorch's wrappers for data parallelism, by name, since FSDP is slow to import. `fully_shard`
#: adds FSDPModule to a module's classes.
_WRAPPERS = {
    "DistributedDataParallel": "DistributedDataParallel",
    "DataParallel": "DataParallel",
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
}


def require_supported(model: nn.Module) -> None:
    """Checks a model that is about to be offloaded."""
    for module in model.modules():
        if wrapper := _wrapper_in(type(module)):
            raise _wrapper_refused(wrapper)
    _drop_stale_graphs(model)
    for name, parameter in model.named_parameters():
        if problem := _problem_with(parameter):
            raise ConfigError(f"'{name}' {problem}.")
    transposed_pairs(model)  # It refuses any other sharing of memory.


def _drop_stale_graphs(model: nn.Module) -> None:
    """Detaches results that are never used, and whose graphs refer to the parameters."""
    for module in model.modules():
        attributes = vars(module)
        if module._forward_pre_hooks:  # Weight norm and pruning compute theirs again at each call.
            for name, value in attributes.items():
                if isinstance(value, Tensor) and value.grad_fn and value._base is None:
                    attributes[name] = value.detach()
        options = attributes.get("kwargs")  # PEFT keeps what it has built a tied adapter from.
        if isinstance(options, dict) and options.get("tied_adapter"):
            tied = options["tied_adapter"]
            tied.update(map_tensors(Tensor.detach, tied))


def _problem_with(parameter: Tensor) -> str | None:
    if Held.of(parameter):
        return "is offloaded already. Use its engine, or load the model again"
    if isinstance(parameter, nn.UninitializedParameter):
        return "has no shape yet. Run one batch through the model before offload"
    if type(parameter).__module__.startswith("bitsandbytes."):
        return (
            f"is bitsandbytes' own {type(parameter).__name__}, whose scales cannot be offloaded. "
            "Open the model with overspill.from_pretrained, and pass it quantization_config="
            "BitsAndBytesConfig(load_in_4bit=True) unless it was saved in 4 bits"
        )
    if parameter.dtype not in DTYPES and parameter.requires_grad:
        return (
            f"is {parameter.dtype}, which cannot be trained. Convert the model to torch.bfloat16 "
            "or torch.float32, or freeze it"
        )
    if parameter.dtype not in ELEMENT_TYPES:
        return f"is {parameter.dtype}, which safetensors cannot store. Hold a view of another dtype"
    # A library's own class of parameter knows what its codes mean, and a guard would not.
    coded = parameter.dtype not in DTYPES and not (
        type(parameter) is nn.Parameter or isinstance(parameter, Guard)
    )
    if coded or type(parameter.data) not in (Tensor, Guard) or parameter.layout != torch.strided:
        return "is sparse, quantised or distributed. Give offload the plain model"
    if parameter.grad is not None:
        return "has a gradient, which would be lost. Call zero_grad() before offload"
    if parameter._use_count() > 1:
        return "is still used by a view or an earlier loss. Delete those before offload"
    return None


@functools.cache
def refuse_wrappers() -> None:
    """From now on, a wrapper raises as it takes an offloaded model.

    The hook stays, since an engine may be collected while PyTorch iterates over such hooks.
    """
    nn.modules.module.register_module_module_registration_hook(_check_new_child)


def require_unsharded(module: nn.Module) -> None:
    """Runs at each call of a unit, since `fully_shard` wraps nothing and so fires no hook."""
    if "_is_fsdp_managed_module" in module.__dict__:
        raise _wrapper_refused("FSDP")


def require_unswapped(held: Held) -> None:
    if Held.of(held.parameter) is not held:
        raise UsageError(
            f"'{held.name}' was swapped with another tensor, and the engine still has its old "
            "values. Swap it back, and exchange the values with copy_."
        )


def _check_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    wrapper = _wrapper_in(type(parent))
    if wrapper and child is not None and any(Held.of(p) for p in child.parameters()):
        raise _wrapper_refused(wrapper)


def _wrapper_in(kind: type) -> str | None:
    names = (base.__name__ for base in kind.__mro__ if base.__module__.startswith("torch."))
    return next((_WRAPPERS[name] for name in names if name in _WRAPPERS), None)


def _wrapper_refused(wrapper: str) -> UsageError:
    return UsageError(
        f"{wrapper} cannot be combined with offload: it would keep weights or gradients of its "
        "own, and the engine already averages the gradients over the ranks. Use the model "
        "unwrapped, in one process for each GPU. With accelerate, use "
        "overspill.accelerate.Accelerator(offload={settings}), whose prepare offloads the model."
    )


class ParameterPlaces:
    """Notices a parameter that was replaced or unfrozen after offload.

    It holds no module. Otherwise a module that keeps a result of its forward could never be freed.
    """

    def __init__(self) -> None:
        self._places: list[tuple[dict[str, nn.Parameter | None], str, Held]] = []

    def note(self, model: nn.Module) -> None:
        """Call it once the model's parameters are guards."""
        self._places = [
            (module._parameters, name, held)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if (held := Held.of(parameter))
        ]

    def require_unchanged(self) -> None:
        for parameters, name, held in self._places:
            if parameters.get(name) is not held.parameter:
                raise UsageError(
                    f"'{held.name}' was replaced after offload, so the engine would train a "
                    "weight that the model no longer uses. Change it in place, with copy_. Add "
                    "or remove pruning, weight norm and parametrizations before offload, and "
                    "put no adapter on nn.MultiheadAttention."
                )
            if held.parameter.requires_grad and not held.trainable:
                raise UsageError(
                    f"'{held.name}' was frozen at offload, so it has no optimizer state. Offload "
                    "it trainable, and freeze it afterwards for as long as you need."
                )
