"""Rewrites a state dict as the plain model's: no wrappers, expert groups or 4-bit layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from overspill._core import ConfigError, Field
from overspill._integrations.models.adapters import adapter_layers
from overspill._integrations.models.expert_groups import ExpertGroups
from overspill._integrations.quantization.kinds import is_4_bit_layer
from overspill._library.api.weights import Held, realise


@dataclass(eq=False)
class Computed:
    """A merged or dequantised weight. Every rank calls `make`, which returns it in fp32."""

    shape: torch.Size
    dtype: torch.dtype
    make: Callable[[], Tensor]


@dataclass(eq=False)
class Joined:
    """A stack of experts that the model holds in groups."""

    parts: list[Tensor]


Source = Tensor | Computed | Joined
State = dict[str, Source]


def is_compiled(module: nn.Module) -> bool:
    """Whether it is the wrapper that `torch.compile` returns, which has one child."""
    return type(module).__name__ == "OptimizedModule"


def plain_state(model: nn.Module, state: dict[str, Tensor], *, merge: bool) -> State:
    """Takes the model's state dict. 4-bit weights become floats, and `merge` adds adapters in."""
    result: State = dict(state)
    adapted = set(adapter_layers(model) if merge else ())
    floats = (tensor.dtype for tensor in state.values() if tensor.is_floating_point())
    dtype = next(floats, torch.float32)
    with_rows = functools.cache(_with_rows)  # A head that shares its embedding's rows stays tied.
    # Inner modules come first, so that each wrapper finds plain names inside it.
    for name, module in reversed(list(model.named_modules(remove_duplicate=False))):
        rewrite: Callable[[State], State]
        if is_compiled(module):
            rewrite = functools.partial(_within, next(module.named_children())[0])
        elif isinstance(module, ExpertGroups):
            rewrite = functools.partial(_joined, module)
        elif module in adapted:
            rewrite = functools.partial(_merged, name, module, with_rows)
        elif is_4_bit_layer(module):
            rewrite = functools.partial(_dequantized, module, dtype)
        else:
            continue
        # PyTorch's wrapper for checkpointing takes its own name out of the state dict.
        prefix = f"{name}.".replace("_checkpoint_wrapped_module.", "") if name else ""
        own = {k.removeprefix(prefix): result.pop(k) for k in list(result) if k.startswith(prefix)}
        result |= {prefix + key: source for key, source in rewrite(own).items()}
    return result


def _within(child: str, state: State) -> State:
    """The state of one child, with its name taken off the keys."""
    return {k.removeprefix(f"{child}."): v for k, v in state.items() if k.startswith(f"{child}.")}


def _joined(experts: ExpertGroups, _: State) -> State:
    names = dict(experts.groups[0].named_parameters())
    return {name: Joined([group.get_parameter(name) for group in experts.groups]) for name in names}


def _dequantized(layer: Any, dtype: torch.dtype, state: State) -> State:
    from overspill._integrations.quantization.four_bit_layer import dequantize

    shape = torch.Size((layer.out_features, layer.in_features))
    # GPT-2's layers were transposed to be quantised.
    transposed = not issubclass(getattr(layer, "source_cls", nn.Linear), nn.Linear)

    def make() -> Tensor:
        matrix = dequantize(layer).float()
        return matrix.T if transposed else matrix

    weight: State = {"weight": Computed(shape[::-1] if transposed else shape, dtype, make)}
    return weight | {key: source for key, source in state.items() if key == "bias"}


def _in_fp32(source: Tensor | Computed) -> Tensor:
    if isinstance(source, Computed):
        return source.make()
    held = Held.of(source)
    if held and held.trainable:
        return held.read_field(Field.WEIGHT, torch.float32).to(held.device)
    return (held.read() if held else realise(source.detach())).to(torch.float32, copy=True)


def _changed(source: Source, change: Callable[[Tensor], Tensor]) -> Computed:
    assert not isinstance(source, Joined)  # Experts that have an adapter are never grouped.
    return Computed(source.shape, source.dtype, lambda: change(_in_fp32(source)))


def _with_rows(table: Source, tokens: Any, adapter: str) -> Source:
    """An embedding with the rows that PEFT's trainable tokens have learned."""

    def change(weight: Tensor) -> Tensor:
        rows = _in_fp32(tokens.trainable_tokens_delta[adapter])
        weight[tokens.token_indices[adapter]] = rows.to(weight.device)
        return weight

    return _changed(table, change)


def _merged(name: str, layer: Any, with_rows: Callable[..., Source], state: State) -> State:
    from peft.tuners import lora
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    active = [] if layer.disable_adapters else layer.active_adapters
    if isinstance(layer, ModulesToSaveWrapper):
        copies = [f"modules_to_save.{a}" for a in active if a in layer.modules_to_save]
        return _within([*copies, "original_module"][0], state)
    if isinstance(layer, TrainableTokensWrapper):
        return _within("token_adapter", state)
    result = _within("base_layer", state)
    if isinstance(layer, TrainableTokensLayer):
        for adapter in filter(layer.token_indices.get, active):
            result["weight"] = with_rows(result["weight"], layer.tied_adapter or layer, adapter)
        return result
    key = getattr(layer, "parameter_name", "weight")
    if not isinstance(layer, lora.LoraLayer) or key not in result:
        raise _cannot_merge(f"'{name}' is PEFT's {type(layer).__name__}")
    for adapter in active:
        if adapter not in layer.r or adapter in layer.merged_adapters:
            continue
        result[key] = _changed(result[key], functools.partial(_add_weight, layer, adapter))
        if layer.lora_bias.get(adapter):
            if "bias" not in result:
                raise _cannot_merge(f"the adapter of '{name}' has a bias, and the layer has none")
            result["bias"] = _changed(result["bias"], functools.partial(_add_bias, layer, adapter))
    return result


def _add_weight(layer: Any, adapter: str, weight: Tensor) -> Tensor:
    base = layer.get_base_layer()
    flip = is_4_bit_layer(base) and not issubclass(base.source_cls, nn.Linear)
    weight = weight.T if flip else weight
    if variant := layer.lora_variant.get(adapter):  # Such as DoRA.
        try:
            weight = variant.merge_safe(layer, adapter, weight)
        except NotImplementedError as error:
            raise _cannot_merge(f"PEFT has no merge for {type(variant).__name__}") from error
    else:
        weight = weight + layer.get_delta_weight(adapter)
    merged: Tensor = weight.T if flip else weight
    return merged


def _add_bias(layer: Any, adapter: str, bias: Tensor) -> Tensor:
    result: Tensor = bias + layer.lora_B[adapter].bias * layer.scaling[adapter]
    return result


def _cannot_merge(cause: str) -> ConfigError:
    return ConfigError(
        f"The export cannot merge the adapters, since {cause}. Leave merge out, and export the "
        "adapter, or call the model's merge_and_unload() first."
    )
