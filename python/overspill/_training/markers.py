"""Finds the markers in a run's data that its base has never learned.

Their rows in the embedding and the head are zero or all alike. No adapter in the blocks can then
tell one from another, so the model could never learn to end its turn.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from overspill._core import ConfigError
from overspill._data.corpus import Corpus
from overspill._data.tokens import NOT_LEARNED
from overspill._parameters.pending import realise

#: A row is untrained below this share of the usual norm, or above this cosine with another.
_TINY, _ALIKE = 0.05, 0.95
#: Ordinary rows that give the usual norm, and rows beyond the tokenizer's that are compared.
_SAMPLE = 256
_TOKENS_AT_ONCE = 1 << 22


def rows_to_train(
    model: Any, tokenizer: Any, corpus: Corpus, targets: list[str]
) -> dict[str, list[int]] | None:
    """PEFT's `trainable_token_indices`. A table that gets an adapter itself needs none."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    tables = {name: module for name, module in model.named_modules() if module in ends}
    tables = {name: t for name, t in tables.items() if _is_table(t)}
    if any(f".{name}".endswith(f".{target}") for name in tables for target in targets):
        return None
    weights = {table.weight for table in tables.values()}
    markers = _among(corpus, {n for weight in weights for n in _untrained(weight, tokenizer)})
    if not markers:
        return None
    if not all(map(_peft_can_wrap, tables.values())):
        raise ConfigError(
            f"The data has {tokenizer.convert_ids_to_tokens(markers[0])!r}, which is untrained in "
            "this model, and PEFT cannot train single rows of its embedding. Leave --lora-rank "
            "out, or start from an instruction-tuned model."
        )
    return dict.fromkeys(list(tables)[: len(weights)], markers)  # PEFT follows a tie itself.


def _is_table(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.dim() == 2 and weight.is_floating_point()


def _peft_can_wrap(table: nn.Module) -> bool:
    """PEFT replaces the table's forward by a plain one, which knows only of `embed_scale`."""
    plain = type(table).forward in (nn.Embedding.forward, nn.Linear.forward)
    return plain or hasattr(table, "embed_scale")


def _untrained(weight: Tensor, tokenizer: Any) -> list[int]:
    added = [n for n in sorted(tokenizer.get_added_vocab().values()) if n < len(weight)]
    if not added:
        return []
    rows = _rows(weight, [*added, *range(len(tokenizer), len(weight))[:_SAMPLE]])
    ordinary = range(min(len(tokenizer), len(weight)))
    usual = _rows(weight, list(ordinary[len(ordinary) // 2 :][:_SAMPLE])).norm(dim=1).median()
    directions = nn.functional.normalize(rows)
    # Each row is like itself, so the count must be above one.
    twins = torch.cat([(part @ directions.T > _ALIKE).sum(1) for part in directions.split(_SAMPLE)])
    flags = (rows.norm(dim=1) < _TINY * usual) | (twins > 1)
    return list(itertools.compress(added, flags.tolist()))


def _rows(weight: Tensor, numbers: list[int]) -> Tensor:
    """Reads only those from the model's files, a run at a time."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    parts = (weight.detach()[run[0] : run[-1] + 1].clone() for run in runs)
    return torch.cat([realise(part).float().cpu() for part in parts])


def _among(corpus: Corpus, wanted: set[int]) -> list[int]:
    found: set[int] = set()
    total = corpus.summary.tokens
    for first in range(0, total if wanted else 0, _TOKENS_AT_ONCE):
        ids = corpus.read(first, min(_TOKENS_AT_ONCE, total - first)) % NOT_LEARNED
        found.update(np.flatnonzero(np.bincount(ids)).tolist())
    return sorted(found & wanted)
