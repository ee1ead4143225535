"""The handle that `offload` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat, TypeVar

import torch
from torch import Tensor, nn

from overspill import _core
from overspill._core import ConfigError, Error, Field, Plan, UsageError
from overspill._library.checkpoints import save_and_load as checkpoints
from overspill._library.engine.gradient_heap import keep_room_for_gradients
from overspill._library.integration import Integration
from overspill._library.modules.attachment import Hooks
from overspill._library.optimizers.steps import Steps
from overspill._library.parameters.held import Held
from overspill._library.parameters.leases import current_stream
from overspill._library.passes.gradients import Gradients
from overspill._library.passes.passes import Passes
from overspill._library.settings import read_machine
from overspill._support.interrupts import with_cleanup
from overspill._support.progress import byte_progress
from overspill._support.tensors import DTYPES, bytes_of, held_as

_Result = TypeVar("_Result")

_FIELDS = {"weight": Field.WEIGHT, "exp_avg": Field.EXP_AVG, "exp_avg_sq": Field.EXP_AVG_SQ}


class Engine:
    """Holds a model's weights, gradients and optimizer state. `offload` makes one.

    Every rank calls `clip_grad_norm_`, `full_state`, `grad_norms`, `mean`, `barrier`, `save`,
    `load`, `export` and `close`, in the same order.
    """

    def __init__(
        self,
        model: nn.Module,
        core: _core.Engine,
        integration: Integration,
        *,
        gradients: Gradients,
        passes: Passes,
        hooks: Hooks,
        steps: Steps,
    ) -> None:
        self._model = model
        self._core = core
        self._integration = integration
        self._plan = core.plan
        self._gradients = gradients
        self._passes = passes
        self._hooks = hooks
        self._steps = steps
        if self.device.type == "cpu":
            keep_room_for_gradients(filter(None, map(Held.of, model.parameters())))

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
        """The stage, and the bytes on each tier. Print it for a table."""
        return self._plan

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As PyTorch's. Returns the global norm before clipping."""
        norm = self._steps.clip(float(max_norm))
        return torch.tensor(norm, dtype=torch.float64).float().to(self.device, non_blocking=True)

    def full_state(self, param: Tensor, keys: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Copies of `weight`, `exp_avg`, `exp_avg_sq` and `step`: whole, fp32 and on the CPU.

        A frozen weight that is neither fp32 nor bf16 keeps its dtype. Between backward and step,
        the key `grad` gives the gradient that a step would use, or zeros if there is none.
        """
        held = Held.of(param)
        if held is None or held.core is not self._core:
            raise ConfigError("full_state takes one of the parameters of this engine's model.")
        names = [keys] if isinstance(keys, str) else [*_FIELDS, "step"] if keys is None else keys

        def read(key: str) -> Tensor:
            if key == "step":
                return torch.tensor(float(self._core.step_count(held.id)), device="cpu")
            if key == "grad":
                return self._read_gradient(held)
            if key not in _FIELDS:
                known = ", ".join(_FIELDS)
                raise ConfigError(f"There is no '{key}'. Ask for {known}, step or grad.")
            if held.dtype in DTYPES:
                return held.read_field(_FIELDS[key], torch.float32)
            if key == "weight":
                return held.read_field(Field.WEIGHT, held.dtype)
            return torch.zeros(held.meta.shape, dtype=torch.float32, device="cpu")

        return self._passes.with_all_ranks("full_state", lambda: {key: read(key) for key in names})

    def grad_norms(self) -> dict[str, float]:
        """The L2 norm of every parameter's gradient, between backward and step.

        The names are those of `named_parameters`. A parameter without a gradient has 0.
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
        self._passes.with_all_ranks("barrier", lambda: self._core.mean(0))

    def export(
        self,
        dir: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        tokenizer: Any = None,
        *,
        merge: bool = False,
    ) -> None:
        """Writes safetensors files and configs that transformers loads, or PEFT for an adapter.

        With `merge`, it writes the whole model with its LoRA adapters added in, and the live model
        stays as it is.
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
        """
        with byte_progress("loading", shown=self.rank == 0) as bar:
            checked = self._check_load(Path(dir), progress or bar)
            self._load(checked, progress or bar)
        return checked.extra, checked.rank_extra

    def report(self, machine: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> str:
        """Where the time went, in words. Links are compared with a machine file's, if given."""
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
        """This rank's totals so far."""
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
        """The first half of `load`. Modules' code runs in a turn that has had no callback."""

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
        if held.dtype not in DTYPES:  # It is frozen, so the engine only checks the moment.
            dtype, out = held.dtype, out[:0]
        self._core.read_gradient(held.id, held_as(dtype), out, current_stream(self.device))
        return values

    def _end(self, how: Callable[[], None]) -> None:
        self._passes.release_memory()
        self._gradients.closed = True
        self._hooks.remove()
        how()

    def _calling(self, module: nn.Module) -> AbstractContextManager[None]:
        return self._hooks.calling(module)

    def _with_state_dict(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        return self._passes.with_all_ranks(purpose, lambda: self._hooks.allowing_state_dict(work))
