"""The mixin for transformers' Trainer and its subclasses, such as TRL's."""

from __future__ import annotations

import copy
import functools
import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from overspill import _core, _private
from overspill._core import CheckpointError, ConfigError, UsageError
from overspill._integrations.models.arithmetic import Usage, checkpoints_blocks
from overspill._integrations.trainers import atomic, trainer_folders
from overspill._integrations.trainers.batches import padded_length
from overspill._integrations.trainers.lockstep import (
    sharing_prediction_steps,
    sharing_training_steps,
)
from overspill._integrations.trainers.offloaded_model import (
    OffloadedModel,
    device_setting,
    is_offloaded,
)
from overspill._integrations.trainers.trl import opening_models_lazily
from overspill._library.api.engine import Engine
from overspill._library.api.files import staging
from overspill._library.api.settings import changed
from overspill._library.api.trainers import Checked, attach, group_size, without_handing_over
from overspill._library.api.weights import Guard
from overspill._support.patches import replaced

_Base = transformers.Trainer if TYPE_CHECKING else object

_UNSUPPORTED = {
    "deepspeed": "Leave it out",
    "fsdp": "Leave it out",
    "fp16": "Use bf16",
}

#: Values of `optim` that are AdamW with 8-bit moments. The engine has 8-bit moments of its own.
_ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_OTHER_ADAMWS = (*_ADAMW_8BIT, "paged_adamw_32bit")


class TrainerMixin(_Base):  # type: ignore[misc,valid-type]
    """Put it first: `class MyTrainer(TrainerMixin, SFTTrainer): pass`.

    `offload` holds the settings, and may hold `units`.

    The engine adopts the optimizer. The `optim` value `paged_adamw_32bit` selects PyTorch's AdamW.
    `adamw_8bit`, `adamw_bnb_8bit`, `paged_adamw_8bit` and `adamw_torch_8bit` select it with
    `moments="int8"`. They need neither bitsandbytes nor torchao, and do not give those libraries'
    bits.

    A model given by name is opened with `overspill.from_pretrained`: in fp32 by default, and a
    teacher in its own dtype. Reference models, teachers, and reward models that were opened that
    way are frozen and offloaded. Their engines are `frozen_engines`, of which the first is also
    `reference_engine`. Any other reward model stays whole on the device.

    With a `lockstep` above 1, `training_step` and `prediction_step` run as `Engine.accumulate`
    describes. Each first has a trial of two batches, run both ways, whose changes to the trainer's
    attributes are undone. A group's `on_substep_end` callbacks come after the whole group.

    `load_best_model_at_end` loads only the weights, as the stock class does. A subclass's `_save`
    runs after the export, and may add files. If the model cannot be exported, checkpoints still
    resume, and a warning says that they hold no model.
    """

    optimizer: Any

    def __init__(self, *args: Any, offload: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        _private.require("transformers.trainer")
        self._settings = dict(offload or {})
        self._offloaded: OffloadedModel | None = None
        #: The engines of the frozen models: a reference model, teachers, and reward models.
        self.frozen_engines: list[Engine] = []
        #: The engine of the reference model or of the first teacher, if the trainer has one.
        self.reference_engine: Engine | None = None
        with opening_models_lazily(type(self)):
            super().__init__(*args, **kwargs)
        if self.model_init is not None:
            raise ConfigError("model_init cannot be combined with offload. Pass a model.")
        self._offload()
        if self.optimizer is not None:
            self.engine.adopt(self.optimizer)

    @property
    def engine(self) -> Engine:
        return self._offload().engine

    def create_accelerator_and_postprocess(self) -> None:
        for name, remedy in _UNSUPPORTED.items():
            if getattr(self.args, name, None):
                raise ConfigError(f"{name} cannot be combined with offload. {remedy}.")
        if self.args.save_only_model and self.args.load_best_model_at_end:
            raise ConfigError(
                "load_best_model_at_end needs whole checkpoints. Turn save_only_model off."
            )
        if self.args.n_gpu > 1:
            raise ConfigError(
                f"One process sees {self.args.n_gpu} GPUs. Start one for each with torchrun, or "
                "choose one with CUDA_VISIBLE_DEVICES."
            )
        _private.require("accelerate")  # Before the import, which uses its private names.
        from overspill._integrations.trainers.accelerator import TrainersAccelerator

        ours = functools.partial(TrainersAccelerator, self._offload_prepared)
        with replaced(transformers.trainer, "Accelerator", ours):
            super().create_accelerator_and_postprocess()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            self.optimizer = self.engine.adopt(super().create_optimizer(*args, **kwargs))
        return self.optimizer

    @classmethod
    def get_optimizer_cls_and_kwargs(cls, args: Any, *more: Any, **kwargs: Any) -> Any:
        if args.optim in _OTHER_ADAMWS:  # The stock class would import their libraries.
            args = copy.copy(args)
            args.optim = transformers.training_args.OptimizerNames.ADAMW_TORCH
        return super().get_optimizer_cls_and_kwargs(args, *more, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls it."""
        if not is_offloaded(self.model.parameters()):  # The user has put another in its place.
            super().save_model(output_dir, _internal_call)
            return
        if self._offloaded not in OffloadedModel.all_of(self.model.parameters()):
            raise UsageError("trainer.model belongs to another engine. Call that engine's export.")
        directory = output_dir or self.args.output_dir
        in_checkpoint = bool(_internal_call and output_dir)
        self._export(directory, in_checkpoint=in_checkpoint)
        if type(self)._save is not transformers.Trainer._save and not self._run_own_save(directory):
            self._export(directory, in_checkpoint=in_checkpoint)  # It may have spoilt the files.
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _run_own_save(self, directory: str) -> bool:
        """Lets a subclass's `_save` add its files. Returns False if it tried to write weights."""
        refused = False
        try:
            with replaced(transformers.Trainer, "_save", lambda *_, **__: None):
                super().save_model(directory, _internal_call=True)
        except UsageError as error:
            refused = True
            logging.getLogger("overspill").warning(
                "%s._save cannot write the model itself, so the engine has exported it: %s",
                type(self).__name__,
                error,
            )
        return self.engine.mean(refused) == 0

    def _export(self, directory: str, *, in_checkpoint: bool) -> None:
        tokenizer = self.processing_class
        if tokenizer is None:
            tokenizer = getattr(self.data_collator, "tokenizer", None)
        try:
            self.engine.export(directory, tokenizer=tokenizer)
        except ConfigError as error:
            if not in_checkpoint or self.args.save_only_model:
                raise
            # It is part of a checkpoint, which resumes from the engine's own files.
            os.makedirs(directory, exist_ok=True)
            if self.engine.rank == 0:
                logging.getLogger("overspill").warning(
                    "'%s' can be resumed, but holds no model to load. %s", directory, error
                )
        if self.engine.rank == 0:
            torch.save(self.args, os.path.join(directory, "training_args.bin"))

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = trainer_folders.last_complete(Path(self.args.output_dir))
        if resume_from_checkpoint:
            staging.finish(folder := Path(resume_from_checkpoint))
            if (folder / "trainer_state.json").exists() and not (folder / "manifest.json").exists():
                raise CheckpointError(
                    f"'{folder}' holds no state of the engine: it was saved with save_only_model, "
                    "or by the stock Trainer, or it has lost its manifest.json. Open it as the "
                    "model, and start a new run."
                )
            _core.Checkpoint(folder)  # It refuses a damaged manifest before any long work.
        # TRL's offloading of activations follows one forward pass at a time.
        if getattr(self.args, "activation_offloading", False):
            return super().train(resume_from_checkpoint, *args, **kwargs)
        with sharing_training_steps(self):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Batches share their fetches, unless the loop would then hold logits that it now drops."""
        given = self.args
        loss_only = (
            given.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        )
        drops = (
            self.preprocess_logits_for_metrics
            or given.eval_accumulation_steps
            or given.batch_eval_metrics
        )
        shares = group_size(self.engine) > 1 and hasattr(dataloader, "end_of_dataloader")
        reading: AbstractContextManager[Any] = nullcontext(dataloader)
        if shares and (loss_only or not drops):
            reading = sharing_prediction_steps(self, dataloader)
        with reading as loader:
            return super().evaluation_loop(
                loader, description, prediction_loss_only, *args, **kwargs
            )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The stock class writes in place, and deletes old checkpoints before any sync."""
        root = Path(self._get_output_dir(trial))
        folder = root / f"checkpoint-{self.state.global_step}"
        if self.args.save_only_model:
            super()._save_checkpoint(model, trial)
            return
        self.accelerator.wait_for_everyone()
        with (
            atomic.writing(self.engine, folder) as draft,
            replaced(type(self), "_get_output_dir", lambda *_, **__: str(draft.parent)),
            replaced(type(self), "_push_from_checkpoint", lambda *_: None),
            replaced(transformers.trainer, "rotate_checkpoints", lambda **_: None),
        ):
            super()._save_checkpoint(model, trial)
            if self.args.should_save:
                staging.sync(*draft.iterdir(), draft)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))
        if self.args.should_save:
            trainer_folders.rotate(
                folder, self.args.save_total_limit, self.state.best_model_checkpoint
            )

    def _save_rng_state(self, output_dir: str) -> None:
        """It is the last call before `trainer_state.json`, which makes a checkpoint complete."""
        super()._save_rng_state(output_dir)
        attach(self.engine, Path(output_dir), trainer_folders.ATTACHED.match)
        # The stock class has looked for the best checkpoint in the staging folder, in vain.
        best = Path(self.args.output_dir, f"checkpoint-{self.state.best_global_step}")
        if best.exists() and best.parent != Path(output_dir).parent:
            self.state.best_model_checkpoint = os.path.join(self.args.output_dir, best.name)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.engine.save(output_dir, {"scheduler": self.lr_scheduler.state_dict()})

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Does nothing, since `Engine.load` restores the weights with the optimizer's state."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        def load_scheduler(checked: Checked) -> None:
            if not isinstance(checked.extra, dict) or "scheduler" not in checked.extra:
                raise CheckpointError(
                    f"'{checkpoint}' was not saved by the Trainer. Load it with Engine.load."
                )
            self.lr_scheduler.load_state_dict(checked.extra["scheduler"])

        if checkpoint is not None:
            atomic.load({self._offload(): Path(checkpoint)}, load_scheduler, needed="rng_state")

    def _load_best_model(self) -> None:
        atomic.load_weights(self.engine, Path(self.state.best_model_checkpoint))

    def _offload(self) -> OffloadedModel:
        if self._offloaded is None:
            self._follow_optim()
            # Frozen models go first, so the trained one gets what is left.
            if (reference := getattr(self, "ref_model", None)) is not None:
                self._offload_frozen(reference)
            self._offloaded = OffloadedModel(self.model, *self._workload())
        return self._offloaded

    def _offload_prepared(self, model: nn.Module, only_evaluated: bool) -> None:
        """TRL prepares its reference, teacher and reward models for evaluation."""
        if self._gives_rewards(model):
            # A reward model that is loaded already fits, and may have its own quantisation.
            only_evaluated = any(isinstance(parameter, Guard) for parameter in model.parameters())
        if model is self.model:
            self._offload()
        elif only_evaluated:
            self._offload_frozen(model)

    def _offload_frozen(self, model: nn.Module) -> None:
        parameters = set(model.parameters())
        is_separate = parameters and parameters.isdisjoint(self.model.parameters())
        if is_separate and not is_offloaded(parameters):
            self.frozen_engines.append(OffloadedModel.frozen(model, *self._workload()).engine)
            if self.reference_engine is None and not self._gives_rewards(model):
                self.reference_engine = self.frozen_engines[-1]

    def _gives_rewards(self, model: nn.Module) -> bool:
        return any(model is each for each in getattr(self, "reward_funcs", ()))

    def _follow_optim(self) -> None:
        """An 8-bit `optim` selects the moments, unless the user has given an optimizer."""
        given = (getattr(self, name, None) for name in ("optimizer", "optimizer_cls_and_kwargs"))
        if self.args.optim not in _ADAMW_8BIT or any(given):
            return
        name = getattr(self.args.optim, "value", self.args.optim)
        moments = changed(_core.Config(), moments=self._settings.get("moments", "int8")).moments
        if moments != "int8":
            raise ConfigError(
                f"optim='{name}' has 8-bit moments, but offload sets moments={moments}. Leave "
                "moments out, or use optim='adamw_torch'."
            )
        self._settings["moments"] = moments
        if self.args.process_index == 0:
            logging.getLogger("overspill").warning(
                "optim='%s' selects moments=int8: Overspill's own AdamW, with 8-bit moments.", name
            )

    def _workload(self) -> tuple[dict[str, Any], Usage]:
        """The settings and the usage that the arguments imply. The user's settings win."""
        args = self.args
        rows = args.per_device_train_batch_size
        dataset = getattr(self, "train_dataset", None)
        length = padded_length(dataset, rows, getattr(args, "max_length", None)) or 0
        settings = {
            "device": device_setting(args.device, wants_cpu=args.use_cpu),
            "tokens": rows * length or None,
            "accumulate": args.gradient_accumulation_steps,
            **self._settings,
        }
        recomputes = args.gradient_checkpointing or checkpoints_blocks(self.model)
        # The Trainer calls `step` after backward, so the update never runs inside backward.
        return settings, Usage(length, bool(recomputes), updates_after_backward=True)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Does nothing, since `offload` places the model."""

    def _prepare_inputs(self, inputs: Any) -> Any:
        self._offload()  # Some trainers run the model while they are built.
        with without_handing_over():  # TRL's online trainers generate here, for the whole group.
            return super()._prepare_inputs(inputs)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers' Trainer with one more argument, `offload={settings}`, and `engine`."""
