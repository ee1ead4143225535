"""A model that a trainer has offloaded on its user's behalf."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overspill._integrations.models.arithmetic import Usage
from overspill._integrations.offload import offload_with
from overspill._library.api.engine import SavedStage, replace_engine
from overspill._library.api.settings import config_of
from overspill._library.api.weights import Held, UnitChoice


class OffloadedModel:
    """A model, its engine, and the settings to rebuild that engine. They may include `units`."""

    def __init__(self, model: nn.Module, settings: Mapping[str, Any], usage: Usage) -> None:
        self.model = model
        self.trains = any(parameter.requires_grad for parameter in model.parameters())
        self._units = settings.get("units")
        self._settings = {name: value for name, value in settings.items() if name != "units"}
        self._usage = usage
        self._offload()

    @classmethod
    def frozen(cls, model: nn.Module, settings: Mapping[str, Any], usage: Usage) -> OffloadedModel:
        """Freezes the model, and puts it on the slowest tier so that the trained one has room."""
        weights = settings.get("weights", "auto")
        if weights == "auto":
            weights = "nvme" if settings.get("nvme_dirs") else "host"
        placement = {
            "stage": 3,
            "weights": weights,
            "activations": "auto",  # It has no backward pass, so it needs no room.
            "units": units_within(model, settings.get("units")),
        }
        return cls(model.requires_grad_(False), {**settings, **placement}, usage)

    @staticmethod
    def of(parameter: Tensor | None) -> OffloadedModel | None:
        return getattr(Held.of(parameter), "offloaded_model", None)

    @classmethod
    def all_of(cls, parameters: Iterable[Tensor | None]) -> list[OffloadedModel]:
        """The distinct models that own these parameters, in the order of the parameters."""
        return list(dict.fromkeys(filter(None, map(cls.of, parameters))))

    def keep_stage(self, checkpoint: Path) -> None:
        """Replaces the engine if the checkpoint has another stage or lockstep. A load comes next.

        A trainer offloads the model before it knows which checkpoint it will resume.
        """
        saved = SavedStage.of(checkpoint, config_of(self._settings), self.engine.world_size)
        if saved and not saved.is_that_of(self.engine.plan):
            replace_engine(self.model, self.engine, lambda: self._offload(saved))

    def _offload(self, saved: SavedStage | None = None) -> None:
        config = config_of(self._settings)
        self.engine = offload_with(
            self.model, self._units, config, self._usage, read_weights=not saved, saved=saved
        )
        # Kept on the weights, so that `of` still works after the accelerator's `free_memory`.
        for held in filter(None, map(Held.of, self.model.parameters())):
            vars(held)["offloaded_model"] = self


def device_setting(device: torch.device, *, wants_cpu: bool) -> Any:
    """Gives `auto` if accelerate fell back to the CPU, so that an unusable GPU raises an error."""
    fell_back = device.type == "cpu" and not (wants_cpu or torch.cuda.is_available())
    return "auto" if fell_back else device


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_offloaded(parameters: Iterable[Tensor]) -> bool:
    return any(Held.of(parameter) for parameter in parameters)


def units_within(model: nn.Module, choice: UnitChoice) -> UnitChoice:
    """Those of the chosen units that this model has, or the default if it has none of them."""
    modules = set(model.modules())

    def has(wanted: Any) -> bool:
        is_class = isinstance(wanted, type)
        return any(isinstance(m, wanted) for m in modules) if is_class else wanted in modules

    return list(filter(has, [choice] if isinstance(choice, type) else choice or [])) or None
