"""The subclass of accelerate's Accelerator. transformers' Trainer uses it too."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import accelerate
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import DynamoBackend, convert_file_size_to_int, parse_flag_from_env
from torch import Tensor, nn
from torch.optim import Optimizer

from overspill._core import ConfigError, UsageError
from overspill._integrations.offload import guess_usage
from overspill._integrations.trainers import barriers, refusals, states, weights
from overspill._integrations.trainers.offloaded_model import (
    OffloadedModel,
    device_setting,
    is_offloaded,
    parameters_of,
    units_within,
)
from overspill._integrations.trainers.prepared import PreparedOptimizer, set_autocast
from overspill._library.api.engine import Engine, compile_blocks, is_in_engine
from overspill._support.patches import replaced

_Path = str | os.PathLike[str]


def _after_barrier(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        barriers.barrier()
        return collective(*args, **kwargs)

    return call


class _DispatcherWithBarriers(DataLoaderDispatcher):  # type: ignore[misc]
    """With `dispatch_batches`, rank 0 broadcasts each batch."""

    def __iter__(self) -> Iterator[Any]:
        barriers.barrier()
        for batch in super().__iter__():
            yield batch
            barriers.barrier()


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """accelerate's class with one more argument, `offload={settings}`, and `engine`.

    `prepare` offloads each model, and adopts each optimizer. Every rank calls it, and
    `clip_grad_norm_`, `save_state`, `load_state`, `save_model` and `get_state_dict`.

    Models that share an optimizer in one call of `prepare` share an engine. With several trained
    engines, set `device_memory`: each gets that much. `free_memory` frees an engine only with its
    model. These also differ from the stock class:
    - `accumulate` and `no_sync` give the same results, but stages 2 and 3 still reduce the
      gradients of each micro-batch. `engine.accumulate` reduces and fetches once for a group.
    - `optimizer_step_was_skipped` is true after gradients that were not finite, and prepared
      schedulers then skip their step.
    - `save_model` writes the `state_dict`, and the config if transformers can load those names. For
      an adapter or the published names, use `engine.export`.
    - Collectives such as `gather`, saves, loads, a new epoch, a dispatched batch and a pass of
      another prepared model first wait for the other ranks' forward passes. So ranks may `generate`
      different lengths.
    """

    check_trigger = _after_barrier(accelerate.Accelerator.check_trigger)
    gather = _after_barrier(accelerate.Accelerator.gather)
    gather_for_metrics = _after_barrier(accelerate.Accelerator.gather_for_metrics)
    pad_across_processes = _after_barrier(accelerate.Accelerator.pad_across_processes)
    reduce = _after_barrier(accelerate.Accelerator.reduce)
    wait_for_everyone = _after_barrier(accelerate.Accelerator.wait_for_everyone)

    def __init__(self, *args: Any, offload: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        refusals.require_supported(given)
        super().__init__(*args, **kwargs)
        refusals.require_precision(self.mixed_precision)  # An earlier one may have set it.
        refusals.require_ranks(self.num_processes)
        self._settings = dict(offload or {})
        self._wants_cpu = bool(given.get("cpu")) or parse_flag_from_env("ACCELERATE_USE_CPU")

    @property
    def engine(self) -> Engine:
        """The engine of the first trained model, or else of the first frozen one."""
        if not (engines := self.engines):
            raise UsageError("No model is offloaded yet. Pass one to prepare first.")
        return engines[0]

    @property
    def engines(self) -> list[Engine]:
        """The trained models' engines and then the frozen ones', in the order of `prepare`."""
        return [each.engine for each in self._offloaded()]

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        models = [item for item in args if isinstance(item, nn.Module)]
        self._offload(models, [item for item in args if isinstance(item, Optimizer)])
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """With `evaluation_mode`, a model that is not offloaded yet is frozen."""
        self._offload([model], [], frozen=evaluation_mode)
        if not is_offloaded(model.parameters()):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if model not in self._models:
            self._models.append(model)
        if self.num_processes > 1:
            barriers.watch(model)
        if self.native_amp:
            set_autocast(model, self)
        dynamo = self.state.dynamo_plugin
        if dynamo.backend != DynamoBackend.NO:
            compile_blocks(model, **dynamo.to_kwargs())
        for optimizer in self._optimizers:
            optimizer.follow_offload()
        return model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, PreparedOptimizer):
            if device_placement is None:
                device_placement = self.device_placement
            moves = bool(optimizer.state) and not is_offloaded(parameters_of(optimizer))
            optimizer = PreparedOptimizer(optimizer, device_placement and moves)
        optimizer.follow_offload()
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(accelerate.data_loader, "DataLoaderDispatcher", _DispatcherWithBarriers):
            loader = super().prepare_data_loader(*args, **kwargs)
        if type(types := getattr(loader, "rng_types", None)) is list and types:
            loader.rng_types = barriers.ListAfterBarrier(types)
        return loader

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self.num_processes > 1 and (offloaded := self._offloaded()):
            barriers.barrier(before=offloaded[0])  # A frozen model may have run last.
        super().backward(loss, **kwargs)

    def join_uneven_inputs(
        self, joinables: Any, even_batches: bool | None = None
    ) -> AbstractContextManager[Any]:
        if self.num_processes > 1:
            raise UsageError(
                "Every rank of an offloaded model must run each backward pass and step. Leave "
                "join_uneven_inputs out, and keep even_batches on."
            )
        return nullcontext()

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> Any:
        if not keep_fp32_wrapper:
            set_autocast(model, None)
        return super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Every rank calls it, and gets a whole copy in RAM."""
        if not is_offloaded(model.parameters()):
            return super().get_state_dict(model, unwrap)
        barriers.barrier()
        model = self.unwrap_model(model) if unwrap else model
        return weights.whole_state_dict(model)

    def save_model(
        self,
        model: nn.Module,
        save_directory: _Path,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Every rank calls it. Only with `safe_serialization` is the model never whole in RAM."""
        owners = {OffloadedModel.of(parameter) for parameter in model.parameters()}
        if safe_serialization and len(owners) == 1 and (owner := owners.pop()):
            barriers.barrier()
            file_bytes = convert_file_size_to_int(max_shard_size)
            model = self.unwrap_model(model, keep_torch_compile=False)
            weights.save(owner.engine, model, Path(save_directory), file_bytes)
        else:
            super().save_model(model, save_directory, max_shard_size, safe_serialization)

    def save_state(
        self, output_dir: _Path | None = None, safe_serialization: bool = True, **kwargs: Any
    ) -> Any:
        """Every rank calls it, between steps.

        The first engine's checkpoint goes into the folder, and the others into `engines/N`. A save
        is refused while any engine holds gradients, so in a GAN call the discriminator's
        `zero_grad` first. A kill leaves the earlier save or the new one, and your own files in the
        folder stay. The drive needs room for one more save, also with `total_limit`.

        Hooks run after the engines have saved, and get every model. A hook must write in the
        directory that it is given. Removing weights from its list does not change the checkpoint.
        """
        project = self.project_configuration
        if not self.engines:
            return super().save_state(output_dir, safe_serialization, **kwargs)
        if project.automatic_checkpoint_naming:
            output_dir = states.numbered(self.project_dir, self.save_iteration)
        elif output_dir is None:
            raise ConfigError("save_state needs output_dir, or automatic_checkpoint_naming.")
        folder = Path(output_dir)
        barriers.barrier()
        with states.saving(self.engines, folder, self.wait_for_everyone) as draft:
            state_dicts = [weights.unread_state_dict(model) for model in self._models]
            for hook in self._save_model_state_pre_hook.values():
                hook(list(self._models), state_dicts, os.fspath(draft))
            with self._only_the_rest():
                super().save_state(os.fspath(draft), safe_serialization, **kwargs)
        project.iteration += 1
        # The stock class deletes first, so a save that failed could leave none.
        limit = project.total_limit if project.automatic_checkpoint_naming else None
        if limit is not None and self.is_main_process:
            states.keep_newest(self.project_dir, limit, folder)
        return folder

    def load_state(self, input_dir: _Path | None = None, *args: Any, **kwargs: Any) -> None:
        """Every rank calls it. To keep the saved stage it may replace `engine`.

        It checks all files before it changes anything, and works on any number of ranks. It refuses
        a folder of the stock class, and one that lacks the file `complete`. With automatic naming
        it takes the newest complete folder. Hooks run after the engines have loaded.
        """
        if not (offloaded := self._offloaded()):
            super().load_state(input_dir, *args, **kwargs)
            return
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            input_dir = states.newest(self.project_dir)
        elif input_dir is None:
            raise ConfigError("load_state needs input_dir, or automatic_checkpoint_naming.")
        folder = Path(input_dir).expanduser()
        barriers.barrier()
        states.load(
            offloaded,
            folder,
            schedulers=len(self._schedulers),
            registered=len(self._custom_objects),
        )
        models = list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(models, os.fspath(folder))
        with self._only_the_rest():
            super().load_state(os.fspath(folder), *args, **kwargs)

    def _offloaded(self) -> list[OffloadedModel]:
        """The prepared models that are offloaded, with the trained ones first."""
        found = OffloadedModel.all_of(next(model.parameters(), None) for model in self._models)
        return sorted(found, key=lambda each: not each.trains)

    def _offload(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], *, frozen: bool = False
    ) -> None:
        """Offloads those of the models that are not offloaded yet."""
        new = [model for model in dict.fromkeys(models) if _needs_an_engine(model)]
        optimizers = [getattr(o, "optimizer", o) for o in (*self._optimizers, *optimizers)]
        groups = _groups_of(new, optimizers)
        trained = [g for g in groups if not frozen and any(p.requires_grad for p in g.parameters())]
        device = device_setting(self.device, wants_cpu=self._wants_cpu)
        settings: dict[str, Any] = {
            "device": device,
            "accumulate": self.gradient_accumulation_steps,
        }
        settings |= self._settings
        for model in groups:  # Frozen ones go first, so the trained ones get what is left.
            if model not in trained:
                OffloadedModel.frozen(
                    model, settings, guess_usage(model, settings.get("activations"))
                )
        for model in trained:
            if len(trained) > 1 or any(each.trains for each in self._offloaded()):
                settings["units"] = units_within(model, self._settings.get("units"))
            OffloadedModel(model, settings, guess_usage(model, settings.get("activations")))

    @contextmanager
    def _only_the_rest(self) -> Iterator[None]:
        """Makes the stock class save or load only what no engine holds, in the given folder."""
        rest = {
            "_models": [model for model in self._models if not is_offloaded(model.parameters())],
            "_optimizers": [o for o in self._optimizers if not is_in_engine(o.optimizer)],
            "_save_model_state_pre_hook": {},
            "_load_model_state_pre_hook": {},
            "project_configuration": dataclasses.replace(
                self.project_configuration, automatic_checkpoint_naming=False
            ),
        }
        kept = {name: getattr(self, name) for name in rest}
        try:
            self.__dict__.update(rest)
            yield
        finally:
            self.__dict__.update(kept)


class TrainersAccelerator(Accelerator):
    """Lets the trainer decide which models are offloaded, and with which settings."""

    def __init__(self, offload_model: Callable[[nn.Module, bool], None], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._offload_model = offload_model

    def _offload(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], *, frozen: bool = False
    ) -> None:
        for model in models:
            self._offload_model(model, frozen)


def _needs_an_engine(model: nn.Module) -> bool:
    parameters = list(model.parameters())
    if not is_offloaded(parameters):
        return bool(parameters)
    if any(p.requires_grad and not OffloadedModel.of(p) for p in parameters):
        raise ConfigError(
            "A part or all of this model is offloaded already. Leave that to prepare, and give "
            "the settings to the Accelerator as offload={settings}."
        )
    return False


def _groups_of(models: list[nn.Module], optimizers: list[Optimizer]) -> list[nn.Module]:
    """Models that share parameters, or an optimizer, need one engine."""
    groups = [[model] for model in models]
    links = [set(parameters_of(optimizer)) for optimizer in optimizers]
    links += [set(model.parameters()) for model in models]
    for link in links:
        linked = [g for g in groups if any(p in link for m in g for p in m.parameters())]
        for group in linked[1:]:
            linked[0] += group
            groups.remove(group)
    return [
        group[0] if len(group) == 1 else nn.ModuleDict({str(i): m for i, m in enumerate(group)})
        for group in groups
    ]
