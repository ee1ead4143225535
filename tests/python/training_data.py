"""Rows, and what `overspill train` makes of them."""

import importlib.util
import json
from pathlib import Path

import tokenizers
import transformers

from overspill._commands.data.batching import Reading
from overspill._commands.data.columns import Columns
from overspill._commands.data.corpus import Corpus
from overspill._commands.data.sources import open_source
from overspill._commands.data.tokens import NOT_LEARNED


def corpus_of(path, tokenizer, vocabulary=1 << 20, columns="", today="2026-01-02"):
    reading = Reading(tokenizer, vocabulary, today, Columns(columns.split()))
    return Corpus(open_source(path, ("train",)), reading, path.parent / ".tokens")


def stored(corpus):
    return corpus.read(0, corpus.summary.tokens)


def learned_text(corpus, tokenizer):
    tokens = stored(corpus)
    return tokenizer.decode(tokens[tokens < NOT_LEARNED].tolist())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(*turns, **more):
    """Turns alternate between the user and the assistant, unless one names its role."""
    messages = [
        {"role": ("user", "assistant")[number % 2]}
        | (turn if isinstance(turn, dict) else {"content": turn})
        for number, turn in enumerate(turns)
    ]
    return {"messages": messages, **more}


def chats(count):
    """Of many lengths, some with two replies."""
    return [
        chat(f"What is {n} times {n}?", f"{n * n}." * (1 + n % 4), *["Sure?", "Yes."] * (n % 2))
        for n in range(count)
    ]


def trl_templates():
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {file.stem: file.read_text() for file in sorted(folder.glob("*.jinja"))}


def trained_tokenizer(text, kind="bytes"):
    """With merges. A tokenizer of the kind `spaces` sees the whole text as one word."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    if kind == "bytes":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = ["<unk>", "<s>", "</s>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=special)
    backend.train_from_iterator([text], trainer)
    if kind == "spaces":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
