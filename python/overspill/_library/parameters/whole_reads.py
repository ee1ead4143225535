"""A backing whose values are read whole for each operation, and written back whole."""

from __future__ import annotations

from torch import Tensor

from overspill._library.parameters.guard import (
    Backing,
    Geometry,
    Guard,
    Loan,
    no_memory,
    require_alike,
)


class ReadWhole(Backing):
    def lend(self, guards: list[Guard], loan: Loan) -> None:
        values = self.read().to(self.dtype)
        loan.values |= {id(g): g.geometry.within(values) for g in guards if g.backing is self}

    def assign(self, guard: Guard, value: Tensor) -> None:
        require_alike(guard, value)
        guard.detach().copy_(value.detach())

    def real_view(self, geometry: Geometry) -> Tensor:
        raise no_memory(self)

    def copy_to_save(self, guard: Guard) -> Tensor:
        return guard.geometry.within(self.read().to(self.dtype))
