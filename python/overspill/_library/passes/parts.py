"""Builds the objects that run one engine's passes."""

from __future__ import annotations

import torch
from torch import nn

from overspill import _core
from overspill._library.parameters.buffers import FollowedBuffers
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import Leases
from overspill._library.parameters.lent import LentWeights
from overspill._library.passes.fetching import Fetcher
from overspill._library.passes.forward import Forward
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.last_uses import LastUses
from overspill._library.passes.lock import EngineLock
from overspill._library.passes.passes import Passes
from overspill._library.passes.routing import GradientRouter
from overspill._library.passes.turns import Turns


class Parts:
    """Each part uses only those above it. None holds a module between passes."""

    def __init__(
        self, core: _core.Engine, model: nn.Module, unit_sizes: list[int], timeout: float
    ) -> None:
        """`unit_sizes` has the number of parameters in each unit."""
        self.core = core
        self.ranks = core.plan.ranks
        self.device = device = torch.device(core.plan.device)
        #: Filled in as the parameters become guards.
        self.weights: list[Held] = []
        self.leases = leases = Leases(core, device, len(unit_sizes))
        self.lent = lent = LentWeights(leases)
        self.lock = EngineLock(timeout, lambda: leases.operations)
        self.turns = turns = Turns(core, self.lock, lent)
        self.gradients = gradients = Gradients(core, device, unit_sizes, self.weights, turns)
        self.last_uses = LastUses(core)
        buffers = FollowedBuffers(core, model)
        self.passes = Passes(core, self.lock, leases, lent, gradients, buffers, turns)
        self.fetcher = Fetcher(core, self.passes, leases, lent, self.last_uses)
        self.router = GradientRouter(self.passes, leases, lent, gradients, self.last_uses)
        self.forward = Forward(core, self.passes, leases, gradients, self.router)
