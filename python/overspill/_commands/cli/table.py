"""Columns of plain text."""

from __future__ import annotations

from collections.abc import Sequence

from overspill._core import format_size


def table(rows: Sequence[Sequence[object]], *, left: int = 1, words_last: bool = False) -> str:
    """The first `left` columns, and the last if it has words, are flush left."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    flush = {*range(left), len(widths) - 1 if words_last else 0}
    return "\n".join(
        "  ".join(
            f"{cell!s:{'<' if i in flush else '>'}{widths[i]}}" for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def size(count: float) -> str:
    return format_size(int(count)) if count else "-"
