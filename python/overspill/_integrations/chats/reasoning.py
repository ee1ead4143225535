"""Finds a reply's reasoning, and rewrites the reply for templates that would drop it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from overspill._integrations.chats.chat import Chat, Message
from overspill._integrations.chats.template import Span

#: Templates read the reasoning from one of these keys of a message.
KEYS = ("reasoning_content", "thinking", "reasoning")

#: The tags that enclose reasoning in a content. The second pair is Gemma 4's.
_TAGS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"))
#: Replaces a tag's "<", so that the template cannot cut the reasoning. It is a noncharacter.
_DISGUISE = "\ufdd0"
_DISGUISED = re.compile("|".join(re.escape(tag) for pair in _TAGS for tag in pair))
#: What templates print before a reply that has no reasoning.
_EMPTY = re.compile(
    "|".join(rf"(?:{re.escape(start)}\s*)?{re.escape(end)}\s*\Z" for start, end in _TAGS)
)
_LONGEST_EMPTY = 64


def split(message: Message) -> tuple[str, str]:
    """Returns the reasoning and the rest of the content."""
    content = message["content"]
    for key in KEYS:
        if isinstance(text := message.get(key), str) and text.strip():
            return text.strip(), content
    for start, end in _TAGS:
        if end in content:
            before, _, rest = content.partition(end)
            return before.rpartition(start)[2].strip(), rest
    return "", content


def other_forms(chat: Chat, last: int, source: str) -> Iterator[Chat]:
    """Yields the chat up to message `last`, in each form that may get its reasoning printed."""
    message = chat.messages[last]
    text, rest = split(message)

    def ending_with(reply: Message) -> Chat:
        return replace(
            chat, messages=[*chat.messages[:last], reply], learned=chat.learned[: last + 1]
        )

    content = message["content"]
    is_apart = rest == content
    if is_apart or last + 1 < len(chat.messages):
        yield ending_with(message | dict.fromkeys(KEYS if is_apart else (), text))
    if is_apart:
        start, end = next((pair for pair in _TAGS if pair[1] in source), _TAGS[0])
        content = f"{start}\n{text}\n{end}" + "\n\n" * (end == "</think>") + rest
    disguised = _DISGUISED.sub(lambda tag: _DISGUISE + tag[0][1:], content)
    yield ending_with({k: v for k, v in message.items() if k not in KEYS} | {"content": disguised})


def revealed(text: str, learned: list[Span]) -> tuple[str, list[Span]]:
    """Restores disguised tags, and drops any empty reasoning that was printed before them."""
    at = text.find(_DISGUISE, learned[0][0]) if learned else -1
    if at < 0:
        return text, learned
    empty = _EMPTY.search(text, max(0, at - _LONGEST_EMPTY), at)
    cut = empty.start() if empty else at

    def moved(place: int) -> int:
        return place - (at - cut) if place > at else min(place, cut)

    spans = [(moved(start), moved(end)) for start, end in learned]
    return text[:cut] + text[at:].replace(_DISGUISE, "<"), [s for s in spans if s[0] < s[1]]
