"""Describes a model's parameters to a new engine, and gives it their values."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from overspill import _core
from overspill._core import ConfigError
from overspill._library.parameters.guard import Guard
from overspill._library.parameters.pending import Pending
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

    def matrices(unit: Unit) -> list[int]:
        return [index for index, name in enumerate(unit.parameters) if name in unit.matrices]

    return [(u.name, [row(u, *item) for item in u.parameters.items()], matrices(u)) for u in units]


def _pending(parameter: Tensor) -> Pending | None:
    backing = parameter.backing if isinstance(parameter, Guard) else None
    return backing if isinstance(backing, Pending) else None


def _values(name: str, parameter: Tensor) -> Tensor:
    if isinstance(parameter, Guard) and (pending := _pending(parameter)):
        return parameter.geometry.within(pending.read_checked(name)).reshape(-1)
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
