"""The names that data sets give their columns, and the user's own choice of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from overspill._core import ConfigError

#: A list of these is refused, since the answer may be a letter or a number that counts from 0 or 1.
CHOICES = ("choices", "options")

_CONTEXTS = (
    *("input", "context", "contexts", "passage", "passages", "document", "documents", "paragraph"),
    *("body", "background", "knowledge", "evidence", "schema", "table"),
)
_MEDIA_ENDINGS = ("", "s", "_1", "_url", "_urls", "_path", "_paths", "_file", "_base64", "_bytes")
_MEDIA = [kind + end for kind in ("image", "img", "video", "audio") for end in _MEDIA_ENDINGS]

#: By role. Where a row has several of one role, the earlier name wins.
NAMES = {
    "input_ids": ("input_ids",),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "prompt": ("prompt",),
    "question": ("instruction", "question", "problem", "query", "inputs"),
    "answer": ("completion", "output", "response", "solution", "answer", "target", "targets"),
    "reasoning": ("reasoning_content", "reasoning", "thinking", "complex_cot", "chain_of_thought"),
    "context": (*_CONTEXTS, *CHOICES),
    "lettered_choices": ("a", "b", "c", "d", "e"),
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "masks": ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "response_mask"),
    "label": ("label", "kto_tag"),
    "preferences": ("chosen", "rejected"),
    "media": (*_MEDIA, "pixel_values", "pixel_values_videos", "input_features"),
}

_ROLES = {name: role for role, names in NAMES.items() for name in names}
#: The roles that decide a row's layout.
_LAYOUTS = ({"input_ids"}, {"messages"}, {"text"}, {"prompt", "answer"}, {"question", "answer"})
_DECIDING = set().union(*_LAYOUTS)
#: Columns that make no row by themselves.
ADDITIONS = frozenset(name for name, role in _ROLES.items() if role not in _DECIDING)


def lowered(row: object) -> dict[str, Any]:
    return {key.strip().lower(): v for key, v in row.items()} if isinstance(row, dict) else {}


def given(fields: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, and without NaN, which is pandas' way to write one."""
    return {key: value for key, value in fields.items() if value is not None and value == value}


class Columns:
    """The words of `--columns`. ROLE=NAME reads the column NAME as if it were called ROLE."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        #: By the name that it is read as. An empty one leaves out the columns of that role.
        self.chosen: dict[str, str] = {}
        for word in words:
            role, equals, name = (part.strip().lower() for part in word.partition("="))
            if not equals or role not in _ROLES or role in self.chosen:
                raise ConfigError(
                    f"--columns cannot use '{word}'. Give ROLE=NAME once for each role, such as "
                    "text, messages, question, answer, prompt, completion, system or context."
                )
            self.chosen[role] = name
        #: Every column that is read.
        self.names = frozenset({*_ROLES, *self.chosen.values()} - {""})

    def fields(self, row: object) -> dict[str, Any]:
        """The row under the usual names. What the user chose hides the columns that rival it."""
        fields = lowered(row)
        if not self.chosen:
            return given(fields)
        found = {
            role: fields[name] for role, name in self.chosen.items() if name and name in fields
        }
        named = {_ROLES[role] for role in found}
        partners = set().union(*(roles for roles in _LAYOUTS if named & _DECIDING <= roles))
        hidden = named | {_ROLES[role] for role, name in self.chosen.items() if not name}
        hidden |= _DECIDING - partners
        rest = {name: value for name, value in fields.items() if _ROLES.get(name) not in hidden}
        return given(rest | dict.fromkeys(self.chosen.values()) | found)
