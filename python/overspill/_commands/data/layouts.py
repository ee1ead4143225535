"""Says what a row means: a chat, a completion, a text, or ready tokens.

To add a layout, write a function that reads it and list that function in `LAYOUTS`. Its columns go
into `columns.NAMES`, as does another name for a column that is read already.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill._commands.data.columns import (
    CHOICES,
    NAMES,
    Columns,
    Fields,
    best_of,
    first_of,
    lowered,
    parsed,
    string,
)
from overspill._commands.data.messages import (
    ONLY_TEXT,
    has_media,
    is_learned,
    messages_in_a_cell,
    read_messages,
)
from overspill._integrations.chats import reasoning
from overspill._integrations.chats.chat import Chat, Message, RowError, paragraphs

#: The label of a token that has no loss.
IGNORED = -100

NO_TEMPLATE = 'are learned whole, as "text", since the model has no chat template'

#: In order of preference. Alpaca's "input" is a question only in a row that has none of these.
_QUESTIONS = ("instruction", "prompt", *NAMES["question"][1:])
#: A text quotes another if it contains this many characters of the other's start.
_QUOTED = 64
#: Some data sets have one of these settings in a column named "reasoning".
_SETTINGS = ("", "on", "off", "true", "false", "none", "low", "medium", "high")
_USUAL = Columns()


@dataclass
class Text:
    """A whole text, or a piece of a text file. Only the first piece gets BOS, and the last EOS."""

    text: str
    first: bool = True
    last: bool = True


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Ready:
    ids: NDArray[np.int64]
    learned: NDArray[np.bool_]


Document = Text | Chat | Completion | Ready


def ready_tokens(fields: Fields) -> Ready | None:
    def numbers(key: str, default: Any = None) -> NDArray[np.int64]:
        if fields.get(key, "") == "":
            return np.broadcast_to(default, ids.shape)
        values = parsed(fields[key], f'"{key}"', list)
        if not set(map(type, values)) <= {int, bool} or max(map(abs, values), default=0) >> 31:
            raise RowError(f'"{key}" must be a flat list of whole numbers, each below 2^31.')
        if default is not None and len(values) != len(ids):
            raise RowError(f'"{key}" has {len(values)} numbers, and "input_ids" has {len(ids)}.')
        return np.array(values, np.int64)

    if not first_of(fields, "input_ids"):
        return None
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


def _conversation(fields: Fields) -> Chat | None:
    key = first_of(fields, *NAMES["messages"])
    # As in TRL, a completion that lists messages wins over the chat that it was split from.
    if not key or (isinstance(fields.get("completion"), list) and _pair_names(fields)):
        return None
    messages, answer = read_messages(fields[key], key), first_of(fields, *NAMES["answer"])
    if answer and messages and messages[-1]["role"] == "user":
        messages += _answer(fields, answer)
    return _chat(fields, _with_context(fields, messages))


def _prompt_and_completion(fields: Fields) -> Chat | Completion | None:
    if not (names := _pair_names(fields)) or names[0] != "prompt":
        return None
    fields = fields | {key: messages_in_a_cell(fields[key]) for key in names}
    if any(isinstance(fields[key], list) for key in names) or first_of(fields, "history"):
        return _exchange(fields, *names)
    prompt, completion = (string(fields, key) for key in names)
    before = _texts(fields, "system", prompt) + _texts(fields, "context", prompt)
    return Completion(paragraphs(*before, *_rivals(fields, *names, prompt), prompt), completion)


def _question_and_answer(fields: Fields) -> Chat | None:
    if not (names := _pair_names(fields)):
        return None
    question, answer = names
    return _exchange(fields | {question: messages_in_a_cell(fields[question])}, question, answer)


def _text(fields: Fields) -> Text | None:
    return Text(fields["text"]) if isinstance(fields.get("text"), str) else None


#: By the name that the user is told. Each function returns None for a row of another layout, and
#: the first that does not decides. So labels and replies win over the text that they were made of.
LAYOUTS: dict[str, Callable[[Fields], Document | None]] = {
    "input_ids": ready_tokens,
    "messages": _conversation,
    "prompt and completion": _prompt_and_completion,
    "question and answer": _question_and_answer,
    "text": _text,
}


def document_of(
    row: object, columns: Columns = _USUAL, *, has_template: bool = True
) -> tuple[Document, str, set[str]]:
    """Returns the row's meaning, the name of its layout, and remarks for the user."""
    if isinstance(row, Text):
        return row, "text", set()
    fields = columns.fields({"messages": row} if isinstance(row, list) else row)
    require_supervised(fields)
    if has_media(fields):
        raise RowError(f"{ONLY_TEXT} To train without them, add '--columns images='.")
    for layout, read in LAYOUTS.items():
        if (document := read(fields)) is None:
            continue
        if isinstance(document, Chat) and not has_template and _has_text(fields):
            return Text(fields["text"]), "text", {NO_TEMPLATE}
        return document, layout, _unread_answer(fields, document, layout)
    if "text" in fields:
        raise RowError('"text" must be one string. With pandas\' to_json, pass orient="records".')
    found = f" It has: {', '.join(names[:8])}." if (names := list(lowered(row))) else ""
    raise RowError(
        'a row needs "text", "messages", "question" and "answer", "prompt" and "completion", or '
        f'"input_ids".{found} Name the columns to read, as in --columns question=NAME answer=NAME.'
    )


def require_supervised(fields: Fields) -> None:
    """Refuses data for learning preferences, which includes replies that must not be learned."""
    # Beside a text, a label of 0 is a class and not a rejection.
    rejections = ("false",) if fields.get("text") else ("false", "0", "0.0")
    for key in NAMES["label"]:
        if str(fields.get(key)).strip().lower() in rejections:
            raise RowError(
                f'the row has "{key}": false, so it is an example of what not to say. Remove such '
                "rows, or use TRL's KTOTrainer."
            )
    if any(map(fields.get, NAMES["preferences"])):
        raise RowError(
            'the row has "chosen" or "rejected", which are for learning preferences. Keep only '
            "the reply to learn, or use TRL's DPOTrainer."
        )


def _unread_answer(fields: Fields, document: Document, layout: str) -> set[str]:
    """Gives a remark if the row has an answer that its layout leaves out."""
    answer = first_of(fields, *NAMES["answer"])
    if answer and layout == "text":
        return {f'are learned whole, as "text". To learn their "{answer}", give --columns'}
    if answer and isinstance(document, Chat) and layout == "messages":
        value = fields[answer]
        if isinstance(value, str) and not _quotes(document.messages[-1]["content"], value):
            return {f'are learned as "messages". To learn their "{answer}", give --columns'}
    return set()


def _has_text(fields: Fields) -> bool:
    return isinstance(fields.get("text"), str) and fields["text"] != ""


def _pair_names(fields: Fields) -> tuple[str, str] | None:
    """Finds the columns of the question and its answer. If one is empty, a text wins over them."""
    question, answer = best_of(fields, *_QUESTIONS, "input"), best_of(fields, *NAMES["answer"])
    if answer == "completion" and first_of(fields, "prompt"):
        question = "prompt"
    if question and answer and not (_has_text(fields) and "" in (fields[question], fields[answer])):
        return question, answer
    return None


def _exchange(fields: Fields, question: str, answer: str) -> Chat:
    """Makes a chat of a question and its answer. Each is a text or a list of messages."""
    asked, reply = _messages(fields, question, "user"), _answer(fields, answer)
    said, others = _said(asked), {key: v for key, v in fields.items() if key != question}
    rivals = _rivals(fields, question, answer, said)
    is_listed = any(isinstance(fields[key], list) for key in (question, answer))
    if is_listed or question == "prompt":
        asked = _with_context(others, asked, rivals)
    else:  # As in Alpaca, the context follows the question.
        choices = _lettered_choices(fields, reply[0]["content"])
        asked[0]["content"] = paragraphs(said, *_texts(others, "context"), *rivals, choices)
        if not reply[0]["content"].strip():  # A blank cell would teach the model to say nothing.
            reply[0]["weight"] = 0
    before = history(fields) + asked
    return _chat(fields, before + reply, len(before) if is_listed else 0)


def _messages(fields: Fields, key: str, role: str) -> list[Message]:
    """Reads a column that is a list of messages, or the text of one message from `role`."""
    if isinstance(fields[key], list):
        return read_messages(fields[key], key)
    return [{"role": role, "content": string(fields, key)}]


def _answer(fields: Fields, key: str) -> list[Message]:
    """Its last message gets the reasoning that the row has in a column of its own."""
    messages = _messages(fields, key, "assistant")
    texts = (text for text in map(fields.get, NAMES["reasoning"]) if isinstance(text, str))
    text = next((text for text in texts if text.strip().lower() not in _SETTINGS), "")
    for last in messages[-1:]:
        if text and not reasoning.split(last)[0] and not _quotes(last["content"], text):
            last["reasoning_content"] = text
    return messages


def _rivals(fields: Fields, question: str, answer: str, said: str) -> list[str]:
    """Other questions and a text are context, unless they are only another rendering of `said`."""
    if (question, answer) == ("prompt", "completion"):  # TRL reads only these two.
        return []
    texts = (fields.get(key) for key in (*_QUESTIONS, "text") if key != question)
    return [t for t in texts if isinstance(t, str) and not (_quotes(t, said) or _quotes(said, t))]


def _lettered_choices(fields: Fields, answer: str) -> str:
    """Lists the columns A, B and so on if the answer names a letter, as in MMLU and C-Eval."""
    letters = [letter for letter in NAMES["lettered_choices"] if first_of(fields, letter)]
    if len(letters) < 2 or not re.search(r"\b[A-E]+\b", answer):
        return ""
    return "\n".join(f"{letter.upper()}. {string(fields, letter)}" for letter in letters)


def _quotes(text: str, other: str) -> bool:
    return " ".join(other.split())[:_QUOTED] in " ".join(text.split())


def _said(messages: Iterable[Message]) -> str:
    return paragraphs(*(message["content"] for message in messages))


def _texts(fields: Fields, role: str, unless_in: str = "") -> list[str]:
    """Gives the texts of all columns in a role, without those that `unless_in` quotes.

    `Dataset.map` keeps the columns that a prompt was made of, so the prompt may have them already.
    """
    texts: list[str] = []
    for name in NAMES[role]:
        if (value := fields.get(name)) not in ([], {}, None):
            is_listed = isinstance(value, list) and name not in CHOICES
            texts += [string({name: each}, name) for each in (value if is_listed else [value])]
    return [text for text in dict.fromkeys(texts) if not _quotes(unless_in, text)]


def _with_context(
    fields: Fields, messages: list[Message], more: Iterable[str] = ()
) -> list[Message]:
    """Puts the row's context, and `more`, in front of the user's first message."""
    # A reply that quotes the context still depends on it.
    asked = _said(message for message in messages if message["role"] != "assistant")
    if not (context := [*_texts(fields, "context", asked), *more]):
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
    """Adds the row's system message. The first `context` messages are not learned."""
    if not any(message["role"] == "assistant" for message in messages[context:]):
        raise RowError('no message has the role "assistant", so nothing is learned.')
    learned = [is_learned(m) and number >= context for number, m in enumerate(messages)]
    if system := _texts(fields, "system", _said(m for m in messages if m["role"] == "system")):
        if messages[0]["role"] != "system":
            messages, learned = [{"role": "system", "content": ""}, *messages], [False, *learned]
        messages[0]["content"] = paragraphs(*system, messages[0]["content"])
    return chat_of(fields, messages, learned)


def chat_of(fields: Fields, messages: list[Message], learned: list[bool]) -> Chat:
    """Adds the row's tools, and its variables for the template."""
    tools = parsed(fields.get("tools") or fields.get("functions") or [], '"tools"', list)
    tools = [parsed(tool, 'each of "tools"', dict) for tool in tools]
    tools = [{"type": "function", "function": t} if "name" in t else t for t in tools]
    options = parsed(fields.get("chat_template_kwargs") or {}, '"chat_template_kwargs"', dict)
    return Chat(messages, learned, tools or None, options)
