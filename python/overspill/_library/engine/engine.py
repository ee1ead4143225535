"""The handle that `offload` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._core import ConfigError, Error, Field, Plan, UsageError
from overspill._library.checkpoints import save_and_load as checkpoints
from overspill._library.integration import Integration
from overspill._library.lockstep.lockstep import Lockstep
from overspill._library.modules.attachment import Hooks
from overspill._library.optimizers.adoption import adopt
from overspill._library.optimizers.rules import ADAM
from overspill._library.optimizers.steps import Steps
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import current_stream
from overspill._library.passes.parts import Parts
from overspill._library.settings import read_machine
from overspill._support.interrupts import with_cleanup
from overspill._support.progress import byte_progress
from overspill._support.tensors import DTYPES, bytes_of, held_as

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")
_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)

_FIELDS = {"weight": Field.WEIGHT, "exp_avg": Field.EXP_AVG, "exp_avg_sq": Field.EXP_AVG_SQ}


class Engine:
    """Holds a model's weights, gradients and optimizer state. `offload` makes one.

    Every rank calls `accumulate`, `adopt`, `clip_grad_norm_`, `full_state`, `grad_norms`, `mean`,
    `barrier`, `save`, `load`, `export` and `close`, in the same order.
    """

    def __init__(
        self,
        model: nn.Module,
        parts: Parts,
        hooks: Hooks,
        steps: Steps,
        lockstep: Lockstep,
        integration: Integration,
    ) -> None:
        self._model = model
        self._core = parts.core
        self._integration = integration
        self._plan = parts.core.plan
        self._gradients = parts.gradients
        self._passes = parts.passes
        self._hooks = hooks
        self._steps = steps
        self._lockstep = lockstep

    @property
    def rank(self) -> int:
        return self._core.rank

    @property
    def world_size(self) -> int:
        return self.plan.ranks

    @property
    def device(self) -> torch.device:
        """Where the model computes, and where its inputs belong."""
        return torch.device(self._plan.device)

    @property
    def plan(self) -> Plan:
        """The stage, and this rank's bytes on each tier. Print it for a table.

        - `stage`, `reason`, `ranks`, `device`, `parameters`, `trainable_parameters`: the choice,
          why it was made, and the job.
        - `lockstep`: how many micro-batches `accumulate` runs on one fetch.
        - `weight_bytes`, `gradient_bytes`, `optimizer_bytes`, and their sum `state_bytes`, by tier.
        - `total_bytes`: the state with the engine's buffers, by tier. `budget_bytes` is its limit.
        - `activation_bytes`: what is left to PyTorch on the device.
        - `kept_activation_bytes`: the room for activations, by tier.
        - `device_updated_bytes`, `late_moment_bytes`: of the optimizer state off the device, how
          much the device updates, and how much has its moments written in a second pass.
        """
        return self._plan

    def accumulate(
        self, function: Callable[[_Batch], _Result], batches: Iterable[_Batch]
    ) -> list[_Result]:
        """As `[function(b) for b in batches]`, with one fetch of each unit for several batches.

        `function` runs one micro-batch's forward and backward, or only its forward. Groups of
        `plan.lockstep` micro-batches take turns at each unit, each on a thread of its own. Results
        differ only by rounding and by the draws of dropout. All ranks give as many batches.

        - Each micro-batch has the caller's autocast, grad mode, device, stream and context
          variables, and its own state of PyTorch's generators.
        - It sees the modules' attributes and hooks as the group found them, with its own changes.
          Afterwards the last change counts. Buffers of the state dict are shared.
        - All other state is shared, such as a dict that one block fills for another, or a global
          that a `with` block sets. Such code needs `lockstep=1`.
        - Drop the logits before backward, or the whole group's are kept: `model(**b).loss`.
        - A second call of the model before backward fetches for its own micro-batch alone.
        - Only the last micro-batch may clip, step or call `backward_and_step`.
        - If ranks use different units, call `barrier` before a collective of your own.
        - An exception or Ctrl-C ends the whole group, and the other ranks raise RankError. Then
          call `zero_grad()`, and train on.
        """
        return self._lockstep.accumulate(function, batches)

    def adopt(self, optimizer: _Optimizer) -> _Optimizer:
        """Moves any optimizer's state and work into the engine, in place. Every rank calls it.

        The result is that of the stock class on fp32 master weights. Groups, schedulers, hooks,
        `state`, `state_dict` and `load_state_dict` go on working. Several optimizers may share the
        parameters out. Each gains `step_was_skipped`, as `overspill.AdamW` has it.

        - `torch.optim`'s own AdamW, Adam and SGD run on the engine's kernels, under the next
          forward pass. They also gain `grad_norm` and `backward_and_step`.
        - Any other class runs its own `step` on a few whole fp32 tensors at a time, in PyTorch's
          memory on the device. The ranks share the tensors out. An exception can end such a step
          halfway. It refuses a stack of experts that was split.

        It first tries such a class on made-up tensors. It raises ConfigError if the class needs all
        parameters at once, or more state than the plan has room for: see the setting `algorithm`.
        """
        adopt(optimizer, self._core)
        return optimizer

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As PyTorch's. Returns the global norm before clipping."""
        norm = self._steps.clip(float(max_norm))
        return torch.tensor(norm, dtype=torch.float64).float().to(self.device, non_blocking=True)

    def full_state(self, param: Tensor, keys: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Copies of `weight`, `exp_avg`, `exp_avg_sq` and `step`: whole, fp32 and on the CPU.

        A frozen weight that is neither fp32 nor bf16 keeps its dtype. Between backward and step,
        the key `grad` gives the gradient that a step would use, or zeros if there is none. The
        moments are left out if they are not Adam's.
        """
        held = Held.of(param)
        if held is None or held.core is not self._core:
            raise ConfigError("full_state takes one of the parameters of this engine's model.")
        of_adam = self._steps.states.kind_of(held) == ADAM.kind
        usual = [*_FIELDS, "step"] if of_adam else ["weight", "step"]
        names = [keys] if isinstance(keys, str) else usual if keys is None else keys

        def read(key: str) -> Tensor:
            if key == "step":
                return torch.tensor(float(self._core.step_count(held.id)), device="cpu")
            if key == "grad":
                return self._read_gradient(held)
            if key not in _FIELDS:
                known = ", ".join(_FIELDS)
                raise ConfigError(f"There is no '{key}'. Ask for {known}, step or grad.")
            if key not in usual:
                raise ConfigError(f"'{held.name}' has no moments of Adam. Read optimizer.state.")
            if held.dtype in DTYPES:
                return held.read_field(_FIELDS[key], torch.float32)
            if key == "weight":
                return held.read_field(Field.WEIGHT, held.dtype)
            return torch.zeros(held.meta.shape, dtype=torch.float32, device="cpu")

        return self._passes.with_all_ranks("full_state", lambda: {key: read(key) for key in names})

    def grad_norms(self) -> dict[str, float]:
        """The L2 norm of every parameter's gradient, between backward and step.

        The names are those of `named_parameters`. A parameter without a gradient has 0.

        The norms describe what a step would use: the mean over the ranks, summed over the
        micro-batches so far, after any clipping. Reading them changes no bit of training. It raises
        UsageError before backward, after `step` or `zero_grad`, in a hook, and with
        `backward_and_step`. The same holds for `full_state(param, "grad")`.
        """

        def measure() -> list[list[float]]:
            self._settle_gradients()
            return self._core.grad_norms(current_stream(self.device))

        norms = self._passes.with_all_ranks("grad_norms", measure)
        named = ((name, Held.of(parameter)) for name, parameter in self._model.named_parameters())
        return {
            name: norms[held.unit][held.index]
            for name, held in named
            if held is not None and held.core is self._core
        }

    def mean(self, value: float | Tensor) -> float:
        """The mean of one number over the ranks, such as a loss to log."""
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, Tensor) or not isinstance(value, SupportsFloat):
            raise ConfigError("mean takes one number, or a tensor with one element.")
        number = float(value)
        return self._passes.with_all_ranks("mean", lambda: self._core.mean(number))

    def barrier(self) -> None:
        """Waits for all ranks, and serves their fetches meanwhile.

        After the ranks have run different numbers of forward passes, as in `generate`, call it
        before a collective of your own or a pass of another engine.
        """
        self._passes.with_all_ranks("barrier", self._core.barrier)

    def export(
        self,
        dir: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        tokenizer: Any = None,
        *,
        merge: bool = False,
    ) -> None:
        """Writes safetensors files and configs that transformers, diffusers or PEFT loads.

        `dtype` may be bf16, fp16 or fp32. With `merge`, the active LoRA adapters are added to the
        exported weights, and the live model stays as it is. Files hold up to 5 GB, and one or two
        whole parameters are in memory at a time.

        A transformers model is exported with these parts of its base:
        - Tensors that transformers does not load, such as `mtp.*`, dequantised if they were FP8.
          They are left out for an adapter, another class, or a model with fewer layers.
        - Tensors that the loader can do without, such as a tied head, if the base stores them.
        - The tokenizer or processor: `tokenizer`, else one already saved in `dir`, else the base's.
          Files such as `tokenizer.model` are copied while the vocabulary is the same.
        - Remote code, the licence, and `generation_config.json`, which also stops at the EOS and
          the end of turn of `tokenizer`.
        If stock transformers opened the model, these are looked for in the model's directory or in
        the hub's local cache.

        The export first tries its names and shapes on the loader of its config. It raises
        ConfigError if the loader would miss, drop or reshape a tensor, or if `state_dict()` leaves
        out a trained one. It only warns of an added top-level module such as a value head, of a
        module that is None, and of a class that cannot be built from its config alone.

        An earlier export in `dir` stays until the new one is complete. Files that would conflict
        with the new one get the suffix `.earlier`: an adapter's config beside a model, a model's
        config beside an adapter of another base, and leftover tokenizer files.
        """

        def export() -> None:
            folder = Path(dir)
            self._integration.export(self._core, self._model, folder, dtype, tokenizer, merge=merge)

        self._with_state_dict("export", export)

    def save(
        self,
        dir: str | os.PathLike[str],
        extra: Any = None,
        rank_extra: Any = None,
        *,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Writes a checkpoint between steps. It is durable on return.

        `extra` is rank 0's and `rank_extra` each rank's own. They come back with their types.
        `progress` gets this rank's bytes done and in all, in place of the bar on standard error.

        Extras, and a module's extra state, may hold the following, nested up to 32 deep:
        - None, bool, int, float, complex, str, bytes, bytearray, BytesIO and range.
        - list, tuple, dict, set, frozenset, deque, Counter, OrderedDict, and a defaultdict whose
          factory is a built-in number, string or container type.
        - Dense tensors, Parameter, Size, dtype and device. A tensor that was on a GPU comes back on
          the engine's device.
        - NumPy's arrays, scalars and dtypes, without objects.
        - Enums, named tuples, and subclasses of list, tuple, dict, str, int or float that add only
          methods. A load imports nothing: if the program has not defined the class, it returns the
          plain value, or a named tuple with the same fields.
        """

        def save() -> None:
            self._steps.settle_gradients()
            with byte_progress("saving", shown=self.rank == 0) as bar:
                report = self._passes.reporting_to(progress or bar)
                owners, extras = self._steps.owners, (extra, rank_extra)
                checkpoints.save(
                    self._core, self._model, self._integration, owners, Path(dir), extras, report
                )

        self._with_state_dict("save", save)

    def load(
        self, dir: str | os.PathLike[str], *, progress: Callable[[int, int], None] | None = None
    ) -> tuple[Any, Any]:
        """Restores a checkpoint. Call it once the optimizer and the scheduler exist.

        Returns `extra` and `rank_extra`, which is None on another number of ranks. If the
        checkpoint is damaged or does not fit, nothing changes.

        An engine that has weights reads the files twice: to check them, and to load them. Ctrl-C or
        an exception from `progress` in the first pass changes nothing, and in the second is raised
        once that pass is done. If the drive fails in the second pass, the engine has no weights
        until a load succeeds. Modules' `set_extra_state` runs last.

        The optimizers need the groups that they had at the save, and get their settings back.
        - Moments go back to the optimizer that had them, known by its order of creation. If no
          optimizer exists yet, the next one takes the moments and keeps its own settings.
        - An optimizer of another class than the saved state's starts afresh, with a warning.
        - Moments of another type are converted, with a warning. Only conversion to fp32 is exact.
        - If experts are split differently than at the save, int8 moments may be rounded again, and
          a joined stack takes the largest step count of its groups. Both give a warning.
        """
        with byte_progress("loading", shown=self.rank == 0) as bar:
            checked = self._check_load(Path(dir), progress or bar)
            self._load(checked, progress or bar)
        return checked.extra, checked.rank_extra

    def report(self, machine: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> str:
        """Where the time went, in words. Links are compared with a machine file's, if given.

        Without a machine, it expects 20 GB/s of PCIe and between GPUs, and drives that read 1.2
        GB/s and write 0.8 GB/s. It names these faults, each with its remedy:
        - Small units: fetches stall 10% of a step, and outlast the forward pass of a unit.
        - A slow link: it stalls 5% of a step, at under half of the expected rate.
        - Bad wrapping: one unit has over 60% of the weights, or 200 units are under 256 kB.
        - Forced synchronisation: the trainer waits for the engine in half of its steps, or for its
          stream at 90% of the units.
        """
        assumed = None if machine is None else read_machine(machine)
        return self._passes.query(lambda: self._core.report(assumed))

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Records a timeline for ui.perfetto.dev. Ranks above 0 add `.rankN` to the stem."""
        file = Path(path)
        if self.rank > 0:
            file = file.with_stem(f"{file.stem}.rank{self.rank}")
        if not os.access(file.parent, os.W_OK):
            raise ConfigError(f"Cannot write a trace in '{file.parent}'. Give another path.")
        self._passes.query(self._core.start_trace)
        try:
            yield
        finally:
            self._passes.query(lambda: self._core.stop_trace(file))

    def stats(self) -> dict[str, Any]:
        """This rank's totals so far.

        The keys are `steps`, `skipped_steps`, `updates_in_backward`, `fetches`, `io_backend`,
        `simd`, `cores`, `nvme_read_bytes`, `nvme_written_bytes`, `to_device_bytes`,
        `from_device_bytes`, `collective_bytes`, `checksum_seconds`, `stall_seconds` by cause, and
        `peak_bytes` by tier. `peak_bytes` is what the plan reserves, without PyTorch's memory.
        """
        return self._passes.query(self._core.stats)

    def synchronize(self) -> None:
        """Runs the updates that `step` left pending, and waits for all work."""
        self._passes.query(self._core.synchronize)

    def close(self) -> None:
        """Gives back all memory, threads and files. The weights are gone: export them first."""
        self._passes.with_all_ranks("close", lambda: self._end(self._core.close))

    def __enter__(self) -> Engine:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
            return

        def abort() -> None:
            self._end(lambda: self._core.abort(f"{type(error).__name__}: {error}"))

        # Abort, since `close` would wait for the other ranks, and its error would hide this one.
        try:
            self._passes.exclusively("close", abort)
        except Error:
            if not self._passes.reporting:  # In a callback, the abort would deadlock.
                abort()

    def _check_load(
        self,
        folder: Path,
        progress: Callable[[int, int], None],
        scope: _core.LoadScope = _core.LoadScope.EVERYTHING,
    ) -> checkpoints.Checked:
        """The first half of `load`. It locks twice, as a progress callback blocks module calls."""

        def check() -> _core.CheckedLoad:
            self._steps.require_between_passes()
            return self._core.check_load(folder, scope, self._passes.reporting_to(progress))

        state = self._passes.with_all_ranks("load", check)
        return self._with_state_dict(
            "load",
            lambda: checkpoints.accept(self._core, self._model, self._integration, folder, state),
        )

    def _load(self, checked: checkpoints.Checked, progress: Callable[[int, int], None]) -> None:
        def load() -> None:
            self._steps.prepare_load()
            self._core.load(checked.state, self._passes.reporting_to(progress))

        def restore() -> None:
            self._gradients.incomplete.clear()
            checked.modules.restore_buffers(self._model)
            if checked.optimizers:
                checked.optimizers.restore(self._core, self._model, self._steps.owners)

        def finish() -> None:
            if checked.state.is_loaded:  # Even if Ctrl-C came meanwhile.
                self._with_state_dict("load", restore)
                checked.modules.restore_extra_state(self._model)

        with_cleanup(lambda: self._passes.with_all_ranks("load", load), finish)

    def _settle_gradients(self) -> None:
        if self._passes.active:
            raise UsageError("Read gradients after backward, not from a module or a hook.")
        self._steps.settle_gradients()

    def _has_unused_gradients(self) -> bool:
        """On any rank. Like `save`, it raises inside a pass, or after one that failed."""

        def check() -> bool:
            self._steps.settle_gradients()
            weights = filter(None, map(Held.of, self._model.parameters()))
            mine = any(held.core is self._core and self._gradients.exists(held) for held in weights)
            return self._core.mean(mine) > 0

        return self._passes.with_all_ranks("save", check)

    def _read_gradient(self, held: Held) -> Tensor:
        self._settle_gradients()
        values = torch.zeros(held.meta.shape, dtype=torch.float32, device="cpu")
        dtype, out = torch.float32, bytes_of(values)
        if held.dtype not in DTYPES:  # It is frozen. The call only checks for a backward pass.
            dtype, out = held.dtype, out[:0]
        self._core.read_gradient(held.id, held_as(dtype), out, current_stream(self.device))
        return values

    def _end(self, how: Callable[[], None]) -> None:
        self._passes.release_memory()
        self._gradients.closed = True
        for held in filter(None, map(Held.of, self._model.parameters())):
            held.host_copy = None
        self._hooks.remove()
        self._lockstep.close()
        how()

    def _with_state_dict(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        return self._passes.with_all_ranks(purpose, lambda: self._hooks.without_gathering(work))
