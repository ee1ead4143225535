"""Reads data as release 0.1.0 did, for the runs that it saved.

Such a run's position counts sequences of those tokens, and its checkpoint has their checksum, mask
included. So the tokens stay as they were, and the old mask is computed only to check the data.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from overspill._data.replies import Replies
from overspill._data.rows import (
    Chat,
    Message,
    RowError,
    Text,
    content_of,
    is_learned,
    lowered,
    require_supervised,
)
from overspill._data.template import Span
from overspill._data.tokens import Encoder, Tokens

SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json")

CORRECTED = "learn other tokens from here on, since release 0.1.0's mask has been corrected"
NOT_CORRECTED = "keep release 0.1.0's mask, which may be wrong: a new run would refuse them"


class OldEncoder:
    def __init__(self, tokenizer: Any, today: str) -> None:
        self._tokenizer = tokenizer
        self._encoder = Encoder(tokenizer, today)
        self._replies = Replies(tokenizer, today, adapts=False)

    def encode(self, row: object) -> tuple[Tokens, Tokens, str, set[str]]:
        """The tokens with today's mask and with the old one, the layout, and remarks."""
        fields = lowered(row)
        if fields.get("messages") is None:
            if not isinstance(row, Text) and not isinstance(fields.get("text"), str):
                raise RowError('this run began with rows of "text" or "messages". Give the same.')
            document = row if isinstance(row, Text) else Text(fields["text"])
            [(tokens, _)] = self._encoder.encode([document])
            return tokens, tokens, "text", set()
        messages = [_message(turn) for turn in fields["messages"]]
        text = self._replies.render(Chat(messages, []))
        old = self._encoder.with_spans(text, self._old_spans(messages, text), special=False)
        try:
            require_supervised(fields)
            spans = self._replies.find(Chat(messages, list(map(is_learned, messages)))).learned
        except RowError:
            return old, old, "messages", {NOT_CORRECTED}
        new = self._encoder.with_spans(text, spans, special=False)
        return new, old, "messages", set() if np.array_equal(new, old) else {CORRECTED}

    def _old_spans(self, messages: list[Message], whole: str) -> list[Span]:
        learned, done = np.zeros(len(whole) + 2, np.int8), 0
        for turn, message in enumerate(messages):
            content, is_reply = message["content"].strip(), message["role"] == "assistant"
            start = whole.find(content, done)
            end = start + len(content) + 1
            if is_reply and turn > 0:
                before = self._replies.render(Chat(messages[:turn], []), prompt=True)
                through = self._replies.render(Chat(messages[: turn + 1], []))
                if whole.startswith(through) and through.startswith(before):
                    start, end = len(before), len(through)
            if is_reply:
                learned[start:end] = 1
            done = max(done, end - 1 if start >= 0 else 0)
        edges = np.flatnonzero(np.diff(learned, prepend=0)).tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))


def _message(turn: object) -> Message:
    message = lowered(turn)
    role, content = message.get("role"), content_of(message)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise RowError('each of "messages" needs a "role" and a "content" of text.')
    return message | {"role": role.strip().lower(), "content": content}
