"""The strategy for Lightning's Trainer."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from overspill._core import ConfigError, UsageError
from overspill._integrations.offload import guess_usage
from overspill._integrations.trainers import barriers
from overspill._integrations.trainers.offloaded_model import OffloadedModel, is_offloaded
from overspill._library.api.engine import Engine


class Strategy(DDPStrategy):  # type: ignore[misc]
    """Offloads the LightningModule with these settings, and adopts its optimizers.

    Lightning starts the ranks, adds the samplers, clips, and writes and resumes its own
    checkpoints, as with `strategy="ddp"`. It builds a checkpoint whole in rank 0's RAM, so save a
    model that is too large for that with `engine.save`. The module stays offloaded after `fit`,
    until `engine.close()`.
    """

    strategy_name = "overspill"

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = settings
        self._offloaded: OffloadedModel | None = None

    @property
    def engine(self) -> Engine:
        if self._offloaded is None:
            raise UsageError("No module is offloaded yet. Call the Trainer's fit or test first.")
        return self._offloaded.engine

    def setup(self, trainer: Trainer) -> None:
        if trainer.precision not in ("32-true", "bf16-true", "bf16-mixed"):
            raise ConfigError(
                f"precision='{trainer.precision}' cannot be combined with offload. Use "
                "'bf16-true', 'bf16-mixed' or '32-true'."
            )
        if self.world_size == 1:  # So that the batches are those of a single device.
            trainer._accelerator_connector.use_distributed_sampler = False
        self.accelerator.setup(trainer)
        self._offloaded = self._offload(trainer)
        self.model_to_device()
        if self.world_size > 1:
            barriers.watch(self.model)
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                self.engine.adopt(optimizer)
        self.setup_precision_plugin()

    def _offload(self, trainer: Trainer) -> OffloadedModel:
        if earlier := OffloadedModel.of(next(self.model.parameters(), None)):
            return earlier
        if is_offloaded(self.model.parameters()):
            raise ConfigError(
                "A part or all of this module is offloaded already. Leave that to the Strategy, "
                "and give it the settings."
            )
        model = self._layer_sync.apply(self.model) if self._layer_sync else self.model
        self.precision_plugin.convert_module(model)
        settings = {"device": self.root_device, "accumulate": trainer.accumulate_grad_batches}
        settings |= self._settings
        return OffloadedModel(model, settings, guess_usage(model, settings.get("activations")))

    def _configure_launcher(self) -> None:
        if self.num_nodes * self.num_processes > 1:  # One rank also runs in a notebook.
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if self.num_nodes * self.num_processes > 1:
            super().setup_distributed()

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        barriers.barrier()
        super().barrier(*args, **kwargs)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        barriers.barrier()
        return super().broadcast(obj, src)

    def all_gather(self, *args: Any, **kwargs: Any) -> Any:
        barriers.barrier()
        return super().all_gather(*args, **kwargs)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, Tensor):
            barriers.barrier()
        return super().reduce(tensor, *args, **kwargs)

    def teardown(self) -> None:
        """The stock class would also move the module and the optimizers' state to the CPU."""
        plugins = self.precision_plugin, self.accelerator, self.checkpoint_io
        for plugin in (self.cluster_environment, *plugins):
            plugin.teardown()
