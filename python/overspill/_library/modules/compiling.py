"""Lets `torch.compile` see each block's arithmetic, and nothing of the engine.

Note [Compiling]
torch.compile traces only a block's own forward, never the engine's work. So a block is one graph,
which equal blocks share, whether the user compiles the model, the block or its `forward`.

The compiler works through a callback that Python offers every new frame on this thread. A unit's
`forward` turns that callback off, does the engine's work, lends its weights, and turns the callback
on again for the module's own code. A unit that contains other units hands the callback to them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from overspill import _private
from overspill._core import ConfigError
from overspill._library.parameters.guard import Args, Kwargs
from overspill._library.parameters.units import Unit, divide
from overspill._support.frames import hide_from_compiler, with_compiler

_CUDA_GRAPHS = "triton.cudagraphs"
_CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")


def compile_blocks(model: nn.Module, **options: Any) -> None:
    """Compiles each block in place, before or after `offload`. Options are `torch.compile`'s."""
    if (
        options.get("mode") in _CUDA_GRAPH_MODES
        or options.get("backend") == "cudagraphs"
        or (options.get("options") or {}).get(_CUDA_GRAPHS)
    ):
        raise _cuda_graphs_refused()
    for block in _blocks(model):
        block.compile(**options)


def compile_layers(model: nn.Module, **options: Any) -> None:
    """For blocks whose graph breaks, since the compiler gives up on a checkpointed one."""
    for block in _blocks(model):
        for layer in list(block.children()) or [block]:
            layer.compile(**options)


def _blocks(model: nn.Module) -> list[nn.Module]:
    units = divide(without_compiler(model), None)
    inside = units_inside(units)
    blocks = [unit for unit in units if is_block(unit) and not inside[unit.module]]
    return [unit.module for unit in blocks or units[:1]]


def without_compiler(model: nn.Module) -> nn.Module:
    """The model inside what `torch.compile` returned, whose names an export must have."""
    inner = dict(model.named_children()).get("_orig_mod")
    if inner is None:
        return model
    skip_own_frame(model.forward)
    return inner


def units_inside(units: list[Unit]) -> dict[nn.Module, list[nn.Module]]:
    """Maps each unit's module to the modules of the units nested in it."""
    modules = {unit.module for unit in units}
    return {top: [m for m in top.modules() if m in modules and m is not top] for top in modules}


def is_block(unit: Unit) -> bool:
    """Whether the unit is in a list or has layers, unlike an embedding, a last norm or a head."""
    return len(unit.members) > 1 or in_list(unit)


def in_list(unit: Unit) -> bool:
    return any(part.isdigit() for part in unit.name.split("."))


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` made this function, or the function behind this method."""
    return hasattr(function, "get_compiler_config")


def skip_own_frame(compiled: Any) -> None:
    """Hides the frame that `compile` adds around torch.nn's modules, which traces the engine."""
    added = getattr(compiled, "_torchdynamo_orig_callable", None)
    if isinstance(added, FunctionType):
        added.__code__ = added.__code__.replace()  # All such frames share one code object.
        hide_from_compiler(added, callees=False)


def run_compiled(
    compiler: object, kind: type, forward: Callable[..., Any], args: Args, kwargs: Kwargs
) -> Any:
    """`compiler` is the callback, or None if `forward` brings its own. `kind` is the module's."""
    entry = _entry_for(kind)
    backend = compiler
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        backend = inner
    if isinstance(options := getattr(backend, "config", None), dict) and options.get(_CUDA_GRAPHS):
        raise _cuda_graphs_refused()
    # Otherwise any side effect, even transformers' warning, leaves a checkpointed block uncompiled.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        return with_compiler(compiler, entry, forward, args, kwargs)


def _cuda_graphs_refused() -> ConfigError:
    return ConfigError(
        "These options of torch.compile use CUDA graphs, which need weights that stay at one "
        "address. Use the default mode, or max-autotune-no-cudagraphs."
    )


@functools.cache
def _entry_for(kind: type) -> Callable[..., Any]:
    """A function for the compiler to start in, since it skips the frames of torch.nn.

    Each class gets its own, since the compiler limits the graphs of one code object.
    """
    _private.require("torch._dynamo")
    code = _enter.__code__.replace(co_name=f"call_{kind.__name__}")
    return FunctionType(code, globals())


def _enter(forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    return forward(*args, **kwargs)
