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
_SHOWN = 5
_IN_FULL = "Leave --lora-rank out"


def rows_to_train(
    model: Any, tokenizer: Any, corpus: Corpus, targets: list[str]
) -> dict[str, list[int]] | None:
    """PEFT's `trainable_token_indices`. A table that gets an adapter itself needs none."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules() if module in ends}
    adapted = {t for t, name in names.items() if any(f".{name}".endswith(f".{e}") for e in targets)}
    tables = [table for table in ends if table in names and _is_table(table)]
    is_tied = len(tables) == 2 and tables[0].weight is tables[1].weight
    if is_tied:  # PEFT follows a tie itself.
        tables = [] if tables[1] in adapted else tables[:1]
    untrained = {t: _untrained(t.weight, tokenizer) for t in tables if is_tied or t not in adapted}
    read, learned = _tokens_in(corpus) if any(untrained.values()) else (set(), set())
    wanted = {t: sorted((read if t is ends[0] else learned) & set(u)) for t, u in untrained.items()}
    for table in filter(wanted.get, wanted):
        if table in adapted or not _peft_can_wrap(table):
            remedy = f"Add {names[ends[1]]} to --lora-targets" if table in adapted else _IN_FULL
            raise ConfigError(
                f"The data has {tokenizer.convert_ids_to_tokens(wanted[table][0])!r}, which is "
                f"untrained in this model, and PEFT cannot train single rows of '{names[table]}'. "
                f"{remedy}, or start from an instruction-tuned model."
            )
    return {names[table]: rows for table, rows in wanted.items() if rows} or None


def note_on_markers(model: Any, tokenizer: Any) -> list[str]:
    config = getattr(model, "peft_config", {}).get("default")
    rows = getattr(config, "trainable_token_indices", None) or {}
    if not (numbers := sorted(set(itertools.chain(*rows.values())))):
        return []
    shown = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(numbers[:_SHOWN])))
    more = f" and {len(numbers) - _SHOWN} more" * (len(numbers) > _SHOWN)
    return [
        f"The base has not learned {shown}{more}, so the adapter also trains their rows of the "
        "embeddings. For a server that takes only LoRA's matrices, export with --merge."
    ]


def _is_table(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.dim() == 2 and weight.is_floating_point()


def _peft_can_wrap(table: nn.Module) -> bool:
    """PEFT replaces the table's forward by a plain one, which knows only of `embed_scale`."""
    plain = type(table).forward in (nn.Embedding.forward, nn.Linear.forward)
    return plain or hasattr(table, "embed_scale")


def _untrained(weight: Tensor, tokenizer: Any) -> list[int]:
    vocabulary = {} if tokenizer is None else tokenizer.get_added_vocab()
    added = [n for n in sorted(vocabulary.values()) if n < len(weight)]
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


def _tokens_in(corpus: Corpus) -> tuple[set[int], set[int]]:
    """Those that the model reads, and those that it learns to predict."""
    read: set[int] = set()
    learned: set[int] = set()
    total = corpus.summary.tokens
    for first in range(0, total, _TOKENS_AT_ONCE):
        tokens = corpus.read(first, min(_TOKENS_AT_ONCE, total - first))
        for found, ids in ((read, tokens % NOT_LEARNED), (learned, tokens[tokens < NOT_LEARNED])):
            found.update(np.flatnonzero(np.bincount(ids)).tolist())
    return read, learned
