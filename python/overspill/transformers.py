"""transformers' Trainer, and its subclasses such as TRL's, on an offloaded model."""

from __future__ import annotations

import copy
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import transformers
from torch import nn

from overspill import _core, _private
from overspill._core import CheckpointError, ConfigError

_private.require("torch")  # The modules below use PyTorch's private names as they are imported.

from overspill._engine import Engine
from overspill._models.arithmetic import Usage, checkpoints_blocks
from overspill._models.loading import from_pretrained
from overspill._offload import offload_with, take_back
from overspill._optimizer import AdamW
from overspill._parameters.held import Held
from overspill._parameters.units import UnitChoice
from overspill._settings import changed, config_of
from overspill._storage.checkpoints import latest_checkpoint
from overspill._storage.saved_stage import SavedStage
from overspill._training.batches import padded_length

__all__ = ["Trainer", "TrainerMixin"]

_Base = transformers.Trainer if TYPE_CHECKING else object

_UNSUPPORTED = {
    "deepspeed": "Leave it out",
    "fsdp": "Leave it out",
    "fp16": "Use bf16",
    "torch_compile": "Leave it out",
}

#: Values of `optim` that are AdamW with 8-bit moments. The engine has those, and pages nothing.
_ADAMW_8BIT = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_OTHER_ADAMWS = (*_ADAMW_8BIT, "paged_adamw_32bit")


class TrainerMixin(_Base):  # type: ignore[misc,valid-type]
    """Put it first: `class MyTrainer(TrainerMixin, SFTTrainer): pass`.

    `offload` holds the settings, and may hold `units`.
    """

    optimizer: Any

    def __init__(self, *args: Any, offload: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        _private.require("transformers.trainer")
        self._settings = dict(offload or {})
        self._engine: Engine | None = None
        #: The engine of the reference model, if the trainer has one.
        self.reference_engine: Engine | None = None
        with _opening_models_lazily(type(self)):
            super().__init__(*args, **kwargs)
        if self.model_init is not None:
            raise ConfigError("model_init cannot be combined with offload. Pass a model.")
        self.optimizer = self._replace_optimizer(self.optimizer)
        self._offload()

    @property
    def engine(self) -> Engine:
        return self._offload()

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
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator
        prepare_model, prepare_optimizer = accelerator.prepare_model, accelerator.prepare_optimizer

        def prepare_in_place(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            self._offload()
            if not any(Held.of(parameter) for parameter in model.parameters()):
                return prepare_model(model, *args, **kwargs)
            # Evaluation mode only means that it is not wrapped for data parallelism.
            return prepare_model(model, device_placement=False, evaluation_mode=True)

        accelerator.prepare_model = prepare_in_place
        accelerator.prepare_optimizer = lambda optimizer, **_: prepare_optimizer(optimizer, False)
        accelerator.clip_grad_norm_ = lambda _, max_norm: self.engine.clip_grad_norm_(max_norm)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            self.optimizer = self._replace_optimizer(super().create_optimizer(*args, **kwargs))
        return self.optimizer

    @classmethod
    def get_optimizer_cls_and_kwargs(cls, args: Any, *more: Any, **kwargs: Any) -> Any:
        if args.optim in _OTHER_ADAMWS:  # The stock class would import their libraries.
            args = copy.copy(args)
            args.optim = transformers.training_args.OptimizerNames.ADAMW_TORCH
        return super().get_optimizer_cls_and_kwargs(args, *more, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank calls it."""
        directory = output_dir or self.args.output_dir
        tokenizer = self.processing_class
        if tokenizer is None:
            tokenizer = getattr(self.data_collator, "tokenizer", None)
        self.engine.export(directory, tokenizer=tokenizer)
        if self.engine.rank == 0:
            torch.save(self.args, os.path.join(directory, "training_args.bin"))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_complete(Path(self.args.output_dir))
        if resume_from_checkpoint:
            self._keep_stage(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.engine.save(output_dir, {"scheduler": self.lr_scheduler.state_dict()})

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Does nothing, since `Engine.load` restores the weights with the optimizer's state."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.lr_scheduler.load_state_dict(self.engine.load(checkpoint)[0]["scheduler"])

    def _load_best_model(self) -> None:
        self.engine.load(self.state.best_model_checkpoint)

    def _offload(self) -> Engine:
        if self._engine is not None:
            return self._engine
        self._follow_optim()
        settings = self._settings
        reference = getattr(self, "ref_model", None)
        if reference is not None and not any(Held.of(p) for p in reference.parameters()):
            # It goes first and to the slowest tier, so the trained model gets what is left.
            slowest = "nvme" if settings.get("nvme_dirs") else "host"
            placement = {"stage": 3, "weights": settings.get("weights", "auto")}
            if placement["weights"] == "auto":
                placement["weights"] = slowest
            placement["activations"] = "auto"  # It has no backward pass, so it needs no room.
            reference.requires_grad_(False)
            self.reference_engine = offload_with(reference, *self._job(placement))
        self._engine = offload_with(self.model, *self._job({}))
        return self._engine

    def _follow_optim(self) -> None:
        """An 8-bit `optim` selects the moments, unless the user has brought an optimizer."""
        brought = (getattr(self, name, None) for name in ("optimizer", "optimizer_cls_and_kwargs"))
        if self.args.optim not in _ADAMW_8BIT or any(brought):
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

    def _job(self, placement: Mapping[str, Any]) -> tuple[UnitChoice, _core.Config, Usage]:
        """What to offload with. The user's settings win over what the arguments imply."""
        args = self.args
        rows = args.per_device_train_batch_size
        dataset = getattr(self, "train_dataset", None)
        length = padded_length(dataset, rows, getattr(args, "max_length", None)) or 0
        settings = {
            "device": _device_of(args),
            "tokens": rows * length or None,
            "accumulate": args.gradient_accumulation_steps,
            **self._settings,
            **placement,
        }
        recomputes = args.gradient_checkpointing or checkpoints_blocks(self.model)
        # The Trainer calls `step` after backward, so even without clipping the update is late.
        usage = Usage(length, bool(recomputes), updates_after_backward=True)
        return settings.pop("units", None), config_of(settings), usage

    def _keep_stage(self, checkpoint: Path) -> None:
        """The model was offloaded before the checkpoint was named, maybe at another stage."""
        units, config, usage = self._job({})
        saved = SavedStage.of(checkpoint, config, self.engine.world_size)
        if saved and saved.stage != self.engine.plan.stage:
            take_back(self.model, self.engine)
            self._engine = offload_with(
                self.model, units, config, usage, read_weights=False, saved=saved
            )

    def _replace_optimizer(self, optimizer: Any) -> AdamW | None:
        if optimizer is None or isinstance(optimizer, AdamW):
            return optimizer
        if type(optimizer) is not torch.optim.AdamW:
            raise ConfigError(
                f"{type(optimizer).__module__}.{type(optimizer).__name__} cannot train an "
                "offloaded model. Use optim='adamw_torch', or pass an overspill.AdamW."
            )
        if optimizer.state:
            raise ConfigError("The optimizer has taken steps already. Pass a new one.")
        ours = AdamW([dict(group) for group in optimizer.param_groups])
        if self.lr_scheduler is not None:
            ours.param_groups = optimizer.param_groups  # The scheduler writes to these.
            optimizer._opt_called = True  # type: ignore[attr-defined]
        return ours

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Does nothing, since `offload` places the model."""

    def _prepare_inputs(self, inputs: Any) -> Any:
        self._offload()  # Some trainers run the model while they are built.
        return super()._prepare_inputs(inputs)

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        return False


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers' Trainer with one more argument, `offload={settings}`, and `engine`."""


def _device_of(args: Any) -> Any:
    """The stock class takes the CPU without a word when PyTorch cannot use the machine's GPU."""
    fell_back = args.device.type == "cpu" and not (args.use_cpu or torch.cuda.is_available())
    return "auto" if fell_back else args.device


def _last_complete(root: Path) -> str:
    """The newest complete checkpoint. The stock class would also take a half-written one."""
    complete = {
        int(number): state.parent
        for state in root.glob("checkpoint-*/trainer_state.json")
        if (number := state.parent.name.removeprefix("checkpoint-")).isdigit()
        and state.read_bytes().rstrip().endswith(b"\n}")
        and latest_checkpoint(state.parent)
    }
    if not complete:
        raise CheckpointError(
            f"'{root}' has no complete checkpoint. Start without resume_from_checkpoint."
        )
    return str(complete[max(complete)])


def _open_lazily(name: str, architecture: Any = None, **kwargs: Any) -> Any:
    return from_pretrained(name, model_class=architecture, **{"dtype": torch.float32} | kwargs)


@contextmanager
def _opening_models_lazily(trainer_class: type) -> Iterator[None]:
    """TRL opens a model that is given by name, and a reference model, whole in memory."""
    with ExitStack() as patches:
        for module in {sys.modules.get(base.__module__) for base in trainer_class.__mro__}:
            if hasattr(module, "create_model_from_path"):
                patches.enter_context(
                    mock.patch.object(module, "create_model_from_path", _open_lazily)
                )
        yield
