"""Keeps a resumed run at its stage and lockstep, which set the order of sums, and so the bits."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from overspill import _core
from overspill._library.checkpoints.save_and_load import read_shared
from overspill._library.settings import changed


@dataclass(frozen=True)
class SavedStage:
    #: The saved values of the settings that the user has left on `auto`. The stage is None in a
    #: checkpoint of release 0.1.0, which always took the lowest stage that fits.
    settings: Mapping[str, int | None]

    @classmethod
    def of(cls, directory: Path, config: _core.Config, ranks: int) -> SavedStage | None:
        """None if the user set both, or if a new number of ranks changes the sums anyway."""
        checkpoint = _core.Checkpoint(directory)
        names = [name for name in ("stage", "lockstep") if getattr(config, name) is None]
        if not names or checkpoint.ranks != ranks:
            return None
        saved = read_shared(checkpoint, directory)
        return cls({name: saved[name] for name in names if saved[name] is not None or ranks > 1})

    def is_that_of(self, plan: _core.Plan) -> bool:
        return all(getattr(plan, name) == value for name, value in self.settings.items())

    def build(
        self, config: _core.Config, build: Callable[[_core.Config], _core.Engine]
    ) -> _core.Engine:
        """An engine with the saved values, or with the planner's choice if those do not fit."""
        for candidate in self._candidates(config):
            # The ranks share one budget, so all of them fail here or none does.
            with suppress(_core.CapacityError, _core.ConfigError):
                return build(candidate)
        engine = build(config)
        if engine.rank == 0:
            logging.getLogger("overspill").warning(
                "The checkpoint's stage no longer fits these settings and this memory with its "
                "lockstep, so the run goes on at stage %d and lockstep %d. Its sums may round "
                "differently.",
                engine.plan.stage,
                engine.plan.lockstep,
            )
        return engine

    def _candidates(self, config: _core.Config) -> list[_core.Config]:
        config = changed(config, **self.settings)  # It skips a value of None.
        if None not in self.settings.values():
            return [config]
        # Below stage 3, that release offloaded only what the settings told it to.
        resident = changed(config, **dict.fromkeys(config.homes_on_auto, "device"))
        if config.activations == "auto":
            resident = changed(resident, activations="device")
        return [*(changed(resident, stage=stage) for stage in range(3)), changed(config, stage=3)]
