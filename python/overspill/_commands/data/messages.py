"""Reads a chat's messages, in the spellings of the common tools."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from typing import Any

from overspill._commands.data.columns import NAMES, given, lowered
from overspill._integrations.chats.chat import Message, RowError

#: Where Llama, LangChain and Anthropic put a call's arguments.
_OTHER_ARGUMENTS = ("parameters", "args", "input")

_ROLES = {
    **dict.fromkeys(["human"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}

#: More spellings, which runs of release 0.2.0 do not know. `tool_call` is ms-swift's.
_LATER_ROLES = {
    **dict.fromkeys(["ai", "chatbot", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool_call", "function-call"], "function_call"),
    **dict.fromkeys(["tool_response", "tool_result", "function-response"], "tool"),
}

#: The marks on a reply, each with the value that makes it only context. They are those of OpenAI,
#: ms-swift and XTuner, axolotl, slime, Tinker and torchtune.
_MARKS = {
    **dict.fromkeys(["weight", "loss", "loss_scale", "loss_weight", "train", "training"], False),
    **dict.fromkeys(["loss_mask", "step_loss_mask", "trainable"], False),
    "masked": True,
}
_TRUTHS = dict.fromkeys(["1", "1.0", "true"], True) | dict.fromkeys(["0", "0.0", "false"], False)
#: axolotl's marks on stretches of a reply.
_PARTIAL_MARKS = ("train_detail", "training_detail")
_MEDIA_TYPE = re.compile("(input_)?(image|video|audio)(_url)?")

ONLY_TEXT = (
    "the row has images, video or audio, and train reads only text. For images, use TRL's "
    "SFTTrainer, which works with Overspill."
)


def parsed(value: Any, name: str, kind: type | tuple[type, ...]) -> Any:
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


def turns(fields: dict[str, Any], key: str) -> list[Message]:
    return [_message(key, turn) for turn in parsed(fields[key], f'"{key}"', list)]


def read_messages(value: Any, key: str) -> list[Message]:
    """The messages in the column `key`."""
    messages: list[Message] = []
    for turn in parsed(value, f'"{key}"', list):
        fields = given(lowered(turn))
        require_whole_text(fields)
        speaker = "role" if "role" in fields else "from"
        role = str(fields.get(speaker)).strip().lower()
        if role in _LATER_ROLES:
            fields[speaker] = _LATER_ROLES[role]
        message = _message(key, fields)
        # ms-swift lists the text and each call of one reply as separate messages.
        if role == "tool_call" and messages and _is_one_reply(messages[-1], message):
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    return messages


def _is_one_reply(first: Message, second: Message) -> bool:
    return first["role"] == "assistant" and is_learned(first) == is_learned(second)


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
    message = given(lowered(turn))
    for ours, sharegpt in (("role", "from"), ("content", "value")):
        if ours not in message and sharegpt in message:
            message[ours] = message.pop(sharegpt)
    role = message.get("role")
    role = role.strip().lower() if isinstance(role, str) else None
    calls = message.pop("content", None) if role == "function_call" else None
    if calls := calls or message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = parsed(calls, "a tool call", (dict, list))
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    role, content = _ROLES.get(role or "", role), content_of(message)
    if role == "tool" and not _is_text(result := message.get("content", "")):
        content = json.dumps(result, ensure_ascii=False)
    if role is None or not isinstance(content, str):
        raise RowError(f'each of "{key}" needs a "role" and a "content" of text.')
    return message | {"role": role, "content": content}


def _call(given: Any) -> dict[str, Any]:
    """In the form that chat templates take, with the arguments as an object."""
    call = parsed(given, "a tool call", dict)
    if "function" not in call:
        call = {"function": call} | ({"id": call["id"]} if "id" in call else {})
    function = parsed(call["function"], 'the "function" of a tool call', dict)
    if not (function.get("name") and isinstance(function["name"], str)):
        raise RowError('each tool call needs a "name".')
    stored: Any = next(filter(None, map(function.get, ("arguments", *_OTHER_ARGUMENTS))), {})
    arguments = parsed(stored, 'the "arguments" of a tool call', dict)
    function = {key: value for key, value in function.items() if key not in _OTHER_ARGUMENTS}
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def turns_in_a_cell(value: Any) -> Any:
    """Messages, if that is what the text spells out. Other JSON is text to learn."""
    if isinstance(value, str) and re.match(r"\[\s*\{", value):
        with suppress(RowError):
            found = parsed(value, "", list)
            if all({"role", "content"} <= lowered(turn).keys() for turn in found):
                return found
        if re.match(r"(?s)\[\{'(role|content)': .*['\"\w]\}\s+\{'(role|content)': ", value):
            raise RowError(
                "a cell lists messages with no commas between them, as NumPy prints them. Save "
                "the data as JSON Lines or Parquet."
            )
    return value


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content", message.get("value"))
    return list(map(lowered, content)) if isinstance(content, list) else []


def _is_marked_out(fields: dict[str, Any]) -> bool:
    marks = {key: _TRUTHS.get(str(fields[key]).lower()) for key in _MARKS.keys() & given(fields)}
    if wrong := [key for key, truth in marks.items() if truth is None]:
        raise RowError(f'a message has the "{wrong[0]}" {fields[wrong[0]]!r}. It must be 0 or 1.')
    return any(truth == _MARKS[key] for key, truth in marks.items())


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and not _is_marked_out(message)


def require_whole_text(turn: object) -> None:
    """Refuses a message that would lose its images, or a mark that cannot be followed."""
    message = given(lowered(turn))
    parts = _parts(message)
    if has_media(message) or any(_MEDIA_TYPE.fullmatch(str(part.get("type"))) for part in parts):
        raise RowError(ONLY_TEXT)
    if "mask" in message:
        raise RowError('a message has a "mask", which may mean either. Give a "weight" of 0 or 1.')
    if any(map(message.get, _PARTIAL_MARKS)) or any(map(_is_marked_out, parts)):
        raise RowError(
            'a message marks only a part of itself to be learned. Give the row as "input_ids" and '
            '"labels".'
        )


def has_media(fields: dict[str, Any]) -> bool:
    return any(value and value != "[]" for value in map(fields.get, NAMES["media"]))
