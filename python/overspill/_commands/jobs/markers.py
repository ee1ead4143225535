"""Finds the markers in a run's data that its base has never learned.

Their rows in the embedding and the head are zero or all alike. No adapter in the blocks can then
tell one from another, so the model could never learn to end its turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from overspill._commands.data.tokens import NOT_LEARNED
from overspill._integrations.models import adapters
from overspill._library.api.weights import realise

if TYPE_CHECKING:  # `plan` reads no data.
    from overspill._commands.data.corpus import Corpus

#: A row is untrained below this share of the usual norm, or above this cosine with another.
#: SmolLM2's chat markers have over 0.999 in its base, and 0.993 after it has been tuned.
_TINY, _ALIKE = 0.05, 0.995
#: How many ordinary rows give the usual norm, and how many unused rows are compared.
_SAMPLE = 256
_TOKENS_AT_ONCE = 1 << 22
_SHOWN = 5


class ToTrain(NamedTuple):
    #: PEFT's `trainable_token_indices`.
    rows: dict[str, list[int]]
    #: The weights of tables in which PEFT cannot train single rows.
    whole: list[Tensor]


def markers_to_train(model: Any, tokenizer: Any, corpus: Corpus, targets: Sequence[str]) -> ToTrain:
    """A table is the embedding or the head. One that gets an adapter needs nothing more."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules() if module in ends}
    adapted = {t for t, name in names.items() if any(f".{name}".endswith(f".{e}") for e in targets)}
    tables = [table for table in ends if table in names and _is_table(table)]
    by_rows = {t for t in tables if t not in adapted and _peft_can_wrap(model, names[t])}
    if len(tables) == 2 and tables[0].weight is tables[1].weight:
        by_rows = by_rows if len(by_rows) == 2 and _peft_follows_tie(model, tables[0]) else set()
        tables = [] if tables[1] in adapted else tables[:1]
    else:
        tables = [table for table in tables if table not in adapted]
    untrained = {table: _untrained(table.weight, tokenizer) for table in tables}
    read, learned = _tokens_in(corpus) if any(untrained.values()) else (set(), set())
    wanted = {t: sorted((read if t is ends[0] else learned) & set(u)) for t, u in untrained.items()}
    return ToTrain(
        {names[table]: rows for table, rows in wanted.items() if rows and table in by_rows},
        [table.weight for table, rows in wanted.items() if rows and table not in by_rows],
    )


def note_on_markers(model: Any, tokenizer: Any) -> list[str]:
    if not (config := getattr(model, "peft_config", {}).get("default")):
        return []
    own, found = adapters.adapters_parameters(model), []
    if numbers := sorted(set(itertools.chain(*(config.trainable_token_indices or {}).values()))):
        shown = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(numbers[:_SHOWN])))
        more = f" and {len(numbers) - _SHOWN} more" * (len(numbers) > _SHOWN)
        found.append(f"the embeddings of {shown}{more}")
    trained = (n for n, p in model.named_parameters() if p.requires_grad and id(p) not in own)
    found += [f"all of '{adapters.path_in_base(name)}'" for name in trained]
    return [
        f"The data has markers that are untrained in the base, so the adapter also holds "
        f"{' and '.join(found)}. For a server that takes only LoRA's matrices, export with --merge."
    ] * bool(found)


def _is_table(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.dim() == 2 and weight.is_floating_point()


def _peft_can_wrap(model: nn.Module, name: str) -> bool:
    """PEFT wraps all modules with this suffix, and supports no custom forward except a scale."""
    table, *others = (module for path, module in model.named_modules() if path.endswith(name))
    plain = type(table).forward in (nn.Embedding.forward, nn.Linear.forward)
    return not others and (plain or hasattr(table, "embed_scale"))


def _peft_follows_tie(model: Any, embedding: nn.Module) -> bool:
    uses = sum(p is embedding.weight for _, p in model.named_parameters(remove_duplicate=False))
    is_declared = model._tied_weights_keys and getattr(model.config, "tie_word_embeddings", False)
    return uses == 2 and bool(is_declared)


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
    """Reads only these rows from the model's files, with one read for adjacent rows."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    parts = (weight.detach()[run[0] : run[-1] + 1].clone() for run in runs)
    return torch.cat([realise(part).float().cpu() for part in parts])


def _tokens_in(corpus: Corpus) -> tuple[set[int], set[int]]:
    """The tokens that the model reads, and those that it learns to predict."""
    read: set[int] = set()
    learned: set[int] = set()
    total = corpus.summary.tokens
    for first in range(0, total, _TOKENS_AT_ONCE):
        tokens = corpus.read(first, min(_TOKENS_AT_ONCE, total - first))
        for found, ids in ((read, tokens % NOT_LEARNED), (learned, tokens[tokens < NOT_LEARNED])):
            found.update(np.flatnonzero(np.bincount(ids)).tolist())
    return read, learned
