"""Finds out whether all ranks make a call that scripts often make on rank 0 alone.

The engine's barrier cannot give up without ending the job. So the other ranks announce themselves
in the store where the ranks met, and rank 0 enters the barrier only once it has seen them all. They
wait for it as long as for any other call, since rank 0 is often late from writing a file.
"""

from __future__ import annotations

import secrets
import time

from overspill import _core
from overspill._support.world import broadcast_json

PATIENCE_SECONDS = 10.0


class Attendance:
    def __init__(self, core: _core.Engine, world: _core.World) -> None:
        self._core, self._world = core, world
        self._prefix = broadcast_json(core, secrets.token_hex(8)) if world.size > 1 else ""
        self._round = 0

    def require_all(self, call: str) -> None:
        """Raises UsageError on rank 0, and leaves the engine usable, unless the others come."""
        world = self._world
        keys = [f"overspill-{self._prefix}-{self._round}-{rank}" for rank in range(world.size)]
        if world.rank > 0:
            world.post(keys[world.rank], "here")
        else:
            self._wait_for(keys[1:], call)
        self._core.barrier()
        self._round += 1
        if world.rank > 0:
            world.forget(keys[world.rank])

    def _wait_for(self, keys: list[str], call: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            for key in keys:
                self._world.look_up(key, max(100, int(1000 * (deadline - time.monotonic()))))
        except _core.RankError:
            raise _core.UsageError(
                f"Rank 0 has waited {PATIENCE_SECONDS:g} s for the others to call {call}, which "
                "needs every rank's shards. Call it on every rank, after Engine.barrier() if some "
                "are slow, and let one rank write the result. Or call Engine.export or Engine.save "
                "on every rank."
            ) from None
