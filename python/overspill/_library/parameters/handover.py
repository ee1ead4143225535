"""Describes a model's parameters to a new engine, and gives it their values."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._core import ConfigError
from overspill._library.parameters.guard import Guard, map_tensors
from overspill._library.parameters.held import Held
from overspill._library.parameters.pending import Pending
from overspill._library.parameters.transposes import are_transposes
from overspill._library.parameters.units import Unit
from overspill._support.progress import byte_progress
from overspill._support.tensors import DTYPES, ELEMENT_TYPES, bytes_of, held_as, tensor_at
from overspill._support.world import broadcast_json

if TYPE_CHECKING:
    from overspill._core import _Unit

#: Each parameter and its name, by its unit and its place in the unit.
Named = dict[tuple[int, int], tuple[str, Tensor]]


def spec_of(units: list[Unit]) -> list[_Unit]:
    def row(unit: Unit, name: str, p: Tensor) -> Any:
        tensor = name, [*p.shape], held_as(p.dtype), p.requires_grad, ELEMENT_TYPES[p.dtype]
        return *tensor, *unit.rows.get(name, ())

    return [(u.name, [row(u, *item) for item in u.parameters.items()]) for u in units]


def require_supported(model: nn.Module) -> None:
    _drop_stale_graphs(model)
    for name, parameter in model.named_parameters():
        if problem := _problem_with(parameter):
            raise ConfigError(f"'{name}' {problem}.")
    transposed_pairs(model)


def transposed_pairs(model: nn.Module) -> dict[str, str]:
    """The names of parameters that are each other's transpose. Other sharing is refused."""
    parameters = dict(model.named_parameters())
    spans = sorted((p.data_ptr(), p.nbytes, name) for name, p in parameters.items() if _is_dense(p))
    pairs: dict[str, str] = {}
    for (start, size, name), (next_start, _, other) in itertools.pairwise(spans):
        if next_start >= start + size:
            continue
        if name in pairs or not are_transposes(parameters[name], parameters[other]):
            raise ConfigError(
                f"'{name}' and '{other}' share memory but are two parameters. To tie them, assign "
                "one parameter to both places."
            )
        pairs |= {name: other, other: name}
    return pairs


def _is_dense(parameter: Tensor) -> bool:
    """Whether it fills one range of memory, in any order."""
    if isinstance(parameter, Guard) or not parameter.data_ptr():
        return False
    order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    return parameter.detach().permute(order).is_contiguous()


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


def _pending(parameter: Tensor) -> Pending | None:
    backing = parameter.backing if isinstance(parameter, Guard) else None
    return backing if isinstance(backing, Pending) else None


def _values(name: str, parameter: Tensor) -> Tensor:
    if isinstance(parameter, Guard) and isinstance(parameter.backing, Pending):
        return parameter.geometry.within(parameter.backing.read_checked(name)).reshape(-1)
    return parameter.detach().reshape(-1)


def load_weights(core: _core.Engine, named: Named) -> None:
    """Each rank reads its shard of the weights that all ranks can read. Rank 0 sends the rest."""
    empty = broadcast_json(core, [name for name, parameter in named.values() if parameter.is_meta])
    if empty:
        raise ConfigError(
            f"'{empty[0]}' is on the meta device, so it has no value. Build the model with "
            "overspill.from_pretrained or from_config, or with real weights on rank 0."
        )
    mine = [pending.origin if (pending := _pending(p)) else None for _, p in named.values()]
    origins = broadcast_json(core, mine)
    differs = any(origin not in (None, own) for origin, own in zip(origins, mine, strict=True))
    alike = core.mean(differs) == 0
    from_rank_0 = [
        key for key, origin in zip(named, origins, strict=True) if not (alike and origin)
    ]
    latest: dict[str, Tensor] = {}

    def read(name: str, parameter: Tensor, first: int, out: Tensor) -> None:
        pending = _pending(parameter)
        if pending and pending.read_range and parameter.geometry == pending.whole:  # type: ignore[attr-defined]
            out.copy_(pending.read_range(first, len(out)))
            return
        if name not in latest:
            latest.clear()
            latest[name] = _values(name, parameter)
        out.copy_(latest[name][first : first + len(out)])

    def fill(key: tuple[int, int], first: int, address: int, size: int) -> None:
        name, parameter = named[key]
        if parameter.dtype in DTYPES:
            read(name, parameter, first, tensor_at(address, size, parameter.dtype))
            return
        # This range counts bytes, and a shard may begin or end inside an element.
        first, skipped = divmod(first, parameter.itemsize)
        count = math.ceil((skipped + size) / parameter.itemsize)
        elements = torch.empty(count, dtype=parameter.dtype, device="cpu")
        read(name, parameter, first, elements)
        tensor_at(address, size, torch.uint8).copy_(bytes_of(elements)[skipped:][:size])

    sizes = [parameter.nbytes for _, parameter in named.values()]
    starts = dict(zip(named, itertools.accumulate(sizes, initial=0), strict=False))
    total, done = sum(sizes), 0
    with byte_progress("reading weights", shown=core.rank == 0) as report:

        def fill_and_report(key: tuple[int, int], first: int, address: int, size: int) -> None:
            nonlocal done
            report(done := max(done, starts[key]), total)  # A rank sees only its shard's tensors.
            fill(key, first, address, size)

        core.load_weights(fill_and_report, from_rank_0)
        report(total, total)
