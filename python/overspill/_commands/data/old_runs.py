"""Reads data as releases 0.1.0 and 0.2.0 did. Only the runs that they began use this.

A run's position counts sequences of its tokens, and its checkpoint has their checksum. So such a
run keeps the tokens that it began with, even where a new run would read or refuse a row otherwise.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from overspill._commands.data import layouts
from overspill._commands.data.columns import (
    Fields,
    best_of,
    first_of,
    given,
    lowered,
    parsed,
    string,
)
from overspill._commands.data.formats import Wanted
from overspill._commands.data.layouts import Completion, Document, Text, document_of
from overspill._commands.data.messages import content_of, is_learned, message_of, messages_in_a_cell
from overspill._commands.data.tokens import Encoder, Tokens
from overspill._integrations.chats.chat import Chat, Message, RowError, paragraphs
from overspill._integrations.chats.replies import ChatText, Replies
from overspill._integrations.chats.template import Span

#: The files of a folder that 0.1.0 read.
SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json")
#: The columns that 0.2.0 read.
_COLUMNS = {
    *("text", "messages", "conversations", "system", "tools", "functions", "chat_template_kwargs"),
    *("instruction", "input", "context", "output", "response", "history", "prompt", "completion"),
    *("input_ids", "labels", "attention_mask", "assistant_masks", "completion_mask"),
    *("label", "chosen", "rejected"),
}
WANTED = Wanted(frozenset(_COLUMNS), parses_json=False)

#: Remarks for the user. Each follows "N of the rows".
CORRECTED = "learn other tokens from here on, since release 0.1.0's mask has been corrected"
NOT_CORRECTED = "keep release 0.1.0's mask, which may be wrong: a new run would refuse them"
KEPT = "are read as release 0.2.0 read them, which may be wrong: a new run would not"

#: A row's tokens, those that the checksum is taken of, its layout, and remarks.
_Encoded = tuple[Tokens, Tokens, str, set[str]]


class _PlainEncoder(Encoder):
    """Both releases took the tokenizer's and the template's output as it came."""

    def _find(self, chat: Chat) -> ChatText:
        return self._replies.find_as_printed(chat)

    def _with_a_stop(self, tokens: Tokens, remarks: set[str]) -> tuple[Tokens, set[str]]:
        return tokens, remarks

    def _opened_once(self, tokens: Tokens) -> Tokens:
        return tokens


class Release2:
    """Keeps the tokens of 0.2.0, and remarks on the rows that a new run would read otherwise."""

    def __init__(self, tokenizer: Any, today: str) -> None:
        self._old, self._new = _PlainEncoder(tokenizer, today), Encoder(tokenizer, today)

    def encode(self, row: object) -> _Encoded:
        # Evaluation data that was added since may have rows that 0.2.0 could not read.
        document, layout = _document(row) or document_of(row)[:2]
        [(tokens, remarks)] = self._old.encode([document])
        try:
            is_same = np.array_equal(tokens, self._new.encode([document_of(row)[0]])[0][0])
        except RowError:
            is_same = False
        return tokens, tokens, layout, remarks if is_same else remarks | {KEPT}


def _document(row: object) -> tuple[Document, str] | None:
    fields = {key: value for key, value in given(lowered(row)).items() if key in _COLUMNS}
    layouts.require_supervised(fields)
    if first_of(fields, "messages"):
        return _chat(fields | {"system": ""}, _turns(fields, "messages")), "messages"
    if first_of(fields, "text") and isinstance(fields["text"], str):
        return Text(fields["text"]), "text"
    if ready := layouts.ready_tokens(fields):
        return ready, "input_ids"
    if first_of(fields, "conversations"):
        return _chat(fields, _turns(fields, "conversations")), "messages"
    answer = best_of(fields, "completion", "output", "response")
    question = best_of(fields, "instruction", "prompt")
    if not (answer and question):
        return (Text(""), "text") if fields.get("text") == "" else None
    if question == "instruction":
        asked = paragraphs(*(string(fields, key) for key in (question, "input", "context")))
        last = layouts.history({"history": [[asked, string(fields, answer)]]})
        return _chat(fields, layouts.history(fields) + last), "question and answer"
    fields |= {key: messages_in_a_cell(fields[key]) for key in (question, answer)}
    if not any(isinstance(fields[key], list) for key in (question, answer)):
        prompt = paragraphs(string(fields, "system"), string(fields, question))
        return Completion(prompt, string(fields, answer)), "prompt and completion"
    before, reply = (
        _turns(fields, key)
        if isinstance(fields[key], list)
        else [{"role": role, "content": string(fields, key)}]
        for key, role in ((question, "user"), (answer, "assistant"))
    )
    return _chat(fields, before + reply, len(before)), "prompt and completion"


def _turns(fields: Fields, key: str) -> list[Message]:
    return [message_of(given(lowered(turn)), key) for turn in parsed(fields[key], f'"{key}"', list)]


def _chat(fields: Fields, messages: list[Message], context: int = 0) -> Chat:
    if fields.get("system") and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": string(fields, "system")}, *messages]
        context += 1
    learned = [
        number >= context and m["role"] == "assistant" and m.get("weight") not in (0, "0")
        for number, m in enumerate(messages)
    ]
    return layouts.chat_of(fields, messages, learned)


class Release1:
    """Keeps the tokens of 0.1.0, but corrects their mask. The old mask serves only the checksum.

    That release joined all rows end to end, so a new mask moves no sequence.
    """

    def __init__(self, tokenizer: Any, today: str) -> None:
        self._encoder = _PlainEncoder(tokenizer, today)
        self._replies = Replies(tokenizer, today, adapts=False)

    def encode(self, row: object) -> _Encoded:
        fields = lowered(row)
        if fields.get("messages") is None:
            if not isinstance(row, Text) and not isinstance(fields.get("text"), str):
                raise RowError('this run began with rows of "text" or "messages". Give the same.')
            document = row if isinstance(row, Text) else Text(fields["text"])
            [(tokens, _)] = self._encoder.encode([document])
            return tokens, tokens, "text", set()
        messages = [_message(turn) for turn in fields["messages"]]
        text = self._replies.render(Chat(messages))
        old = self._encoder.with_spans(text, self._old_spans(messages, text), special=False)
        try:
            layouts.require_supervised(fields)
            chat = Chat(messages, list(map(is_learned, messages)))
            spans = self._replies.find_as_printed(chat).learned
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
                before = self._replies.render(Chat(messages[:turn]), prompt=True)
                through = self._replies.render(Chat(messages[: turn + 1]))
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


ENCODERS: dict[str | None, type[Release1 | Release2]] = {"0.1.0": Release1, "0.2.0": Release2}
