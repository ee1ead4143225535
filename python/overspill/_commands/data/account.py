"""Tells the user what was made of the data, before any time is spent on it."""

from __future__ import annotations

from typing import Any

import numpy as np

from overspill._commands.data.sequences import Sequences, Whole
from overspill._commands.data.tokens import NOT_LEARNED, Tokens
from overspill._support.terminal import printable

_SHOWN_TOKENS = 4096
_SHOWN_STRETCHES = 8
_SHOWN_CHARACTERS = 400


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def describe(title: str, sequences: Sequences, tokenizer: Any) -> list[str]:
    corpus = sequences.corpus
    layouts = " and ".join(f"{_rows(n)} of {name}" for name, n in corpus.summary.layouts.items())
    unit = "tokens" if tokenizer else "bytes, for want of a tokenizer"
    how = "whole in" if isinstance(sequences, Whole) else "joined and cut into"
    lines = [
        f"{title} has {layouts}: {sequences.tokens:,} {unit}, with {sequences.learned:,} learned "
        f"tokens, {how} {sequences.count:,} sequence{'s' * (sequences.count != 1)}."
    ]
    if sequences.cut:
        lines.append(
            f"Cut at the end, since they are longer than --seq-len: {_rows(sequences.cut)}."
        )
    if sequences.left_out:
        lines.append(f"Left out, with nothing to learn in --seq-len: {_rows(sequences.left_out)}.")
    lines += [f"{n:,} of the rows {remark}." for remark, n in corpus.summary.remarks.items()]
    return lines + corpus.source.notes()


def overlap(trained: Sequences, held_out: Sequences) -> list[str]:
    sources = trained.corpus.source, held_out.corpus.source
    if any(source.dataset is not None for source in sources):  # Slices of a split share its files.
        return []
    first, second = ({file.resolve() for file in source.files} for source in sources)
    return [
        f"'{file}' is in --data too, so its loss is not held out. Move it out of --data."
        for file in sorted(first & second)[:1]
    ]


def example(sequences: Sequences, tokenizer: Any) -> str:
    if isinstance(sequences, Whole):
        tokens = sequences.row(0)
    else:
        lengths = sequences.corpus.rows["length"][:_SHOWN_TOKENS]
        tokens = sequences.corpus.read(0, min(int(lengths[np.argmax(lengths > 0)]), _SHOWN_TOKENS))
    stretches = np.split(tokens, 1 + np.flatnonzero(np.diff(tokens < NOT_LEARNED)))
    shown = [_shown(stretch, tokenizer) for stretch in stretches[:_SHOWN_STRETCHES] if len(stretch)]
    more = " ..." * (len(stretches) > _SHOWN_STRETCHES)
    return f"An example, with what is learned in [[ ]]:\n  {''.join(shown)}{more}"


def _shown(tokens: Tokens, tokenizer: Any) -> str:
    ids = (tokens % NOT_LEARNED).tolist()
    text = (
        tokenizer.decode(ids) if tokenizer else bytes(i % 256 for i in ids).decode(errors="replace")
    )
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
    text = printable(text, keep="")
    return f"[[{text}]]" if tokens[0] < NOT_LEARNED else text
