"""What a row means, in each of the layouts that data sets have."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill._commands.data.columns import CHOICES, NAMES, Columns, lowered
from overspill._commands.data.messages import (
    ONLY_TEXT,
    has_media,
    is_learned,
    parsed,
    read_messages,
    turns_in_a_cell,
)
from overspill._core import ConfigError
from overspill._integrations.chats import reasoning
from overspill._integrations.chats.chat import Chat, Message, RowError, paragraphs

Fields = dict[str, Any]

#: The label of a token that has no loss.
IGNORED = -100

_QUESTIONS = ("instruction", "prompt", *NAMES["question"][1:], "input")
#: A text quotes another if it has this much of the other's start.
_QUOTED = 64
#: Some data sets have one of these settings in a column named "reasoning".
_SETTINGS = ("", "on", "off", "true", "false", "none", "low", "medium", "high")
_USUAL = Columns()

NO_TEMPLATE = 'are learned whole, as "text", since the model has no chat template'


@dataclass
class Text:
    """A document, or a piece of a text file."""

    text: str
    first: bool = True
    last: bool = True
    is_row: bool = True


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Ready:
    ids: NDArray[np.int64]
    learned: NDArray[np.bool_]


Document = Text | Chat | Completion | Ready


def too_long(where: str) -> ConfigError:
    return ConfigError(f"{where}: the row has over 64 M characters. Split it, or save it as .txt.")


def first_of(fields: Fields, *names: str) -> str | None:
    """In a CSV file of several layouts, every row has every column. So empty ones do not count."""
    return next((name for name in names if fields.get(name, "") != ""), None)


def document_of(
    row: object, columns: Columns = _USUAL, *, has_template: bool = True
) -> tuple[Document, str, set[str]]:
    """The row's meaning, the name of its layout, and remarks that the user should hear."""
    if isinstance(row, Text):
        return row, "text", set()
    fields = columns.fields({"messages": row} if isinstance(row, list) else row)
    require_supervised(fields)
    if has_media(fields):
        raise RowError(f"{ONLY_TEXT} To train without them, add '--columns images='.")
    if first_of(fields, "input_ids"):
        return ready(fields), "input_ids", set()
    text = fields.get("text")
    has_text = isinstance(text, str) and text != ""
    answer = best_of(fields, *NAMES["answer"])
    question = best_of(fields, *_QUESTIONS)
    if first_of(fields, "prompt") and answer == "completion":
        question = "prompt"
    key = first_of(fields, *NAMES["messages"])
    document: Document
    if key and not (question and isinstance(fields.get("completion"), list)):
        document, layout = _conversation(fields, key), "messages"
    elif question and answer and not (has_text and "" in (fields[question], fields[answer])):
        document = _pair(fields, question, answer)
        layout = "prompt and completion" if question == "prompt" else "question and answer"
    elif isinstance(text, str):
        document, layout = Text(text), "text"
    else:
        raise _no_layout(row, fields)
    if isinstance(document, Chat) and has_text and not has_template:
        return Text(str(text)), "text", {NO_TEMPLATE}
    return document, layout, _unread_answer(fields, document, layout)


def best_of(fields: Fields, *names: str) -> str | None:
    return first_of(fields, *names) or next((name for name in names if name in fields), None)


def _no_layout(row: object, fields: Fields) -> RowError:
    if "text" in fields:
        return RowError('"text" must be one string. With pandas\' to_json, pass orient="records".')
    names = list(lowered(row))
    found = f" It has: {', '.join(names[:8])}." if names else ""
    return RowError(
        'a row needs "text", "messages", "question" and "answer", "prompt" and "completion", or '
        f'"input_ids".{found} Name the columns to read, as in --columns question=NAME answer=NAME.'
    )


def _unread_answer(fields: Fields, document: Document, layout: str) -> set[str]:
    answer = first_of(fields, *NAMES["answer"])
    if answer and layout == "text":
        return {f'are learned whole, as "text". To learn their "{answer}", give --columns'}
    if answer and isinstance(document, Chat) and layout == "messages":
        value = fields[answer]
        if isinstance(value, str) and not _quotes(document.messages[-1]["content"], value):
            return {f'are learned as "messages". To learn their "{answer}", give --columns'}
    return set()


def require_supervised(fields: Fields) -> None:
    # Text with a label of 0 is a document from a data set for classifying.
    rejections = ("false",) if fields.get("text") else ("false", "0", "0.0")
    for key in NAMES["label"]:
        if str(fields.get(key)).strip().lower() in rejections:
            raise RowError(
                f'the row has "{key}": false, so it is an example of what not to say. Remove such '
                "rows, or use TRL's KTOTrainer."
            )
    if fields.get("chosen") or fields.get("rejected"):
        raise RowError(
            'the row has "chosen" or "rejected", which are for learning preferences. Keep only '
            "the reply to learn, or use TRL's DPOTrainer."
        )


def string(fields: Fields, key: str) -> str:
    value = fields.get(key, "")
    if type(value) in (int, float):  # A spreadsheet's answer of 42.
        return str(value)
    if not isinstance(value, str):
        raise RowError(
            f'"{key}" must be text. Change it, or choose the columns: --columns {key}= drops it.'
        )
    return value


def _quotes(text: str, other: str) -> bool:
    return " ".join(other.split())[:_QUOTED] in " ".join(text.split())


def _texts(fields: Fields, role: str, unless_in: str = "") -> list[str]:
    """`Dataset.map` keeps the columns that a prompt was made of, so it may have them already."""
    texts: list[str] = []
    for name in NAMES[role]:
        value = "" if fields.get(name) in ([], {}, None) else fields[name]
        is_listed = isinstance(value, list) and name not in CHOICES
        texts += [string({name: each}, name) for each in (value if is_listed else [value])]
    return [text for text in dict.fromkeys(texts) if not _quotes(unless_in, text)]


def _messages(fields: Fields, key: str, role: str | None = None) -> list[Message]:
    """With `role`, the column may also be the text of one message."""
    if role and not isinstance(fields[key], list):
        return [{"role": role, "content": string(fields, key)}]
    return read_messages(fields[key], key)


def _answer(fields: Fields, key: str) -> list[Message]:
    """Its last message gets the reasoning that the row has in a column of its own."""
    messages = _messages(fields, key, "assistant")
    texts = (text for text in map(fields.get, NAMES["reasoning"]) if isinstance(text, str))
    text = next((text for text in texts if text.strip().lower() not in _SETTINGS), "")
    for last in messages[-1:]:
        if text and not reasoning.split(last)[0] and not _quotes(last["content"], text):
            last["reasoning_content"] = text
    return messages


def _lettered_choices(fields: Fields, answer: str) -> str:
    """The columns A, B and so on, if the answer names a letter, as in MMLU and C-Eval."""
    letters = [letter for letter in NAMES["lettered_choices"] if first_of(fields, letter)]
    if len(letters) < 2 or not re.search(r"\b[A-E]+\b", answer):
        return ""
    return "\n".join(f"{letter.upper()}. {string(fields, letter)}" for letter in letters)


def _conversation(fields: Fields, key: str) -> Chat:
    messages, answer = _messages(fields, key), first_of(fields, *NAMES["answer"])
    if answer and messages and messages[-1]["role"] == "user":
        messages += _answer(fields, answer)
    return _chat(fields, _with_context(fields, messages))


def _pair(fields: Fields, question: str, answer: str) -> Chat | Completion:
    fields = fields | {question: turns_in_a_cell(fields[question])}
    if question == "prompt":
        fields[answer] = turns_in_a_cell(fields[answer])
    asked, reply = _messages(fields, question, "user"), _answer(fields, answer)
    said, others = _said(asked), {key: v for key, v in fields.items() if key != question}
    # Another question, or a text, is either a rendering of this one or more of what is asked.
    rivals = () if (question, answer) == ("prompt", "completion") else (*_QUESTIONS[:-1], "text")
    more = [text for key in rivals if isinstance(text := others.get(key), str)]
    more = [text for text in more if not (_quotes(text, said) or _quotes(said, text))]
    is_listed = any(isinstance(fields[key], list) for key in (question, answer))
    if question != "prompt" and not is_listed:
        choices = _lettered_choices(fields, reply[0]["content"])
        asked[0]["content"] = paragraphs(said, *_texts(others, "context"), *more, choices)
        if not reply[0]["content"].strip():  # A blank cell would teach the model to say nothing.
            reply[0]["weight"] = 0
    elif is_listed or first_of(fields, "history"):
        asked = _with_context(others, asked, more)
    else:
        before = _texts(fields, "system", said) + _texts(fields, "context", said) + more
        return Completion(paragraphs(*before, said), reply[0]["content"])
    earlier = history(fields)
    return _chat(fields, earlier + asked + reply, len(earlier + asked) if is_listed else 0)


def _said(messages: list[Message], role: str | None = None) -> str:
    return paragraphs(*(m["content"] for m in messages if role in (None, m["role"])))


def _asked(messages: list[Message]) -> str:
    """Without the replies, which may quote what they depend on."""
    return _said([message for message in messages if message["role"] != "assistant"])


def _with_context(
    fields: Fields, messages: list[Message], more: Iterable[str] = ()
) -> list[Message]:
    """It goes in front of the user's first message."""
    has_context = first_of(fields, *NAMES["context"])  # Most rows need not join their messages.
    context = [*(_texts(fields, "context", _asked(messages)) if has_context else ()), *more]
    if not context:
        return messages
    first = next((message for message in messages if message["role"] == "user"), None)
    if first is None:
        return [{"role": "user", "content": paragraphs(*context)}, *messages]
    first["content"] = paragraphs(*context, first["content"])
    return messages


def history(fields: Fields) -> list[Message]:
    pairs = parsed(fields.get("history") or [], '"history"', list)
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise RowError('each of "history" must be a question and its answer.')
    return [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _chat(fields: Fields, messages: list[Message], context: int = 0) -> Chat:
    """The first `context` messages are not learned."""
    if not any(message["role"] == "assistant" for message in messages[context:]):
        raise RowError('no message has the role "assistant", so nothing is learned.')
    learned = [is_learned(m) and number >= context for number, m in enumerate(messages)]
    if system := _texts(fields, "system", _said(messages, "system")):
        if messages[0]["role"] != "system":
            messages, learned = [{"role": "system", "content": ""}, *messages], [False, *learned]
        messages[0]["content"] = paragraphs(*system, messages[0]["content"])
    return chat_of(fields, messages, learned)


def chat_of(fields: Fields, messages: list[Message], learned: list[bool]) -> Chat:
    """With the row's tools, and its variables for the template."""
    tools = parsed(fields.get("tools") or fields.get("functions") or [], '"tools"', list)
    tools = [parsed(tool, 'each of "tools"', dict) for tool in tools]
    tools = [{"type": "function", "function": t} if "name" in t else t for t in tools]
    options = parsed(fields.get("chat_template_kwargs") or {}, '"chat_template_kwargs"', dict)
    return Chat(messages, learned, tools or None, options)


def ready(fields: Fields) -> Ready:
    def numbers(key: str, default: Any = None) -> NDArray[np.int64]:
        if fields.get(key, "") == "":
            return np.broadcast_to(default, ids.shape)
        values = parsed(fields[key], f'"{key}"', list)
        if not set(map(type, values)) <= {int, bool} or max(map(abs, values), default=0) >> 31:
            raise RowError(f'"{key}" must be a flat list of whole numbers, each below 2^31.')
        if default is not None and len(values) != len(ids):
            raise RowError(f'"{key}" has {len(values)} numbers, and "input_ids" has {len(ids)}.')
        return np.array(values, np.int64)

    ids = numbers("input_ids")
    labels, real = numbers("labels", ids), numbers("attention_mask", 1) != 0
    if (ids < 0).any():
        raise RowError('"input_ids" has a negative number. Only "labels" may hold -100.')
    if ((labels != ids) & (labels != IGNORED) & real).any():
        raise RowError(
            'each of "labels" must be -100 or the token in its place. Do not shift them.'
        )
    learned = np.all([labels != IGNORED, *(numbers(key, 1) for key in NAMES["masks"])], axis=0)
    return Ready(ids[real], learned[real])
