"""What a row means, in each of the layouts that data sets have."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill._core import ConfigError

Message = dict[str, Any]

#: The label of a token that has no loss.
IGNORED = -100

#: Every column that is read.
COLUMNS = {
    *("text", "messages", "conversations", "system", "tools", "functions", "chat_template_kwargs"),
    *("instruction", "input", "context", "output", "response", "history", "prompt", "completion"),
    *("input_ids", "labels", "attention_mask", "assistant_masks", "completion_mask"),
    *("label", "chosen", "rejected"),
}

_ANSWERS = ("completion", "output", "response")
#: Where Llama, LangChain and Anthropic put a call's arguments.
_OTHER_ARGUMENTS = ("parameters", "args", "input")

_ROLES = {
    **dict.fromkeys(["human"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}


class RowError(Exception):
    """The cause and the remedy. Whoever catches it knows the file and the line."""


@dataclass
class Text:
    """A document, or a piece of a text file."""

    text: str
    first: bool = True
    last: bool = True
    is_row: bool = True


@dataclass
class Chat:
    messages: list[Message]
    #: For each message, whether it is a reply to learn.
    learned: list[bool]
    tools: list[Any] | None = None
    #: Variables of the chat template.
    options: dict[str, Any] = field(default_factory=dict)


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


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, and without NaN, which is pandas' way to write one."""
    return {key: value for key, value in fields.items() if value is not None and value == value}


def lowered(row: object) -> dict[str, Any]:
    return {key.strip().lower(): v for key, v in row.items()} if isinstance(row, dict) else {}


def document_of(row: object) -> tuple[Document, str]:
    """The row's meaning, and the name of its layout."""
    if isinstance(row, Text):
        return row, "text"
    everything = lowered(row)
    fields = _given(everything)
    require_supervised(fields)

    def has(*names: str) -> str | None:
        return next((name for name in names if fields.get(name, "") != ""), None)

    def best(*names: str) -> str | None:
        """In a CSV file of several layouts, every row has every column."""
        return has(*names) or next((name for name in names if name in fields), None)

    # `text` comes early since that is how rows were read when it was the only other layout.
    if has("messages"):
        return _chat(fields, _turns(fields, "messages")), "messages"
    if has("text") and isinstance(fields["text"], str):
        return Text(fields["text"]), "text"
    if has("input_ids"):
        return _ready(fields), "input_ids"
    if has("conversations"):
        return _chat(fields, _turns(fields, "conversations"), system=True), "ShareGPT"
    answer, question = best(*_ANSWERS), best("instruction", "prompt")
    if answer and question == "instruction":
        return _alpaca(fields, answer), "Alpaca"
    if answer and question:
        return _completion(fields, answer), "prompt and completion"
    if fields.get("text") == "":
        return Text(""), "text"
    if "text" in fields:
        raise RowError('"text" must be one string. With pandas\' to_json, pass orient="records".')
    found = f" It has: {', '.join(list(everything)[:8])}." if everything else ""
    raise RowError(
        'a row needs "text", "messages", "conversations", "instruction" and "output", "prompt" '
        f'and "completion", or "input_ids".{found}'
    )


def remarks_on(row: object, layout: str) -> set[str]:
    """On columns that the layout ignores, and that the user may count on."""
    present = {key for key, value in _given(lowered(row)).items() if value}
    if layout == "text":
        masks = present & {*_ANSWERS, "conversations", "labels"}
        return {f'are learned whole, as "text". Remove that column to use "{k}"' for k in masks}
    ignored, remedy = {
        "messages": (("system", *_ANSWERS), "make it a message"),
        "ShareGPT": (_ANSWERS, "make it a message"),
        "prompt and completion": (("input", "context", "history"), "add it to the prompt"),
    }.get(layout, ((), ""))
    return {f'have a "{key}" column, which is ignored: {remedy}' for key in present & {*ignored}}


def require_supervised(fields: dict[str, Any]) -> None:
    # Text with a label of 0 is a document from a data set for classifying.
    rejections = ("false",) if fields.get("text") else ("false", "0", "0.0")
    if str(fields.get("label")).strip().lower() in rejections:
        raise RowError(
            'the row has "label": false, so it is an example of what not to say. Remove such '
            "rows, or use TRL's KTOTrainer."
        )
    if fields.get("chosen") or fields.get("rejected"):
        raise RowError(
            'the row has "chosen" or "rejected", which are for learning preferences. Keep only '
            "the reply to learn, or use TRL's DPOTrainer."
        )


def _parsed(value: Any, name: str, kind: type | tuple[type, ...]) -> Any:
    """Lists and objects are often stored as text: as JSON, or by pandas as Python prints them."""
    if isinstance(value, str):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(value)
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, kind):
        raise RowError(f"{name} must be {'a list' if kind is list else 'an object'}, in JSON.")
    return value


def _string(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key, "")
    if type(value) is int:  # A spreadsheet's answer of 42.
        return str(value)
    if not isinstance(value, str):
        raise RowError(f'"{key}" must be text.')
    return value


def _turns(fields: dict[str, Any], key: str) -> list[Message]:
    return [_message(key, turn) for turn in _parsed(fields[key], f'"{key}"', list)]


def content_of(message: Message) -> Any:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(lowered(p).get("text"), str) for p in content):
        return "".join(lowered(part)["text"] for part in content)
    return "" if content is None and message.get("tool_calls") else content


def _is_text(content: Any) -> bool:
    """A tool may also give a list of records, which happen to have a "text"."""
    if not isinstance(content, list):
        return isinstance(content, str)
    return bool(content) and all(lowered(part).get("type") == "text" for part in content)


def _message(key: str, turn: object) -> Message:
    message = _given(lowered(turn))
    for ours, sharegpt in (("role", "from"), ("content", "value")):
        if ours not in message and sharegpt in message:
            message[ours] = message.pop(sharegpt)
    role = message.get("role")
    role = role.strip().lower() if isinstance(role, str) else None
    calls = message.pop("content", None) if role == "function_call" else None
    if calls := calls or message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = _parsed(calls, "a tool call", (dict, list))
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    role, content = _ROLES.get(role or "", role), content_of(message)
    if role == "tool" and not _is_text(result := message.get("content", "")):
        content = json.dumps(result, ensure_ascii=False)
    if role is None or not isinstance(content, str):
        raise RowError(f'each of "{key}" needs a "role" and a "content" of text.')
    return message | {"role": role, "content": content}


def _call(given: Any) -> dict[str, Any]:
    """In the form that chat templates take, with the arguments as an object."""
    call = _parsed(given, "a tool call", dict)
    if "function" not in call:
        call = {"function": call} | ({"id": call["id"]} if "id" in call else {})
    function = _parsed(call["function"], 'the "function" of a tool call', dict)
    if not (function.get("name") and isinstance(function["name"], str)):
        raise RowError('each tool call needs a "name".')
    stored: Any = next(filter(None, map(function.get, ("arguments", *_OTHER_ARGUMENTS))), {})
    arguments = _parsed(stored, 'the "arguments" of a tool call', dict)
    function = {key: value for key, value in function.items() if key not in _OTHER_ARGUMENTS}
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def is_learned(message: Message) -> bool:
    weight = message.get("weight")
    if weight not in (None, 0, 1, "0", "1"):
        raise RowError(f'a message has the "weight" {weight!r}. It must be 0 or 1.')
    return message["role"] == "assistant" and weight not in (0, "0")


def _chat(
    fields: dict[str, Any], messages: list[Message], context: int = 0, *, system: bool = False
) -> Chat:
    """The first `context` messages are not learned. With `system`, a column of that name counts."""
    if not any(message["role"] == "assistant" for message in messages[context:]):
        raise RowError('no message has the role "assistant", so nothing is learned.')
    learned = [is_learned(m) and number >= context for number, m in enumerate(messages)]
    if system and fields.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": _string(fields, "system")}, *messages]
        learned = [False, *learned]
    tools = _parsed(fields.get("tools") or fields.get("functions") or [], '"tools"', list)
    tools = [_parsed(tool, 'each of "tools"', dict) for tool in tools]
    tools = [{"type": "function", "function": t} if "name" in t else t for t in tools]
    options = _parsed(fields.get("chat_template_kwargs") or {}, '"chat_template_kwargs"', dict)
    return Chat(messages, learned, tools or None, options)


def _alpaca(fields: dict[str, Any], answer: str) -> Chat:
    asked = "\n\n".join(
        filter(None, (_string(fields, key) for key in ("instruction", "input", "context")))
    )
    pairs = [*_parsed(fields.get("history") or [], '"history"', list)]
    pairs.append([asked, _string(fields, answer)])
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise RowError('each of "history" must be a question and its answer.')
    messages = [
        {"role": role, "content": content}
        for pair in pairs
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _chat(fields, messages, system=True)


def _turns_in_a_cell(value: Any) -> Any:
    """Messages, if that is what the text spells out. Other JSON is text to learn."""
    if isinstance(value, str) and re.match(r"\[\s*\{", value):
        with suppress(RowError):
            turns = _parsed(value, "", list)
            if all({"role", "content"} <= lowered(turn).keys() for turn in turns):
                return turns
        if re.match(r"(?s)\[\{'(role|content)': .*['\"\w]\}\s+\{'(role|content)': ", value):
            raise RowError(
                "a cell lists messages with no commas between them, as NumPy prints them. Save "
                "the data as JSON Lines or Parquet."
            )
    return value


def _completion(fields: dict[str, Any], answer: str) -> Chat | Completion:
    fields = fields | {key: _turns_in_a_cell(fields[key]) for key in ("prompt", answer)}
    if not any(isinstance(fields[key], list) for key in ("prompt", answer)):
        prompt = "\n\n".join(filter(None, (_string(fields, "system"), _string(fields, "prompt"))))
        return Completion(prompt, _string(fields, answer))
    asked, completion = (
        _turns(fields, key)
        if isinstance(fields[key], list)
        else [{"role": role, "content": _string(fields, key)}]
        for key, role in (("prompt", "user"), (answer, "assistant"))
    )
    return _chat(fields, asked + completion, len(asked), system=True)


def _ready(fields: dict[str, Any]) -> Ready:
    def numbers(key: str, default: Any = None) -> NDArray[np.int64]:
        if fields.get(key, "") == "":
            return np.broadcast_to(default, ids.shape)
        values = _parsed(fields[key], f'"{key}"', list)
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
    learned = (labels != IGNORED) & (numbers("assistant_masks", 1) != 0)
    learned &= numbers("completion_mask", 1) != 0
    return Ready(ids[real], learned[real])
