"""Keeps a resumed run at its stage, since the stage sets the order of sums, and so the bits."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from overspill import _core
from overspill._library.checkpoints.save_and_load import read_shared
from overspill._library.settings import changed


@dataclass(frozen=True)
class SavedStage:
    #: None in a checkpoint of release 0.1.0, which always took the lowest stage that fits.
    stage: int | None

    @classmethod
    def of(cls, directory: Path, config: _core.Config, ranks: int) -> SavedStage | None:
        """None if the user set a stage, or if a new number of ranks changes the sums anyway."""
        checkpoint = _core.Checkpoint(directory)
        if config.stage is not None or checkpoint.ranks != ranks:
            return None
        stage = read_shared(checkpoint, directory)["stage"]
        return None if stage is None and ranks == 1 else cls(stage)

    def build(
        self, config: _core.Config, build: Callable[[_core.Config], _core.Engine]
    ) -> _core.Engine:
        """An engine at the saved stage, or at the planner's choice if that stage does not fit."""
        for candidate in self._candidates(config):
            # The ranks share one budget, so all of them fail here or none does.
            with suppress(_core.CapacityError, _core.ConfigError):
                return build(candidate)
        engine = build(config)
        if engine.rank == 0:
            logging.getLogger("overspill").warning(
                "The checkpoint's stage no longer fits these settings and this memory, so the run "
                "goes on at stage %d. Its sums may round differently.",
                engine.plan.stage,
            )
        return engine

    def _candidates(self, config: _core.Config) -> list[_core.Config]:
        if self.stage is not None:
            return [changed(config, stage=self.stage)]
        # Below stage 3, that release offloaded only what the settings told it to.
        resident = changed(config, **dict.fromkeys(config.homes_on_auto, "device"))
        if config.activations == "auto":
            resident = changed(resident, activations="device")
        return [*(changed(resident, stage=stage) for stage in range(3)), changed(config, stage=3)]
