"""The handle that `offload` returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from overspill import _checkpoints
from overspill._core import ConfigError, Field, Plan, UsageError
from overspill._export import export
from overspill._finality import Finality
from overspill._held import Held
from overspill._hooks import Hooks
from overspill._passes import Passes
from overspill._progress import byte_progress
from overspill._settings import read_machine

if TYPE_CHECKING:
    from overspill._core import _Group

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
        self._settle_gradients()
        norm = self._core.clip_grad_norm(float(max_norm), self._passes.stream)
        return torch.tensor(norm, dtype=torch.float64).float().to(self.device, non_blocking=True)

    def full_state(self, param: Tensor, keys: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Copies of `weight`, `exp_avg`, `exp_avg_sq` and `step`: whole, fp32 and on the CPU."""
        home = Held.of(param)
        if home is None or home.passes is not self._passes:
            raise ConfigError("full_state takes one of the parameters of this engine's model.")
        state = {}
        for key in (
            [keys] if isinstance(keys, str) else [*_FIELDS, "step"] if keys is None else keys
        ):
            if key == "step":
                state[key] = torch.tensor(float(self._core.step_count(home.id)), device="cpu")
            elif key in _FIELDS:
                state[key] = home.read_field(_FIELDS[key], torch.float32)
            else:
                raise ConfigError(f"There is no '{key}'. Ask for {', '.join(_FIELDS)} or step.")
        return state

    def export(
        self, dir: str | os.PathLike[str], dtype: torch.dtype | None = None, tokenizer: Any = None
    ) -> None:
        """Writes safetensors files and configs that transformers loads, or PEFT for an adapter."""
        with self._hooks.allowing_state_dict():
            export(self._core, self._model, Path(dir), dtype, tokenizer)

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
        self._settle_gradients()
        with (
            self._hooks.allowing_state_dict(),
            byte_progress("saving", shown=self.rank == 0) as bar,
        ):
            extras = (extra, rank_extra)
            _checkpoints.save(self._core, self._model, Path(dir), extras, progress or bar)

    def load(
        self, dir: str | os.PathLike[str], *, progress: Callable[[int, int], None] | None = None
    ) -> tuple[Any, Any]:
        """Restores a checkpoint. Call it once the optimizer and the scheduler exist.

        Returns `extra` and `rank_extra`, which is None on another number of ranks.
        """
        self._passes.notice_failed_backward()
        self._passes.gradients.apply_resets()
        with (
            self._hooks.allowing_state_dict(),
            byte_progress("loading", shown=self.rank == 0) as bar,
        ):
            extras = _checkpoints.load(self._core, self._model, Path(dir), progress or bar)
        self._passes.gradients.torn.clear()
        self._outdate_graphs([home.parameter for home in self._passes.homes])
        return extras

    def report(self, machine: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> str:
        """Where the time went, in words. Links are compared with a machine file's, if given."""
        return self._core.report(None if machine is None else read_machine(machine))

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Records a timeline for ui.perfetto.dev. Ranks above 0 add `.rankN` to the stem."""
        file = Path(path)
        if self.rank > 0:
            file = file.with_stem(f"{file.stem}.rank{self.rank}")
        if not os.access(file.parent, os.W_OK):
            raise ConfigError(f"Cannot write a trace in '{file.parent}'. Give another path.")
        self._core.start_trace()
        try:
            yield
        finally:
            self._core.stop_trace(file)

    def stats(self) -> dict[str, Any]:
        """This rank's totals so far."""
        return self._core.stats()

    def synchronize(self) -> None:
        """Runs the updates that `step` left pending, and waits for all work."""
        self._core.synchronize()

    def close(self) -> None:
        """Gives back all memory, threads and files. The weights are gone: export them first."""
        self._detach()
        self._core.close()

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
        else:
            # The other ranks may be anywhere, and a second error would hide this one.
            self._detach()
            self._core.abort(f"{type(error).__name__}: {error}")

    def _detach(self) -> None:
        self._passes.leases.end_pass()
        self._passes.gradients.closed = True
        self._hooks.remove()

    def _calling(self, module: nn.Module) -> AbstractContextManager[None]:
        """Makes all calls of a unit's module in the block count as one, with one gradient."""
        forward = self._hooks.forwards.get(module)
        return self._passes.call(forward.places if forward else {})

    def _settle_gradients(self) -> None:
        if self._passes.active:
            raise UsageError("Clip, step and save after backward, not from a module or a hook.")
        self._passes.notice_failed_backward()
        if self._passes.gradients.torn:
            raise UsageError(
                "The last backward pass ended in an exception, so its gradients are incomplete. "
                "Call zero_grad() to drop the step."
            )
        self._hooks.require_unchanged()
        self._passes.gradients.apply_resets()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        self._settle_gradients()
        try:
            yield
        finally:
            homes = self._passes.homes
            self._outdate_graphs([h.parameter for h in homes if h.parameter.requires_grad])

    def _outdate_graphs(self, changed: list[Tensor]) -> None:
        self._passes.finality = Finality()
        # Autograd then refuses a backward pass that would mix old and new weights.
        torch.autograd.graph.increment_version(changed)

    def _step(self, groups: list[_Group]) -> float:
        with self._stepping():
            return self._core.step(groups, self._passes.stream)

    def _backward_and_step(self, loss: Tensor, groups: list[_Group]) -> float:
        with self._stepping():
            self._core.begin_step(groups)
            try:
                self._passes.finality.survey(loss, self._passes)
                loss.backward()
            except BaseException:
                self._core.abandon_step()
                raise
            return self._core.finish_step(self._passes.stream)
