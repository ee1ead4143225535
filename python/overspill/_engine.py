"""The handle that `offload` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from overspill import _checkpoints
from overspill._core import ConfigError, Error, Field, Plan, UsageError
from overspill._export import export
from overspill._finality import Finality
from overspill._held import Held
from overspill._hooks import Hooks
from overspill._interrupts import with_cleanup
from overspill._passes import Passes
from overspill._progress import byte_progress
from overspill._settings import read_machine

if TYPE_CHECKING:
    from overspill._core import _Group

_Result = TypeVar("_Result")

_FIELDS = {"weight": Field.WEIGHT, "exp_avg": Field.EXP_AVG, "exp_avg_sq": Field.EXP_AVG_SQ}


class Engine:
    """Holds a model's weights, gradients and optimizer state. `offload` makes one.

    Every rank calls `clip_grad_norm_`, `full_state`, `save`, `load`, `export` and `close`, in the
    same order.
    """

    def __init__(self, model: nn.Module, passes: Passes, hooks: Hooks) -> None:
        self._model = model
        self._passes = passes
        self._hooks = hooks
        self._core = passes.core
        passes.engine = self

    @property
    def rank(self) -> int:
        return self._core.rank

    @property
    def world_size(self) -> int:
        return self.plan.ranks

    @property
    def device(self) -> torch.device:
        """Where the model computes, and where its inputs belong."""
        return self._passes.device

    @property
    def plan(self) -> Plan:
        """The stage, and the bytes on each tier. Print it for a table."""
        return self._passes.plan

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As PyTorch's. Returns the global norm before clipping."""
        norm = self._as_trainer(
            "clipping", lambda: self._core.clip_grad_norm(float(max_norm), self._passes.stream)
        )
        return torch.tensor(norm, dtype=torch.float64).float().to(self.device, non_blocking=True)

    def full_state(self, param: Tensor, keys: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Copies of `weight`, `exp_avg`, `exp_avg_sq` and `step`: whole, fp32 and on the CPU."""
        home = Held.of(param)
        if home is None or home.passes is not self._passes:
            raise ConfigError("full_state takes one of the parameters of this engine's model.")
        names = [keys] if isinstance(keys, str) else [*_FIELDS, "step"] if keys is None else keys

        def read(key: str) -> Tensor:
            if key == "step":
                return torch.tensor(float(self._core.step_count(home.id)), device="cpu")
            if key not in _FIELDS:
                raise ConfigError(f"There is no '{key}'. Ask for {', '.join(_FIELDS)} or step.")
            return home.read_field(_FIELDS[key], torch.float32)

        return self._passes.with_all_ranks("full_state", lambda: {key: read(key) for key in names})

    def export(
        self, dir: str | os.PathLike[str], dtype: torch.dtype | None = None, tokenizer: Any = None
    ) -> None:
        """Writes safetensors files and configs that transformers loads, or PEFT for an adapter."""
        self._with_state_dict(
            "export", lambda: export(self._core, self._model, Path(dir), dtype, tokenizer)
        )

    def save(
        self,
        dir: str | os.PathLike[str],
        extra: Any = None,
        rank_extra: Any = None,
        *,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        """Writes a checkpoint between steps. It is durable on return.

        `extra` is rank 0's and `rank_extra` each rank's own: JSON values, bytes and tensors.
        `progress` gets this rank's bytes done and in all, in place of the bar on standard error.
        """

        def save() -> None:
            self._settle_gradients()
            with byte_progress("saving", shown=self.rank == 0) as bar:
                report = self._passes.reporting_to(progress or bar)
                _checkpoints.save(self._core, self._model, Path(dir), (extra, rank_extra), report)

        self._with_state_dict("save", save)

    def load(
        self, dir: str | os.PathLike[str], *, progress: Callable[[int, int], None] | None = None
    ) -> tuple[Any, Any]:
        """Restores a checkpoint. Call it once the optimizer and the scheduler exist.

        Returns `extra` and `rank_extra`, which is None on another number of ranks.
        """

        def load() -> tuple[Any, Any]:
            self._require_between_passes()
            self._passes.gradients.apply_resets()
            # First, since Ctrl-C may land just as the weights have changed.
            self._outdate_graphs([home.parameter for home in self._passes.homes])
            with byte_progress("loading", shown=self.rank == 0) as bar:
                report = self._passes.reporting_to(progress or bar)
                extras = _checkpoints.load(self._core, self._model, Path(dir), report)
            self._passes.gradients.torn.clear()
            return extras

        return self._with_state_dict("load", load)

    def report(self, machine: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> str:
        """Where the time went, in words. Links are compared with a machine file's, if given."""
        assumed = None if machine is None else read_machine(machine)
        return self._passes.look(lambda: self._core.report(assumed))

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Records a timeline for ui.perfetto.dev. Ranks above 0 add `.rankN` to the stem."""
        file = Path(path)
        if self.rank > 0:
            file = file.with_stem(f"{file.stem}.rank{self.rank}")
        if not os.access(file.parent, os.W_OK):
            raise ConfigError(f"Cannot write a trace in '{file.parent}'. Give another path.")
        self._passes.look(self._core.start_trace)
        try:
            yield
        finally:
            self._passes.look(lambda: self._core.stop_trace(file))

    def stats(self) -> dict[str, Any]:
        """This rank's totals so far."""
        return self._passes.look(self._core.stats)

    def synchronize(self) -> None:
        """Runs the updates that `step` left pending, and waits for all work."""
        self._passes.look(self._core.synchronize)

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

        # The other ranks may be anywhere, and a second error would hide this one.
        try:
            self._passes.exclusively("close", abort)
        except Error:
            turn = self._passes.turns.current()
            if turn is None or not turn.reporting:  # A callback has the engine locked.
                abort()

    def _end(self, how: Callable[[], None]) -> None:
        self._passes.leases.release()
        self._passes.copies.clear()
        self._passes.gradients.closed = True
        self._hooks.remove()
        how()

    def _calling(self, module: nn.Module) -> AbstractContextManager[None]:
        """Makes all calls of a unit's module in the block count as one, with one gradient."""
        forward = self._hooks.forwards.get(module)
        return self._passes.call(forward.places if forward else {})

    def _with_state_dict(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        return self._passes.with_all_ranks(purpose, lambda: self._hooks.allowing_state_dict(work))

    def _as_trainer(self, purpose: str, work: Callable[[], _Result]) -> _Result:
        def settled() -> _Result:
            self._settle_gradients()
            self._passes.turns.note_trainer()
            return work()

        return self._passes.exclusively(purpose, settled)

    def _require_between_passes(self) -> None:
        if self._passes.active:
            raise UsageError(
                "Clip, step, save and load after backward, not from a module or a hook."
            )

    def _settle_gradients(self) -> None:
        self._require_between_passes()
        if self._passes.gradients.torn:
            raise UsageError(
                "The last backward pass ended in an exception, so its gradients are incomplete. "
                "Call zero_grad() to drop the step."
            )
        self._hooks.require_unchanged()
        self._passes.gradients.apply_resets()

    def _stepping(self, work: Callable[[], float]) -> float:
        def outdate() -> None:
            homes = self._passes.homes
            self._outdate_graphs([h.parameter for h in homes if h.parameter.requires_grad])

        return self._as_trainer("a step", lambda: with_cleanup(work, outdate))

    def _outdate_graphs(self, changed: list[Tensor]) -> None:
        self._passes.finality = Finality()
        # Autograd then refuses a backward pass that would mix old and new weights.
        torch.autograd.graph.increment_version(changed)

    def _step(self, groups: list[_Group]) -> float:
        return self._stepping(lambda: self._core.step(groups, self._passes.stream))

    def _backward_and_step(self, loss: Tensor, groups: list[_Group]) -> float:
        def step() -> float:
            try:
                self._core.begin_step(groups)
                self._passes.finality.survey(loss, self._passes)
                self._passes.run_backward(loss)
                return self._core.finish_step(self._passes.stream)
            except BaseException:
                self._core.abandon_step()  # It does nothing unless the step is running.
                raise

        return self._stepping(step)
