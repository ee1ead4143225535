"""Finds the characters of a chat that the model is to learn."""

from __future__ import annotations

import bisect
import functools
import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from overspill._integrations.chats import reasoning
from overspill._integrations.chats.chat import Chat, RowError, paragraphs
from overspill._integrations.chats.framing import REMEDY, Framing, first_marker, shared_start
from overspill._integrations.chats.template import Rendered, Span, Template

#: Remarks for the user. Each follows "N of the rows".
TOOLS_NOT_SHOWN = "have tools that the chat template does not print"
TOOLS_ADDED = "have their tools before the user's first message, since the template prints none"
END_NOT_MARKED = "have a reply whose end of turn lies outside the template's generation marks"
TEXT_NOT_SHOWN = "have text beside a tool call that the chat template does not print"
SYSTEM_NOT_SHOWN = "have a system message that the chat template does not print"
REASONING_NOT_SHOWN = "have reasoning in their last reply that the chat template does not print"


@dataclass
class ChatText:
    """A rendered chat, and the parts of it that are learned."""

    text: str
    #: The spans are in order, and do not overlap.
    learned: list[Span]
    remarks: set[str] = field(default_factory=set)
    #: Where the text before the last learned reply ends.
    last_reply: int = 0


class Replies:
    """Renders chats and finds their replies. Only runs of release 0.1.0 turn `adapts` off."""

    def __init__(self, tokenizer: Any, today: str, *, adapts: bool = True) -> None:
        self._tokenizer, self._today, self._adapts = tokenizer, today, adapts
        self._template = functools.cache(self._open_template)
        self._framing = functools.lru_cache(64)(self._open_framing)
        self.stops = functools.cache(self._stops)

    def _open_template(self, tools: bool) -> Template:
        if self._tokenizer is None or not self._tokenizer.chat_template:
            raise RowError(
                "chats need a chat template, and this model has none. Give one with "
                "--chat-template, or train without one, as in --columns prompt=NAME "
                "completion=NAME."
            )
        try:
            source = self._tokenizer.get_chat_template(None, [] if tools else None)
        except ValueError as error:
            raise RowError(
                "the model has several chat templates, and none is 'default'."
            ) from error
        return Template(self._tokenizer, source, self._today, adapts=self._adapts)

    def _open_framing(self, tools: bool, options: str) -> Framing:
        return Framing(self._template(tools), tools=tools, options=json.loads(options))

    def render(self, chat: Chat, *, prompt: bool = False) -> str:
        return self._template(bool(chat.tools)).render(chat, prompt=prompt)

    def _stops(self) -> set[str]:
        """The markers that end the model's turn. There are none without a template."""
        found: set[str] = set()
        for tools in (False, True):
            with suppress(RowError):
                found |= self._framing(tools, "{}").stops()
        return found

    def find(self, chat: Chat) -> ChatText:
        """Also restores what the template drops: tools, a system message, the last reasoning."""
        if chat.tools and not self._template(True).prints_tools and not _names_its_tools(chat):
            listed = json.dumps(chat.tools, ensure_ascii=False)
            result = self._find(_with_preface(chat, listed))
            return replace(result, remarks=result.remarks | {TOOLS_ADDED})
        return self._find(chat)

    def _find(self, chat: Chat) -> ChatText:
        result = self.find_as_printed(chat)
        if SYSTEM_NOT_SHOWN in result.remarks:
            rest = replace(chat, messages=chat.messages[1:], learned=chat.learned[1:])
            return self._find(_with_preface(rest, chat.messages[0]["content"]))
        result = self._with_reasoning(chat, result)
        return self._with_stops(result) if self._template(bool(chat.tools)).has_marks else result

    def _with_stops(self, result: ChatText) -> ChatText:
        """Learns a turn's end also if generation marks leave it out, so that the model stops."""
        stops, spans = tuple(self.stops()), []
        for start, end in result.learned:
            marker = first_marker(result.text, end)
            is_open = not result.text[start:end].rstrip().endswith(stops)
            spans.append((start, end + len(marker) * (is_open and marker.strip() in stops)))
        return replace(result, learned=spans, remarks=result.remarks - {END_NOT_MARKED})

    def _with_reasoning(self, chat: Chat, result: ChatText) -> ChatText:
        """If the template cuts the last reply's reasoning, tries other forms of the chat."""
        last = max((n for n, learned in enumerate(chat.learned) if learned), default=None)
        text, rest = ("", "") if last is None else reasoning.split(chat.messages[last])

        def has_reasoning(found: ChatText) -> bool:
            spans = (span for span in found.learned if span[1] > found.last_reply)
            return sum(found.text.count(text, *span) for span in spans) > rest.count(text)

        if last is None or not text or has_reasoning(result):
            return result
        for form in reasoning.other_forms(chat, last, self._template(bool(chat.tools)).source):
            with suppress(RowError):
                found = self.find_as_printed(form)
                found.text, found.learned = reasoning.revealed(found.text, found.learned)
                if has_reasoning(found):
                    return found
        result.remarks.add(REASONING_NOT_SHOWN)
        return result

    def find_as_printed(self, chat: Chat) -> ChatText:
        template = self._template(bool(chat.tools))
        framing = self._framing(bool(chat.tools), json.dumps(chat.options, default=str))
        finder = _ReplyFinder(chat, template.locate(chat), None if template.has_marks else framing)
        result = finder.run()
        several = any(len(message.get("tool_calls") or ()) > 1 for message in chat.messages)
        if several and not template.prints_several_calls:
            raise RowError(
                "the chat template drops tool calls after a message's first. Give each call a "
                "message of its own, followed by its result."
            )
        if finder.missing_stop and self._adapts:
            end = len(result.text)
            continues = result.learned and result.learned[-1][1] == end
            start = result.learned.pop()[0] if continues else end
            result.text += finder.missing_stop
            result.learned.append((start, len(result.text)))
        if any(name not in result.text for name in _tool_names(chat)):
            result.remarks.add(TOOLS_NOT_SHOWN)
        return result


def _tool_names(chat: Chat) -> list[str]:
    functions = (tool.get("function") for tool in chat.tools or ())
    names = (function.get("name") for function in functions if isinstance(function, dict))
    return [name for name in names if isinstance(name, str)]


def _names_its_tools(chat: Chat) -> bool:
    """Some data sets describe the tools in the system message."""
    first = chat.messages[0]
    names = _tool_names(chat)
    return first["role"] == "system" and all(name in first["content"] for name in names)


def _with_preface(chat: Chat, text: str) -> Chat:
    """Puts `text` in front of the user's first message, or makes it that message."""
    messages, learned = list(chat.messages), list(chat.learned)
    at = int(messages[0]["role"] == "system")
    if messages[at]["role"] != "user":
        messages.insert(at, {"role": "user", "content": ""})
        learned.insert(at, False)
    messages[at] = messages[at] | {"content": paragraphs(text, messages[at]["content"])}
    return replace(chat, messages=messages, learned=learned)


class _ReplyFinder:
    """Walks through one chat's text. Without `framing`, the generation marks give the replies."""

    def __init__(self, chat: Chat, rendered: Rendered, framing: Framing | None) -> None:
        self._chat, self._rendered, self._framing = chat, rendered, framing
        self._text = rendered.text
        self._result = ChatText(rendered.text, [])
        #: A stack of the messages ahead that are not replies: each one's start and number.
        self._others = sorted(((start, n) for n, start in rendered.starts.items()), reverse=True)
        #: How far the text has been assigned, and the role of the message that ends there.
        self._at = 0
        self._after: str | None = None
        #: The marker that would end the last turn, if the template leaves it to the next one.
        self.missing_stop = ""

    def run(self) -> ChatText:
        messages, ends = self._chat.messages, self._rendered.ends
        late: int | None = None  # Gemma 4 prints a reply's content after the results of its calls.
        for number, message in enumerate(messages):
            role = message["role"]
            if late is not None and self._rendered.starts.get(number, ends[late]) >= ends[late]:
                self._reply(late, calls=False, end=ends[late], following=number)
                late = None
            if role == "assistant":
                calls, end = bool(message.get("tool_calls")), ends.get(number)
                if calls and end is not None and end > self._limit():
                    late, end = number, None
                self._reply(number, calls=calls, end=end, following=number + 1)
                if calls and number not in ends and message["content"].strip():
                    self._result.remarks.add(TEXT_NOT_SHOWN)
            elif number in ends:
                self._pass_others(up_to=number)
            elif message["content"].strip():
                if role != "system" or number > 0:
                    raise RowError(f"the chat template drops messages of the role {role}. {REMEDY}")
                self._result.remarks.add(SYSTEM_NOT_SHOWN)
        if late is not None:
            self._reply(late, calls=False, end=ends[late], following=len(messages))
        return self._result

    def _limit(self) -> int:
        """Returns the start of the next message that is not a reply."""
        return self._others[-1][0] if self._others else len(self._text)

    def _pass_others(self, *, up_to: int) -> None:
        """Moves past message `up_to`, unless it is a system message that is printed later."""
        start = self._rendered.starts.get(up_to, 0)
        if self._chat.messages[up_to]["role"] == "system" and start > self._limit():
            return
        while self._others and self._others[-1][0] <= start:
            _, number = self._others.pop()
            self._at = max(self._at, self._rendered.ends.get(number, 0))
            self._after = self._chat.messages[number]["role"]

    def _reply(self, number: int, *, calls: bool, end: int | None, following: int) -> None:
        """Handles one reply. Its content ends at `end`, and message `following` is printed next."""
        messages, limit = self._chat.messages, self._limit()
        role = messages[following]["role"] if following < len(messages) else None
        if role == "system":  # The template may have moved it, so take what is printed next.
            role = messages[self._others[-1][1]]["role"] if self._others else None
        learned = self._chat.learned
        is_merged = end is not None and end <= self._at  # The template joined it to the one before.
        if is_merged and number and learned[number - 1] == learned[number]:
            return
        if self._framing is None:
            spans = self._own_marks(end, limit, alone=role != "assistant", calls=calls)
            if spans and learned[number]:
                self._require_reasoning_marked(number, self._text[self._at : spans[0][0]])
        else:
            spans = [self._framed(self._framing, end, limit, calls, role, number)]
        self._require_printed(number, spans, end, calls)
        if learned[number]:
            if calls or not messages[number].get("tool_calls"):  # Or this is its late content.
                self._result.last_reply = self._at
            self._result.learned += [(start, stop) for start, stop in spans if start < stop]
        else:
            self.missing_stop = ""
        self._at, self._after = spans[-1][1] if spans else self._at, "assistant"

    def _own_marks(self, end: int | None, limit: int, *, alone: bool, calls: bool) -> list[Span]:
        """Finds a reply by the template's generation marks. It is `alone` if no reply follows."""
        generated = self._rendered.generated
        first = bisect.bisect_left(generated, (self._at, self._at))
        spans = generated[first : bisect.bisect_left(generated, (limit, limit))]
        if spans and spans[-1][1] > limit:
            raise RowError(
                "the chat template's generation marks enclose a message that is not the "
                "assistant's. Fix the template, or take its marks out."
            )
        if not alone:  # The rest belong to the next reply.
            spans = spans[: max(1, sum(start < (end or 0) for start, _ in spans))]
        if spans and spans[-1][1] == end and alone and not calls:
            self._result.remarks.add(END_NOT_MARKED)
        return spans

    def _require_reasoning_marked(self, number: int, unmarked: str) -> None:
        text, _ = reasoning.split(self._chat.messages[number])
        if text and (f"\n{text}\n" in unmarked or f">{text}<" in unmarked):
            raise RowError(
                f"the chat template prints the reasoning of message {number + 1} outside its "
                'generation marks. Remove the reasoning, or add "chat_template_kwargs": '
                '{"enable_thinking": true} to the row.'
            )

    def _framed(
        self, framing: Framing, end: int | None, limit: int, calls: bool, role: str | None, n: int
    ) -> Span:
        """Finds reply `n` by its header and ending. `role` speaks next."""
        text = self._text
        header = framing.header(self._after if self._after in ("user", "tool") else None)
        start = text.find(header.fixed, self._at, limit if end is None else end)
        if start < 0 and self._after == "assistant":  # It continues the reply before.
            start = self._at
        elif start < 0 or not (header.fixed or self._after):
            raise self._lost(n)
        else:
            start += len(shared_start(header.prompt, text[start : start + len(header.prompt)]))
        ending = framing.ending(calls, role)
        if ending.opens_next and role is None:
            self.missing_stop = ending.stop
            return start, len(text)
        # Arguments may quote the marker, and so may a content. Only the content's end is known.
        if role == "assistant" or (end is not None and not calls):
            stop = text.find(ending.stop, start if end is None else end, limit)
        else:
            stop = text.rfind(ending.stop, start, limit)
        if stop < 0 and role == "assistant" and end is not None:
            return start, end
        if stop < 0:
            raise self._lost(n)
        return start, stop + len(ending.stop)

    def _lost(self, number: int) -> RowError:
        return RowError(
            f"the chat template prints message {number + 1} unlike other replies, so its bounds "
            'cannot be found. Give the row as "prompt" and "completion", or as "input_ids".'
        )

    def _require_printed(
        self, number: int, spans: list[Span], end: int | None, calls: bool
    ) -> None:
        message = self._chat.messages[number]
        printed = "".join(self._text[start:stop] for start, stop in spans) if calls else ""
        for call in message["tool_calls"] if calls else ():
            name = call.get("function", call)["name"]
            if name not in printed and json.dumps(name)[1:-1] not in printed:
                raise RowError(f"the chat template drops tool calls. {REMEDY}")
        # Beside calls, a content is often taken for reasoning, which a template may drop.
        found = end is not None and any(start <= end <= stop for start, stop in spans)
        if message["content"].strip() and not calls and not found:
            raise self._lost(number)
