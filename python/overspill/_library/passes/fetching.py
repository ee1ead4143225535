"""The one place where a pass asks for a unit.

Note [Asking for a unit]
Nothing fetches a unit ahead of its use, since no hook can foresee every use. An operation on a
guard asks here, in one of three ways, and so do compiled code and kernels. Each way first joins
the open pass, waits for its turn in a group (see Note [Lockstep]), and then asks `Leases`. There
`_switch_to` gives up the units that are no longer needed, and `_lease` makes the package's only
call of the C++ engine's `fetch`.
"""

from __future__ import annotations

from torch import Tensor

from overspill import _core
from overspill._library.parameters.guard import Geometry, Guard, Loan, no_memory
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import Leases, current_stream
from overspill._library.parameters.lent import LentWeights
from overspill._library.passes.backward import graph_task, in_backward
from overspill._library.passes.calls import Scope
from overspill._library.passes.last_uses import LastUses
from overspill._library.passes.passes import Passes


class Fetcher:
    """See Note [Asking for a unit]."""

    def __init__(
        self, core: _core.Engine, passes: Passes, leases: Leases, lent: LentWeights, uses: LastUses
    ) -> None:
        self._core = core
        self._passes = passes
        self._leases = leases
        self._lent = lent
        self._last_uses = uses

    def for_product(self, guard: Guard, held: Held, first: bool) -> Tensor | None:
        """The fast path. Returns None unless the open pass already expects this unit's use."""
        passes = self._passes
        if (task := graph_task()) != -1:
            backward = passes.backward
            expected = backward is not None and task in backward.tasks
        else:
            expected = passes.has_lock() and passes.calls.of_unit(held.unit) is not None
        if not expected:
            return None
        if first and passes.turns.running:
            passes.turns.wait_for_units({held.unit})
        return self._leases.lend_one(guard, held, first)

    def for_operation(self, guards: list[tuple[Guard, Held]], loan: Loan) -> None:
        """Puts the guards' values in the loan. Outside a pass, the loan also holds the lock."""
        passes = self._passes
        if in_backward():
            passes.join_backward()
        else:
            if not (passes.calls and passes.has_lock()):
                scope = Scope()
                loan.afterwards.append(lambda: passes.close(scope))
                passes.open(scope, "a use of a weight", loan.frame)
                if not passes.calls:
                    loan.afterwards.append(self._end_lone_operation)
            for _, held in guards:
                if passes.calls.of_unit(held.unit) is None:
                    self._last_uses.unpredictable.add(held.unit)
        if passes.turns.running:
            passes.turns.wait_for_units({held.unit for _, held in guards})
        self._leases.lend(guards, loan)

    def for_call(self, held: Held, geometry: Geometry) -> Tensor:
        """A real tensor that lasts until the running call ends. See Note [Lent weights]."""
        passes = self._passes
        if not passes.active:
            raise no_memory(held)
        if in_backward():
            passes.join_backward()
        elif passes.calls.of_unit(held.unit) is None:
            self._last_uses.unpredictable.add(held.unit)
        passes.turns.wait_for_units({held.unit})
        owner = passes.calls.of_unit(held.unit) or passes.backward or passes.calls[-1]
        return self._lent.view(held, geometry, owner, in_backward=owner is passes.backward)

    def _end_lone_operation(self) -> None:
        if self._passes.has_lock():
            self._leases.release()
            self._core.fence(current_stream(self._leases.device))
