"""What a template prints before and after a reply, found by rendering made-up chats.

A marker is a word of the template in brackets, such as <|im_end|> or [/INST].
"""

from __future__ import annotations

import functools
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from overspill._integrations.chats import reasoning
from overspill._integrations.chats.chat import Chat, Message, RowError
from overspill._integrations.chats.template import (
    ANY_QUESTION,
    CALL,
    NEXT,
    RESULT,
    TOOLS,
    TWO_CALLS,
    VALUE,
    VARIABLES,
    Template,
)

REMEDY = 'Use a model whose template prints them, or give the row as "prompt" and "completion".'

_MARKER = r"<[^<>\n]*>|\[[^\[\]\n]*\]"
#: Texts are compared by whole markers and words, so <|end|> and <|return|> share no prefix.
_PIECE = re.compile(rf"{_MARKER}|\w+|.", re.DOTALL)
_FIRST_MARKER = re.compile(rf"\s*(?:{_MARKER})")

_ASKED, _SAID = "qzasked", "qzsaid"
_QUESTION: Message = {"role": "user", "content": _ASKED}
_REPLY: Message = {"role": "assistant", "content": _SAID}


def shared_start(text: str, other: str) -> str:
    shared = []
    for ours, theirs in zip(_PIECE.findall(text), _PIECE.findall(other), strict=False):
        if ours != theirs:
            break
        shared.append(ours)
    return "".join(shared)


@dataclass(frozen=True)
class Header:
    """The text between a message and the reply to it."""

    #: The part that precedes every reply.
    fixed: str
    #: What precedes generation. It may be longer than `fixed`, as by an opening <think>.
    prompt: str


@dataclass(frozen=True)
class Ending:
    #: The last marker of a turn, with the white space after it.
    stop: str
    #: Whether that is the next speaker's marker, and so is missing after a chat's last turn.
    opens_next: bool = False


class Framing:
    def __init__(self, template: Template, *, tools: bool, options: dict[str, Any]) -> None:
        self._template, self._options = template, options
        self._tools = TOOLS if tools else None
        self.header = functools.cache(self._header)
        self.ending = functools.cache(self._ending)

    def _between(
        self, messages: list[Message], after: str, before: str = "", *, prompt: bool = False
    ) -> str:
        """Renders the messages, and returns the text after `after`, up to `before` or the end."""
        chat = Chat(messages, [], self._tools, self._options)
        _, found, rest = self._template.render(chat, prompt=prompt).rpartition(after)
        if not found or before not in rest:
            lost = messages[-1] if found else next(m for m in messages if after in str(m))
            kind = "tool calls" if lost is CALL else f"messages of the role {lost['role']}"
            raise RowError(f"the chat template drops {kind}. {REMEDY}")
        return rest.partition(before)[0] if before else rest

    def stops(self) -> set[str]:
        """The markers that end a reply, or with tools its calls. Generation must stop at them."""
        calls, found = self._tools is not None, set()
        for following in (None, "tool" if calls else "user"):
            with suppress(RowError):
                found.add(self.ending(calls, following).stop.strip())
        # Some also stand inside a turn, as gpt-oss's <|end|> does after the reasoning.
        long_turn = TWO_CALLS if calls else _REPLY | dict.fromkeys(reasoning.KEYS, NEXT)
        with suppress(RowError):
            inside = self._between([_QUESTION, long_turn], NEXT, VALUE if calls else _SAID)
            found = {stop for stop in found if stop not in inside}
        return {stop for stop in found if re.fullmatch(_MARKER, stop)}

    def _header(self, role: str | None) -> Header:
        """Finds the header after a message of `role`. For None, it omits that message's closing."""
        before = [_QUESTION]
        if role == "tool":
            before = [ANY_QUESTION, CALL, RESULT | {"content": _ASKED}]
        closing = self._between(before, _ASKED)
        prompt = self._between(before, _ASKED, prompt=True)
        printed = self._between([*before, _REPLY], _ASKED, _SAID)
        if prompt == closing:  # The template has no prompt of its own for generating.
            prompt = printed.rstrip(" ")
        # Earlier replies often lose the reasoning that the prompt opens, or gain some of their own.
        earlier = self._between([*before, _REPLY, ANY_QUESTION], _ASKED, _SAID)
        thought = self._between([*before, _REPLY | {"reasoning_content": "?"}], _ASKED, _SAID)
        fixed = functools.reduce(shared_start, (prompt, printed, earlier, thought))
        cut = max((match.end() for match in VARIABLES.finditer(fixed)), default=0)
        if role is None:
            cut = len(shared_start(closing, fixed))
            if cut == len(fixed):  # The prompt is always printed, or the user's closing is all.
                cut = len(shared_start(self.ending(False, "user").stop, fixed))
        return Header(fixed[cut:], prompt[cut:])

    def _ending(self, calls: bool, following: str | None) -> Ending:
        """Finds how a reply or its calls end before a role's message, or for None at the end."""
        start, said = ([_QUESTION, CALL], VALUE) if calls else ([_QUESTION, _REPLY], _SAID)
        last = self._between(start, said)
        own = self._between([_QUESTION, _REPLY], _SAID)
        if own == self._between([_QUESTION, _REPLY], _ASKED, _SAID):
            # The template always ends with a prompt, so only its first marker ends the turn.
            prompt = own.removeprefix(first_marker(own))
            last, own = last.removesuffix(prompt), own.removesuffix(prompt)
        if following is None and own.strip():
            return Ending(_last_marker(last))
        role = following or ("tool" if calls else "user")
        next_message = (RESULT if role == "tool" else {"role": role}) | {"content": NEXT}
        printed = self._between([*start, next_message], said, NEXT)
        ending = shared_start(last, printed)
        rest = printed[len(ending) :]
        marker = first_marker(rest)
        if marker and not own.strip():
            return Ending(marker.lstrip(), opens_next=True)
        ends_otherwise = _FIRST_MARKER.search(last[len(ending) :])
        if marker and ends_otherwise and (calls or not _FIRST_MARKER.search(ending)):
            # The last turn ends with another marker than the others.
            return Ending(_with_space(marker, rest).lstrip())
        return Ending(_last_marker(ending))


def first_marker(text: str, at: int = 0) -> str:
    return match[0] if (match := _FIRST_MARKER.match(text, at)) else ""


def _with_space(start: str, text: str) -> str:
    return text[: len(text) - len(text[len(start) :].lstrip("\n"))]


def _last_marker(text: str) -> str:
    pieces = _PIECE.findall(text.rstrip())
    return text[len(text.rstrip()) - len(pieces[-1]) :] if pieces else text
