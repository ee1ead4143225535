"""Writes the checkpoints of `overspill train`, and removes those that are no longer needed."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from overspill import _core
from overspill._commands.runs.resume import Position, folder_for, numbered, random_state, set_aside
from overspill._library.api.engine import Engine
from overspill._library.api.trainers import attach, export_tensors

_SUSPECT = "suspect"


class Saves:
    """A checkpoint replaces an earlier one only once a good step has followed it.

    A step can ruin the weights, and only the next one shows that.
    """

    def __init__(self, engine: Engine, out: Path, tokenizer: Any, keep: int) -> None:
        self._engine, self._tokenizer, self._keep = engine, tokenizer, keep
        self._root = out / "checkpoints"
        #: The step of this process's newest checkpoint, until a good step has followed it.
        self._unproven: int | None = None
        self._has_pruned = False
        self._saved: int | None = None

    def save(self, position: Position) -> Path:
        """A second call at the same step writes nothing."""
        if self._saved != position.step:
            self._write(self._root, position)
            self._unproven = self._saved = position.step
        return self._root / f"step-{position.step:08}"

    def good_step_followed(self, step: int) -> None:
        if self._unproven is not None or not self._has_pruned:
            self.weights_were_good(step)

    def _write(self, root: Path, position: Position) -> None:
        engine, directory = self._engine, root / f"step-{position.step:08}"
        if self._tokenizer is not None:
            export_tensors(engine, directory / "tokenizer", {}, self._tokenizer.save_pretrained)
        engine.save(directory, asdict(position), random_state(engine))
        attach(engine, directory, lambda name: name.startswith("tokenizer/"))

    def weights_were_good(self, step: int) -> None:
        """Removes all but the newest checkpoints up to this step."""
        self._unproven, self._has_pruned = None, True
        if self._engine.rank > 0:
            return
        earlier = [path for number, path in numbered(self._root).items() if number <= step]
        kept = [path for path in earlier if (path / "manifest.json").exists()][: self._keep]
        for path in set(earlier) - set(kept):
            _core.Checkpoint.remove(path)
            shutil.rmtree(path / "tokenizer", ignore_errors=True)
            with suppress(OSError):  # Whatever else is in it is the user's.
                path.rmdir()

    def give_up(self, position: Position) -> str:
        """Keeps the suspect weights where --resume does not look, and returns advice."""
        folder = folder_for(self._root, _SUSPECT)
        saved = (path for n, path in numbered(self._root).items() if n != self._unproven)
        good = next((path for path in saved if (path / "manifest.json").exists()), None)
        if self._unproven is not None:  # It has the weights as they are now.
            if self._engine.rank == 0:
                set_aside(self._root / f"step-{self._unproven:08}", _SUSPECT)
        else:
            self._write(folder, position)
        remedy = "There is no earlier checkpoint: start again"
        if good:
            remedy = f"The last good checkpoint is '{good}': add --resume"
        return f"{remedy}, perhaps with a lower --lr. The latest weights are in '{folder}'."
