"""The steps of `overspill train`, with their evaluations and checkpoints, and the final export."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.data.sequences import Batch, Sequences
from overspill._commands.jobs.options import TrainOptions
from overspill._commands.runs import old_runs
from overspill._commands.runs.metrics import Sink
from overspill._commands.runs.resume import Position, random_state, set_random_state
from overspill._commands.runs.saves import Saves
from overspill._commands.runs.schedule import Schedule, micro_batches
from overspill._commands.runs.signals import Signals
from overspill._commands.steps import loop
from overspill._commands.steps.groups import parameter_groups
from overspill._commands.steps.optimizers import optimizer_for
from overspill._library.api.engine import Engine

_MOST_SKIPS_IN_A_ROW = 10


class _Stop(Exception):
    """A signal has reached one of the ranks."""


class Run:
    def __init__(
        self,
        options: TrainOptions,
        engine: Engine,
        model: Any,
        data: tuple[Sequences, Sequences | None],
        position: Position,
        tokenizer: Any,
        say: Callable[[str], None],
    ) -> None:
        self.engine, self.position = engine, position
        self._options, self._model, self._tokenizer = options, model, tokenizer
        self._data, self._held_out = data
        self._schedule = Schedule(options, self._data, position, engine.world_size)
        self._saves = Saves(engine, options.out, tokenizer, options.keep_checkpoints)
        # Made after the load, so that the flags override the checkpoint's settings.
        groups = old_runs.parameter_groups(position.release, model) or parameter_groups(model)
        betas = options.betas[0], options.betas[1]
        algorithm = position.settings["algorithm"]
        self._optimizer = optimizer_for(
            engine, algorithm, groups, options.lr, betas, options.eps, options.weight_decay
        )
        per_step = self._schedule.per_step
        if position.sequences_per_step not in (0, per_step):
            say(
                f"A step now takes {per_step} sequences, and took {position.sequences_per_step}. "
                "To keep that, change --accumulate or --batch-size."
            )
        position.sequences_per_step = per_step
        self.steps = self._schedule.steps
        self.losses: list[float] = []
        self.eval_losses: list[float] = []
        self.tokens, self.seconds = 0, 0.0
        #: The last batch that gave finite gradients. A resumed run begins with any batch.
        self._good_batch = self._data.batch([0]) if position.step else None
        self._skips_in_a_row = 0
        self._save_is_due = False

    @property
    def saves_left(self) -> int:
        every, done = self._options.save_every, self.position.step
        return math.ceil(self.steps / every) - done // every if every and done < self.steps else 0

    @property
    def evaluates(self) -> bool:
        return self._held_out is not None

    def evaluate(self, between_batches: Callable[[], None] = lambda: None) -> float:
        def batches(data: Sequences) -> Iterator[Batch]:
            for batch in micro_batches(
                data, range(data.count), self.engine, self._options.batch_size
            ):
                between_batches()
                yield batch

        held_out = batches(self._held_out) if self._held_out else ()
        with self._saving_on_failure():
            self.eval_losses.append(loop.mean_loss(self.engine, self._model, held_out))
        return self.eval_losses[-1]

    def take_steps(
        self, signals: Signals, record: Sink, show: Callable[[int, str], None]
    ) -> Path | None:
        """If a signal stops the run early, returns the checkpoint that it saved."""
        options, position = self._options, self.position

        def is_told_to_stop() -> bool:
            return self.engine.mean(bool(signals.received)) > 0

        def stop_if_told() -> None:
            if is_told_to_stop():
                raise _Stop

        def save_if_told() -> None:
            """The last evaluation goes on after a signal, so save in case a kill follows."""
            if is_told_to_stop():
                self._saves.save(position)

        try:
            while position.step < self.steps:
                with self._saving_on_failure():
                    row = self._step()
                record(row)
                self._save_if_due()
                if position.step < self.steps:
                    stop_if_told()
                    if self.evaluates and self._is_due(options.eval_every):
                        row["eval_loss"] = self.evaluate(stop_if_told)
                        record({"step": position.step, "eval_loss": row["eval_loss"]})
                show(position.step, _note(row))
        except _Stop:
            if self._skips_in_a_row:
                self._require_sound_weights()
            return self._saves.save(position)
        if self.losses:
            self._require_sound_weights()
            if options.save_every:
                self._saves.save(position)
        if self.evaluates:
            record({"step": position.step, "eval_loss": self.evaluate(save_if_told)})
        self._saves.weights_were_good(position.step)
        return None

    def export(self) -> Path:
        directory: Path = self._options.out / "model"
        merge = self._options.merge
        with self._saving_on_failure():
            self.engine.export(directory, tokenizer=self._tokenizer, merge=merge)
        return directory

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """If a batch raises, such as one that is too large, this saves the steps before it."""
        position, random = self.position, random_state(self.engine)
        before = position.step, position.sequences
        try:
            yield
        except _Stop:
            raise
        except Exception as error:
            position.step, position.sequences = before
            if not self.losses:
                raise
            try:
                self._optimizer.zero_grad()
                set_random_state(self.engine, random)
                saved = self._saves.save(position)
            except _core.Error:
                raise error from None
            if isinstance(error, _core.Error):
                kind, cause = type(error), str(error)
            else:
                kind, cause = _core.Error, f"{type(error).__name__}: {error}"
            raise kind(f"{cause} The run is saved in '{saved}': add --resume.") from error

    def _save_if_due(self) -> None:
        """A skipped step postpones the save. `take_steps` checks and saves the last step itself."""
        self._save_is_due |= self._is_due(self._options.save_every)
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            raise self._diverged(
                f"{self._skips_in_a_row} steps in a row had gradients that are not finite."
            )
        if self._skips_in_a_row:
            return
        self._saves.good_step_followed(self.position.step - 1)
        if self._save_is_due and self.position.step < self.steps:
            self._saves.save(self.position)
            self._save_is_due = False

    def _is_due(self, every: int | None) -> bool:
        return bool(every and self.position.step % every == 0)

    def _step(self) -> dict[str, float]:
        options, optimizer, began = self._options, self._optimizer, time.monotonic()
        numbers = self._schedule.advance()
        rate = self._schedule.rate(self.position.step)
        for group in optimizer.param_groups:
            group["lr"] = rate
        batches = list(micro_batches(self._data, numbers, self.engine, options.batch_size))
        loss, norm = loop.take_step(
            self.engine, self._model, optimizer, batches, options.max_grad_norm
        )
        if math.isfinite(norm):
            self._good_batch, self._skips_in_a_row = batches[0], 0
        else:
            self._skips_in_a_row += 1
            if not options.max_grad_norm and self.engine.rank == 0:  # Otherwise AdamW says it.
                logging.getLogger("overspill").warning(
                    "Step %d skipped the weights whose gradients were not finite.",
                    self.position.step,
                )
        own_tokens = sum(batch.tokens for batch in batches)
        tokens = round(self.engine.mean(own_tokens) * self.engine.world_size)
        seconds = time.monotonic() - began
        self.losses.append(loss)
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds
        row = {"step": self.position.step, "loss": loss, "grad_norm": norm, "seconds": seconds}
        return row | {"lr": rate, "tokens": tokens, "tokens_per_second": tokens / seconds}

    def _require_sound_weights(self) -> None:
        """It uses a batch that gave finite gradients before, so only the weights can be bad."""
        if (batch := self._good_batch) is None:
            raise self._diverged("No step had finite gradients.")
        with self._saving_on_failure():
            is_sound = loop.has_finite_gradients(self.engine, self._model, self._optimizer, batch)
        if not is_sound:
            raise self._diverged("After the last step, the gradients are no longer finite.")

    def _diverged(self, cause: str) -> Exception:
        places = self._saves.give_up(self.position)
        self.engine.barrier()  # No rank may end the job before rank 0 has moved the files.
        return _core.NonFiniteError(f"{cause} {places}")


def _note(row: dict[str, float]) -> str:
    held_out = f"  eval_loss {row['eval_loss']:.3f}" if "eval_loss" in row else ""
    pace = f"{row['seconds']:.2f} s  {row['tokens_per_second']:,.0f} tokens/s"
    return f"loss {row['loss']:.3f}{held_out}  norm {row['grad_norm']:.3g}  {pace}"
