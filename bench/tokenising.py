"""How fast `overspill train` reads and tokenises, beside the tokenizer's own batched call.

Overspill reads a JSON Lines file, finds the learned tokens, and stores them. The tokenizer gets
batches of 1,000 rows from memory. A chat has four turns, and Overspill renders it twice to find its
replies. One long row runs on one core, and the tokenizer sees it in windows.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from harness import alternate, header, ratio, row, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEGABYTES = 12
BATCH = 1000


def _paragraphs() -> Iterator[str]:
    return itertools.cycle(re.findall(r"(?s).{400}\S*", "\n".join(topics.values())))


def _chat(turns: int, paragraphs: Iterator[str]) -> dict[str, Any]:
    roles = itertools.islice(itertools.cycle(["user", "assistant"]), turns)
    return {"messages": [{"role": role, "content": next(paragraphs)} for role in roles]}


def _write(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def _ours(path: Path, tokenizer: Any) -> tuple[float, int]:
    from overspill._commands.data.batching import Reading
    from overspill._commands.data.corpus import Corpus
    from overspill._commands.data.sources import open_source

    shutil.rmtree(root := path.with_name("tokens"), ignore_errors=True)
    start = time.monotonic()
    corpus = Corpus(open_source(path, ()), Reading(tokenizer, len(tokenizer), "2026-01-01"), root)
    return time.monotonic() - start, corpus.summary.tokens


def _theirs(rows: list[Any], call: Callable[[list[Any]], Any]) -> tuple[float, int]:
    start, tokens = time.monotonic(), 0
    for first in range(0, len(rows), BATCH):
        tokens += sum(map(len, call(rows[first : first + BATCH])["input_ids"]))
    return time.monotonic() - start, tokens


def run(scratch: Path) -> None:
    import transformers

    tokenizer, paragraphs = transformers.AutoTokenizer.from_pretrained(MODEL), _paragraphs()
    chats = [_chat(4, paragraphs) for _ in range(MEGABYTES * 600)]
    turns = [each["messages"] for each in chats]
    rendered = tokenizer.apply_chat_template(turns, tokenize=False)
    plain = ["".join(turn["content"] for turn in each) for each in turns]
    call = functools.partial(tokenizer, verbose=False)
    templated = functools.partial(tokenizer.apply_chat_template, return_dict=True)
    chat_peers = {"chats": (turns, templated), "chats, already rendered": (rendered, call)}
    header("Tokenising, MB/s", "Overspill", "The tokenizer", "Ratio")
    for rows, texts, ends, peers in (
        ([{"text": text} for text in plain], plain, len(plain), {"rows of text": (plain, call)}),
        (chats, rendered, 0, chat_peers),
    ):
        contenders = {name: functools.partial(_theirs, *peer) for name, peer in peers.items()}
        path = _write(scratch / "rows.jsonl", rows)
        contenders["ours"] = functools.partial(_ours, path, tokenizer)
        results = alternate(contenders, 5, warm_up=False)
        ours, size = results.pop("ours"), sum(map(len, texts))
        for name, theirs in results.items():
            if ours[0][1] != theirs[0][1] + ends:
                raise RuntimeError(f"{name}: {ours[0][1]} tokens, and the peer has {theirs[0][1]}")
            rates = [[size / seconds for seconds, _ in each] for each in (ours, theirs)]
            row(name, *(spread(each, 1e6) for each in rates), ratio(*rates))

    header("One row", "Seconds", "More memory, MB")
    rows = {f"{count:,} turns": _chat(count, paragraphs) for count in (2000, 20_000)}
    for megabytes in (2, 20):
        rows[f"{megabytes} MB of text"] = {
            "text": "".join(itertools.islice(paragraphs, megabytes * 2470))
        }
    for name, each in rows.items():
        words = [sys.executable, __file__, _write(scratch / "row.jsonl", [each])]
        row(name, *subprocess.check_output(words, text=True).split())


def _measure_one(path: Path) -> None:
    """In a process of its own, for the peak of its memory."""
    import transformers

    from overspill._commands.planning.resident import peak_resident_bytes

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    _ours(_write(path.with_name("first.jsonl"), [_chat(2, _paragraphs())]), tokenizer)
    before = peak_resident_bytes()
    seconds, _ = _ours(path, tokenizer)
    print(f"{seconds:.1f} {(peak_resident_bytes() - before) / 1e6:.0f}")


if __name__ == "__main__":
    _measure_one(Path(sys.argv[1]))
