"""Renders chats with a tokenizer's template, and says where each message went.

Note [Marks]. A chat is rendered twice: as it is, and with marks around each message's content.
Without its marks, the second text must equal the first. The marks then show where each message is,
whatever the template does to it. Searching for a reply's text would find the wrong place if the
chat quotes it, and rendering each prefix of the chat would take quadratic time.
"""

from __future__ import annotations

import datetime
import functools
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from overspill._core import ConfigError
from overspill._integrations.chats.chat import Chat, Message, RowError
from overspill._support.text_files import open_text

Span = tuple[int, int]

#: A mark is this word, a letter for its kind, a message's number and an x. No escaping changes it.
_MARK = "qZ7xMark"
_MARKS = re.compile(_MARK + r"([a-z])(\d*)x")
_GENERATION = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")

_LONGEST_FILE = 1 << 24
#: Matches a template that is a value in a JSON object, or a JSON string.
_IN_JSON = re.compile(r'"chat_template"\s*:|\A\s*"\{')

#: The parts of made-up chats. Rendering these shows how a template behaves.
_NAME, _ID, VALUE, NEXT = "qzname", "qzcallid0", "qzvalue", "qznext"
#: Matches what differs from one tool call to the next.
VARIABLES = re.compile(f"{_NAME}|{_ID}")
_FIRST_CALL, _CALL = (
    {"type": "function", "id": _ID, "function": {"name": _NAME, "arguments": {"a": value}}}
    for value in (NEXT, VALUE)
)
ANY_QUESTION: Message = {"role": "user", "content": "?"}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
TWO_CALLS: Message = CALL | {"tool_calls": [_FIRST_CALL, _CALL]}
RESULT: Message = {"role": "tool", "name": _NAME, "tool_call_id": _ID}
_SCHEMA = {"type": "object", "properties": {}, "required": []}
_FUNCTION = {"name": _NAME, "description": "", "parameters": _SCHEMA}
TOOLS = [{"type": "function", "function": _FUNCTION}]


@dataclass
class Rendered:
    text: str
    #: By message, where its content starts and ends. Replies have only ends.
    starts: dict[int, int] = field(default_factory=dict)
    ends: dict[int, int] = field(default_factory=dict)
    #: What the template's own generation marks enclose.
    generated: list[Span] = field(default_factory=list)


class Template:
    """`today` replaces the clock, so that a run that resumes next week gets the same tokens.

    With `adapts`, contents and tool calls are converted to the form that this template prints.
    """

    def __init__(self, tokenizer: Any, source: str, today: str, *, adapts: bool = True) -> None:
        now = datetime.datetime.fromisoformat(today)
        source = _TODAY.sub(lambda call: json.dumps(now.strftime(call[2])), source)
        self.has_marks = bool(_GENERATION.search(source))
        self._tokenizer, self.source, self._adapts = tokenizer, source, adapts
        # transformers can locate generation marks, but in quadratic time, and wrongly in a macro.
        self._marked_source = _GENERATION.sub(
            lambda tag: f"{tag[1]} print '{_MARK}{'h' if tag[2] else 'g'}x' {tag[3]}", source
        )

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        return self._render(self.source, self._adapted(chat.messages), chat, prompt)

    def locate(self, chat: Chat) -> Rendered:
        """See Note [Marks]."""
        text = self.render(chat)
        # Marks at a message's ends change the text if the template looks at those ends.
        for wrap in (_around, _inside):
            messages = [wrap(number, message) for number, message in enumerate(chat.messages)]
            marked = self._render(self._marked_source, self._adapted(messages), chat, False)
            found = _without_marks(marked, chat.messages)
            if found.text == text:
                return found
        raise RowError(
            "the chat template changes its layout with what a message says, so its replies "
            'cannot be found. Give the row as "prompt" and "completion", or as "input_ids".'
        )

    def _render(self, source: str, messages: list[Message], chat: Chat, prompt: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages,
                    tools=chat.tools,
                    chat_template=source,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    **chat.options,
                )
            )
        except Exception as error:  # A template may raise anything.
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
            raise RowError(
                f"the chat template refuses these messages: {str(error).rstrip('.')}. They have "
                f"the roles {roles}."
            ) from error

    def _adapted(self, messages: list[Message]) -> list[Message]:
        if not self._adapts:
            return messages
        if any("tool_calls" in message for message in messages):
            messages = [_with_calls(message, *self._form_of_calls) for message in messages]
        return list(map(_in_parts, messages)) if self._wants_parts else messages

    def _prints(self, messages: list[Message], wanted: str) -> bool:
        try:
            return wanted in self._render(self.source, messages, Chat([]), False)
        except RowError:
            return False

    @functools.cached_property
    def prints_several_calls(self) -> bool:
        """gpt-oss's template prints only the first call of a message."""
        return self._prints([ANY_QUESTION, _with_calls(TWO_CALLS, *self._form_of_calls)], VALUE)

    @functools.cached_property
    def prints_tools(self) -> bool:
        try:
            return _NAME in self.render(Chat([ANY_QUESTION], tools=TOOLS))
        except RowError:  # The template reads tools, and wants more than the made-up one has.
            return True

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Some templates of vision models print a content only if it is a list of parts."""
        asked = {"role": "user", "content": VALUE}
        return not self._prints([asked], VALUE) and self._prints([_in_parts(asked)], VALUE)

    @functools.cached_property
    def _form_of_calls(self) -> tuple[bool, bool]:
        """Whether this template wants the arguments as text, and None for an empty content."""
        forms = [(False, False), (True, False), (False, True), (True, True)]
        shown = (f for f in forms if self._prints([ANY_QUESTION, _with_calls(CALL, *f)], VALUE))
        return next(shown, forms[0])


def read_template(path: Path, tokenizer: Any) -> str:
    """Reads a Jinja file, or JSON that holds a template, such as a tokenizer_config.json."""
    with open_text(path) as file:
        source = file.read(_LONGEST_FILE)
    try:
        if path.suffix.lower() == ".json" or _IN_JSON.search(source):
            source = _from_json(source)
        if not isinstance(source, str) or len(source) >= _LONGEST_FILE:
            raise RowError("it is not one template")
        asked = Chat([{"role": "user", "content": VALUE}])
        if not source or VALUE not in Template(tokenizer, source, "2000-01-01").render(asked):
            raise RowError("it does not print a user's message")
    except RowError as error:
        raise ConfigError(
            f"--chat-template cannot use '{path}': {str(error).rstrip('.')}. Give a Jinja file, "
            "such as another model's chat_template.jinja."
        ) from error
    return source


def _from_json(text: str) -> Any:
    """Broken JSON must not pass for Jinja, which would print its keys and quotes."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(f"it is not JSON ({error})") from error
    return found.get("chat_template") if isinstance(found, dict) else found


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_calls(message: Message, as_text: bool, without_content: bool) -> Message:
    if "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if as_text:
        texts = [json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls]
        calls = [
            call | {"function": call["function"] | {"arguments": text}}
            for call, text in zip(calls, texts, strict=True)
        ]
    content = message["content"] or (None if without_content else "")
    return message | {"content": content, "tool_calls": calls}


def _around(number: int, message: Message) -> Message:
    """Marks a content's start and end, inside any white space, which templates may trim."""
    content = message["content"]
    end = len(content.rstrip())
    start = min(end, len(content) - len(content.lstrip()))
    is_reply = message["role"] == "assistant"
    if not end and (is_reply or number == 0):
        return message
    opening = "" if is_reply else f"{_MARK}s{number}x"
    marked = f"{content[:start]}{opening}{content[start:end]}{_MARK}e{number}x{content[end:]}"
    return message | {"content": marked}


def _inside(number: int, message: Message) -> Message:
    """Marks a content's middle. That gives both ends, if the content is printed unchanged."""
    content = message["content"]
    if not content.strip():
        return message
    middle = len(content) - len(content.lstrip()) + (len(content.strip()) + 1) // 2
    return message | {"content": f"{content[:middle]}{_MARK}m{number}x{content[middle:]}"}


def _without_marks(marked: str, messages: list[Message]) -> Rendered:
    """The kinds s, m and e mark a content's start, middle and end. g and h enclose generation."""
    parts = _MARKS.split(marked)
    found = Rendered("".join(parts[::3]))
    at = opened = 0
    for before, kind, digits in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
        at += len(before)
        number = min(int(digits or 0), len(messages) - 1)
        if kind == "g":
            opened = at
        elif kind == "h":
            found.generated.append((opened, at))
        elif kind == "s":
            found.starts.setdefault(number, at)
        elif kind == "e":
            found.ends[number] = at
        else:
            content = messages[number]["content"].strip()
            middle = (len(content) + 1) // 2
            if found.text.startswith(content[middle:], at):
                found.ends[number] = at + len(content) - middle
                if messages[number]["role"] != "assistant":
                    found.starts.setdefault(number, at - middle)
    return found
