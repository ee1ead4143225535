"""The steps of `overspill train`, with their evaluations and checkpoints, and the final export."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._data.sequences import Batch, Sequences
from overspill._engine import Engine
from overspill._optimizer import AdamW
from overspill._training import loop
from overspill._training.course import Course, dealt
from overspill._training.metrics import recording
from overspill._training.resume import Position
from overspill._training.saves import Saves
from overspill._training.signals import Signals


class Run:
    def __init__(
        self,
        arguments: argparse.Namespace,
        engine: Engine,
        model: Any,
        data: tuple[Sequences, Sequences | None],
        position: Position,
        tokenizer: Any,
        say: Callable[[str], None],
    ) -> None:
        self.engine, self.position = engine, position
        self._arguments, self._model, self._tokenizer = arguments, model, tokenizer
        self._data, self._held_out = data
        self._course = Course(arguments, self._data, position, engine.world_size)
        self._saves = Saves(engine, arguments.out, tokenizer, arguments.keep_checkpoints)
        # Made after the load, so that the flags override the checkpoint's settings.
        settings = arguments.lr, tuple(arguments.betas), arguments.eps, arguments.weight_decay
        self._optimizer = AdamW(model.parameters(), *settings)
        per_step = self._course.per_step
        if position.sequences_per_step not in (0, per_step):
            say(
                f"A step now takes {per_step} sequences, and took {position.sequences_per_step}. "
                "To keep that, change --accumulate or --batch-size."
            )
        position.sequences_per_step = per_step
        self.steps = self._course.steps
        self.losses: list[float] = []
        self.eval_losses: list[float] = []
        self.tokens, self.seconds = 0, 0.0
        self._last_batch: Batch | None = None

    @property
    def saves_left(self) -> int:
        every, done = self._arguments.save_every, self.position.step
        return math.ceil(self.steps / every) - done // every if every and done < self.steps else 0

    def evaluate(self) -> float | None:
        if self._held_out is None:
            return None
        numbers, size = range(self._held_out.count), self._arguments.batch_size
        batches = dealt(self._held_out, numbers, self.engine, size)
        self.eval_losses.append(loop.mean_loss(self.engine, self._model, batches))
        return self.eval_losses[-1]

    def take_steps(self, signals: Signals, show: Callable[[int, str], None]) -> Path | None:
        """If a signal stops the run early, returns the checkpoint that it saved."""
        arguments, position = self._arguments, self.position
        records = recording(arguments.out, position) if self.engine.rank == 0 else None
        save_is_due = False
        with records or nullcontext(lambda row: None) as record:
            while position.step < self.steps:
                row = self._step()
                last, skipped = position.step == self.steps, self._optimizer.step_was_skipped
                if not skipped and self._saves.unproven is not None:
                    self._saves.weights_were_good(position.step - 1)
                stop = self.engine._core.mean(bool(signals.received)) > 0
                # A signal leaves little time, so only the last row then gets its evaluation.
                if self._held_out and (last or (self._is_due(arguments.eval_every) and not stop)):
                    if stop and not skipped:
                        self._saves.save(position)
                    row["eval_loss"] = self.evaluate() or 0.0
                record(row)
                show(position.step, _note(row))
                if skipped and (stop or last):
                    raise self._diverged(
                        "The last step was skipped: its gradients were not finite."
                    )
                if last:
                    self._require_sound_weights()
                save_is_due = save_is_due or self._is_due(arguments.save_every)
                wanted = bool(arguments.save_every) if last else save_is_due or stop
                if wanted and not skipped and self._saves.unproven != position.step:
                    saved, save_is_due = self._saves.save(position), False
                    if stop and not last:
                        return saved
        self._saves.weights_were_good(position.step)
        return None

    def _is_due(self, every: int | None) -> bool:
        return bool(every and self.position.step % every == 0)

    def _step(self) -> dict[str, float]:
        arguments, optimizer, began = self._arguments, self._optimizer, time.monotonic()
        numbers = self._course.advance()
        rate = optimizer.param_groups[0]["lr"] = self._course.rate(self.position.step)
        batches = list(dealt(self._data, numbers, self.engine, arguments.batch_size))
        try:
            loss, norm = loop.take_step(
                self.engine, self._model, optimizer, batches, arguments.max_grad_norm
            )
        except _core.NonFiniteError as error:
            if (
                not arguments.max_grad_norm
            ):  # Part of the update has been made, so nothing is saved.
                raise _core.NonFiniteError(f"{error} {self._saves.give_up()}") from error
            raise self._diverged(str(error)) from error
        own_tokens = sum(batch.tokens for batch in batches)
        tokens = round(self.engine._core.mean(own_tokens) * self.engine.world_size)
        seconds = time.monotonic() - began
        self.losses.append(loss)
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds
        self._last_batch = batches[0]
        row = {"step": self.position.step, "loss": loss, "grad_norm": norm, "seconds": seconds}
        return row | {"lr": rate, "tokens": tokens, "tokens_per_second": tokens / seconds}

    def _require_sound_weights(self) -> None:
        """No step follows the last one to show that it has ruined them."""
        engine, batch = self.engine, self._last_batch
        if batch and not loop.has_finite_gradients(engine, self._model, self._optimizer, batch):
            raise self._diverged("After the last step, the gradients are no longer finite.")

    def _diverged(self, cause: str) -> Exception:
        places = self._saves.give_up(self.position)
        self.engine._core.mean(0)  # No rank may end the job before rank 0 has moved the files.
        return _core.NonFiniteError(f"{cause} {places}")

    def export(self) -> Path:
        directory: Path = self._arguments.out / "model"
        merge = bool(self._arguments.merge)
        try:
            self.engine.export(directory, tokenizer=self._tokenizer, merge=merge)
        except _core.Error as error:
            if self._arguments.save_every or not self.losses:
                raise
            try:
                saved = self._saves.save(self.position)
            except _core.Error:
                raise error from None
            raise type(error)(f"{error} The run is saved in '{saved}': add --resume.") from error
        return directory


def _note(row: dict[str, float]) -> str:
    held_out = f"  eval_loss {row['eval_loss']:.3f}" if "eval_loss" in row else ""
    pace = f"{row['seconds']:.2f} s  {row['tokens_per_second']:,.0f} tokens/s"
    return f"loss {row['loss']:.3f}{held_out}  norm {row['grad_norm']:.3g}  {pace}"
