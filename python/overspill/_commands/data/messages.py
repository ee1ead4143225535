"""Reads a chat's messages, in the spellings of the common tools."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

from overspill._commands.data.columns import NAMES, Fields, given, lowered, parsed
from overspill._integrations.chats.chat import Message, RowError

#: Where Llama, LangChain and Anthropic put a call's arguments.
_OTHER_ARGUMENTS = ("parameters", "args", "input")

_ROLES = {
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}

#: These are kept apart, since `old_runs` must read messages without them.
_LATER_ROLES = {
    **dict.fromkeys(["ai", "chatbot", "bing", "bard"], "assistant"),
    **dict.fromkeys(["tool_call", "function-call"], "function_call"),
    **dict.fromkeys(["tool_response", "tool_result", "function-response"], "tool"),
}

#: The flags that turn off a reply's loss, each with the value that does so. They are those of
#: OpenAI, ms-swift, XTuner, axolotl, slime, Tinker and torchtune.
_FLAGS = {
    **dict.fromkeys(["weight", "loss", "loss_scale", "loss_weight", "train", "training"], False),
    **dict.fromkeys(["loss_mask", "step_loss_mask", "trainable"], False),
    "masked": True,
}
_TRUTHS = dict.fromkeys(["1", "1.0", "true"], True) | dict.fromkeys(["0", "0.0", "false"], False)
#: axolotl's flags for parts of a reply.
_PARTIAL_FLAGS = ("train_detail", "training_detail")
_MEDIA_KEYS = frozenset(NAMES["media"])
_MEDIA_TYPE = re.compile("(input_)?(image|video|audio)(_url)?")

ONLY_TEXT = (
    "the row has images, video or audio, and train reads only text. For images, use TRL's "
    "SFTTrainer, which works with Overspill."
)


def read_messages(value: Any, key: str) -> list[Message]:
    """`key` names the column, for errors."""
    messages: list[Message] = []
    for turn in parsed(value, f'"{key}"', list):
        fields = given(lowered(turn))
        _require_learnable(fields)
        speaker = "role" if "role" in fields else "from"
        role = str(fields.get(speaker)).strip().lower()
        if role in _LATER_ROLES:
            fields[speaker] = _LATER_ROLES[role]
        message = message_of(fields, key)
        # ms-swift lists the text and each call of one reply as separate messages.
        if role == "tool_call" and messages and _is_one_reply(messages[-1], message):
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    return messages


def _is_one_reply(first: Message, second: Message) -> bool:
    return first["role"] == "assistant" and is_learned(first) == is_learned(second)


def content_of(message: Message) -> Any:
    """Joins a content that is a list of text parts."""
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(lowered(p).get("text"), str) for p in content):
        return "".join(lowered(part)["text"] for part in content)
    return "" if content is None and message.get("tool_calls") else content


def _is_text(content: Any) -> bool:
    """Tells text parts from a tool's list of records, which may happen to have a "text" too."""
    if not isinstance(content, list):
        return isinstance(content, str)
    return bool(content) and all(lowered(part).get("type") == "text" for part in content)


def message_of(fields: Fields, key: str) -> Message:
    """Respells one message in the form that chat templates take."""
    message = dict(fields)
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


def _call(value: Any) -> dict[str, Any]:
    """Respells one tool call, with its arguments as an object."""
    call = parsed(value, "a tool call", dict)
    if "function" not in call:
        call = {"function": call} | ({"id": call["id"]} if "id" in call else {})
    function = parsed(call["function"], 'the "function" of a tool call', dict)
    if not (function.get("name") and isinstance(function["name"], str)):
        raise RowError('each tool call needs a "name".')
    stored: Any = next(filter(None, map(function.get, ("arguments", *_OTHER_ARGUMENTS))), {})
    arguments = parsed(stored, 'the "arguments" of a tool call', dict)
    function = {key: value for key, value in function.items() if key not in _OTHER_ARGUMENTS}
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def messages_in_a_cell(value: Any) -> Any:
    """Parses a text that spells out a list of messages. Any other JSON stays text to learn."""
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


def _has_no_loss(fields: Fields) -> bool:
    flags = {key: _TRUTHS.get(str(fields[key]).lower()) for key in _FLAGS.keys() & given(fields)}
    if wrong := [key for key, truth in flags.items() if truth is None]:
        raise RowError(f'a message has the "{wrong[0]}" {fields[wrong[0]]!r}. It must be 0 or 1.')
    return any(truth == _FLAGS[key] for key, truth in flags.items())


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and not _has_no_loss(message)


def _require_learnable(message: Fields) -> None:
    """Refuses a message that would lose its images, or whose flags cannot be followed."""
    content = message.get("content", message.get("value"))
    parts = list(map(lowered, content)) if isinstance(content, list) else []
    if has_media(message) or any(_MEDIA_TYPE.fullmatch(str(part.get("type"))) for part in parts):
        raise RowError(ONLY_TEXT)
    if "mask" in message:
        raise RowError('a message has a "mask", which may mean either. Give a "weight" of 0 or 1.')
    if any(map(message.get, _PARTIAL_FLAGS)) or any(map(_has_no_loss, parts)):
        raise RowError(
            'a message marks only a part of itself to be learned. Give the row as "input_ids" and '
            '"labels".'
        )


def has_media(fields: Fields) -> bool:
    return any(fields[key] and fields[key] != "[]" for key in _MEDIA_KEYS.intersection(fields))
