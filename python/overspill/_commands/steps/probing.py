"""Tests a model, to find which tokens its predictions depend on.

A list of model types would go stale. A gradient shows the answer exactly: it is zero for a token
that has no influence. Changing the token and comparing logits would not, since experts and kernels
then round the other tokens differently.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from overspill._commands.data.sequences import Batch, batch_of
from overspill._commands.data.tokens import NOT_LEARNED, Tokens
from overspill._commands.steps.head import run_body
from overspill._commands.steps.loop import evaluating
from overspill._commands.steps.loss import loss_form, same_random_state
from overspill._core import ConfigError, Error
from overspill._library.api.engine import Engine

#: The sample's length. It exceeds the blocks in which some layers pool or scan their tokens.
_LENGTH = 300
#: How many of a token's logits are looked at.
_LOGITS = 1024
#: Thresholds of influence, as shares of the largest. Above `_LEAK` a row affects another, and above
#: `_SIGHT` a token sees the next. `_LEAK` can be strict, since a false alarm only turns packing
#: off. A false alarm of `_SIGHT` would refuse the run.
_LEAK, _SIGHT = 1e-7, 1e-3
#: The length of the row that is repeated to fill a sequence. It is prime, so that some copy
#: crosses the edge of a block of any size.
_ROW = 37
#: How far rounding may move that row's hidden states, relative to their norm.
_FP32_ROUNDING, _BF16_ROUNDING = 1e-4, 0.05


def _distances(got: Tensor, wanted: Tensor) -> Tensor:
    distances: Tensor = (got.float() - wanted.float()).norm(dim=1) / wanted.float().norm(dim=1)
    return distances


class Probe:
    """Every rank makes the same calls, and gets the same answers."""

    def __init__(self, engine: Engine, model: Any, sample: Tokens, seq_len: int) -> None:
        self._engine, self._model = engine, model
        tokens = np.resize(sample, max(4, min(seq_len, _LENGTH)))
        cut = len(tokens) // 2 | 1 if len(tokens) > 8 else len(tokens) // 2
        self._first, self._second = tokens[:cut], tokens[cut:]

    def is_sound(self) -> bool:
        """Whether the weights give finite gradients."""
        influence = self._influence(batch_of([[self._second]]), slice(len(self._second)))
        return not self._on_any_rank(influence is not None and not influence.isfinite().all())

    def require_causal(self, name: str) -> None:
        place = (len(self._second) - 1) // 2
        influence = self._influence(batch_of([[self._second]]), slice(place + 1))
        sight = self._change(place) if influence is None else influence[0, place + 1 :].max()
        if self._on_any_rank(sight > _SIGHT):
            raise ConfigError(
                f"'{name}' sees the next token, so it would read what it should predict. Use a "
                "causal model, check is_causal and the like in its config.json, or train it from "
                "Python."
            )

    def keeps_rows_apart(self, *, stacked: bool) -> bool:
        """Whether packed rows ignore each other. `stacked` tests a batch of several sequences."""
        cut = len(self._first)
        watched = slice(cut, cut + (len(self._second) + 1) // 2)
        batch = batch_of([[self._first, self._second]] * (1 + stacked))
        try:
            influence = self._influence(batch, watched)
        except (TypeError, ValueError):  # It takes no positions.
            return False
        if influence is None:
            return False
        influence[0, watched] = 0
        return not self._on_any_rank(not influence.max() <= _LEAK)

    def ignores_places(self, length: int) -> bool:
        """Whether a row's hidden states are the same anywhere in a sequence of this length.

        A model that keeps rows apart may still scale attention by the place in the sequence.
        """
        row = self._first[: min(_ROW, max(2, length // 2))]
        whole, rest = divmod(length, len(row))
        rows = [row] * whole + [row[:rest]] * bool(rest)
        with evaluating(self._model), torch.no_grad():
            alone, packed = self._states(batch_of([[row]])), self._states(batch_of([rows]))
        errors = [_distances(copy, alone[: len(copy)]) for copy in packed.split(len(row))]
        if self._model.dtype == torch.float32:
            return not self._on_any_rank(max(each.mean() for each in errors) > _FP32_ROUNDING)
        # In bf16, rounding routes some tokens differently, so the worst copy gets twice the margin.
        medians = torch.stack([each.median() for each in errors[:whole]])
        second = float(medians[:2].max())
        allowed = max(_BF16_ROUNDING, 2 * second)
        return not self._on_any_rank(second > _BF16_ROUNDING or medians.max() > allowed)

    def ignores_padding(self) -> bool:
        """Whether a row's hidden states are the same with padding after it."""
        row, length = self._first, len(self._first) + len(self._second)
        with evaluating(self._model), torch.no_grad():
            alone, padded = (self._states(batch_of([[row]], least)) for least in (2, length))
        return not self._on_any_rank(self._differ(padded[: len(alone)], alone))

    def keeps_if_same(self, change: Callable[[], Callable[[], None]], *, packed: bool) -> bool:
        """Makes a change to the model, and undoes it unless the hidden states stay the same."""
        batches = [batch_of([[np.concatenate([self._first, self._second])]])]
        batches += [batch_of([[self._first, self._second]])] * packed

        def states_of(batch: Batch) -> Tensor | None:
            try:
                with evaluating(self._model), torch.no_grad():
                    return self._states(batch)
            except (Error, torch.OutOfMemoryError):
                raise
            except Exception:  # It takes no positions, or its code does not expect the change.
                return None

        before = list(map(states_of, batches))
        undo = change()
        pairs = [
            (states_of(b), old) for b, old in zip(batches, before, strict=True) if old is not None
        ]
        if self._on_any_rank(any(new is None or self._differ(new, old) for new, old in pairs)):
            undo()
            return False
        return True

    def _differ(self, got: Tensor, wanted: Tensor) -> bool:
        """In bf16, rounding routes some tokens differently, so a quarter of them may differ."""
        errors = _distances(got, wanted)
        if self._model.dtype == torch.float32:
            return not errors.mean() <= _FP32_ROUNDING
        return not errors.quantile(0.75) <= _BF16_ROUNDING

    def _change(self, place: int) -> Tensor:
        """How much later tokens change the logits up to `place`, where `_influence` cannot tell."""
        other = self._second.copy()
        other[place + 1 :] = other[place + 1 :] % NOT_LEARNED == 0
        with evaluating(self._model), torch.no_grad():
            usual, changed = (
                self._logits(batch_of([[row]]))[: place + 1] for row in (self._second, other)
            )
        change: Tensor = (changed - usual).norm() / usual.norm()
        return change

    def _on_any_rank(self, found: Any) -> bool:
        return self._engine.mean(bool(found)) > 0

    def _logits(self, batch: Batch) -> Tensor:
        """Only some logits of the first sequence, since the plan has no memory for all in fp32."""
        logits: Tensor = self._model(**self._inputs(batch)).logits[0, :, :_LOGITS].float()
        return logits

    def _states(self, batch: Batch) -> Tensor:
        """The first sequence's hidden states, since a long sequence's logits would not fit."""
        if (body := loss_form(self._engine, self._model).body) is None:
            return self._logits(batch)
        outputs = run_body(self._model, self._model.get_submodule(body), **self._inputs(batch))
        states: Tensor = outputs.last_hidden_state[0].flatten(1)
        return states

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        device = self._engine.device
        placed = {} if batch.positions is None else {"position_ids": batch.positions.to(device)}
        return {"input_ids": batch.inputs.to(device), "use_cache": False, **placed}

    def _influence(self, batch: Batch, watched: slice) -> Tensor | None:
        """Each token's influence on the `watched` predictions, or None for odd embeddings.

        The model stays in training mode, so that its blocks are recomputed and little is kept.
        """
        embedded = []

        def watch(module: object, inputs: object, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        with same_random_state(), self._model.get_input_embeddings().register_forward_hook(watch):
            logits = self._logits(batch)[watched]
            if [each.shape[:2] for each in embedded[:1]] != [batch.inputs.shape]:
                return None
            (gradient,) = torch.autograd.grad(logits, embedded[0], torch.randn_like(logits))
        influence: Tensor = gradient.float().flatten(2).norm(dim=2)
        return influence / influence.max()
