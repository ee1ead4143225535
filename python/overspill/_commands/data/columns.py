"""The names that data sets give their columns, and the user's own choice of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from overspill._core import ConfigError

#: These columns may not hold a list: the answer could be a letter, or an index from 0 or from 1.
CHOICES = ("choices", "options")

#: By role. Where a row has several of one role, the earlier name wins.
NAMES = {
    "input_ids": ("input_ids",),
    "messages": ("messages", "conversations", "conversation"),
    "text": ("text",),
    "prompt": ("prompt",),
    "question": ("instruction", "question", "problem", "query", "inputs"),
    "answer": ("completion", "output", "response", "solution", "answer", "target", "targets"),
    "context": ("input", "context", "contexts", "passage", "documents", *CHOICES),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
    "masks": ("completion_mask", "assistant_masks", "loss_mask"),
    "label": ("label",),
    "preferences": ("chosen", "rejected"),
    "media": (
        *("image", "images", "image_url", "image_urls", "image_path", "pixel_values"),
        *("video", "videos", "audio", "audios", "input_features"),
    ),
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
    """Drops the fields that are null or NaN. pandas writes NaN for a missing value."""
    return {key: value for key, value in fields.items() if value is not None and value == value}


class Columns:
    """The words of `--columns`. ROLE=NAME reads the column NAME as if it were called ROLE."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        #: Maps ROLE to NAME. An empty NAME leaves out all columns of that role.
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
        """The row under the usual names, without columns that conflict with the chosen ones."""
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
