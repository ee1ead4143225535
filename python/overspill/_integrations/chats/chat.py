"""A chat in the form that chat templates take."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

#: Has a "role" and a "content" of text, and perhaps "tool_calls" or reasoning.
Message = dict[str, Any]


class RowError(Exception):
    """Says why a row cannot be used, and the remedy. Whoever catches it adds the file and line."""


@dataclass
class Chat:
    messages: list[Message]
    #: For each message, whether it is a reply to learn.
    learned: list[bool] = field(default_factory=list)
    tools: list[Any] | None = None
    #: Variables of the chat template.
    options: dict[str, Any] = field(default_factory=dict)


def paragraphs(*texts: str) -> str:
    """Joins the texts that are not empty."""
    return "\n\n".join(filter(None, texts))
