"""The names that data sets give their columns, the user's choice of them, and reading a cell."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from overspill._core import ConfigError
from overspill._integrations.chats.chat import RowError

#: A row or a message, with its keys in lower case.
Fields = dict[str, Any]

#: These columns may not hold a list: the answer could be a letter, or an index from 0 or from 1.
CHOICES = ("choices", "options")

_CONTEXTS = (
    *("input", "context", "contexts", "passage", "passages", "document", "documents", "paragraph"),
    *("body", "background", "knowledge", "evidence", "schema", "table"),
)
_MEDIA_FORMS = ("1", "url", "urls", "path", "paths", "file", "base64", "bytes")
_MEDIA_ENDINGS = ("", "s", *(f"_{form}" for form in _MEDIA_FORMS))
_MEDIA = [kind + end for kind in ("image", "img", "video", "audio") for end in _MEDIA_ENDINGS]

#: The columns that are read, by role. Of several questions or answers, the earlier name wins.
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
#: For each of `layouts.LAYOUTS`, the roles that a row must have.
_REQUIRED = ({"input_ids"}, {"messages"}, {"prompt", "answer"}, {"question", "answer"}, {"text"})
_MAIN_ROLES = set().union(*_REQUIRED)
#: Columns that only add to a row that is made of others.
ADDITIONS = frozenset(name for name, role in _ROLES.items() if role not in _MAIN_ROLES)


class Columns:
    """The value of `--columns`. ROLE=NAME reads the column NAME as if it were called ROLE."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        #: NAME by ROLE. An empty NAME drops all columns of that role.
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

    def fields(self, row: object) -> Fields:
        """Gives the row under the usual names, without the columns that rival the chosen ones."""
        fields = lowered(row)
        if not self.chosen:
            return given(fields)
        found = {
            role: fields[name] for role, name in self.chosen.items() if name and name in fields
        }
        named = {_ROLES[role] for role in found}
        dropped = {_ROLES[role] for role, name in self.chosen.items() if not name}
        # A layout that lacks a chosen role must not win.
        usable = set().union(*(roles for roles in _REQUIRED if named & _MAIN_ROLES <= roles))
        hidden = named | dropped | (_MAIN_ROLES - usable)
        rest = {name: value for name, value in fields.items() if _ROLES.get(name) not in hidden}
        return given(rest | dict.fromkeys(self.chosen.values()) | found)


def lowered(row: object) -> Fields:
    return {key.strip().lower(): v for key, v in row.items()} if isinstance(row, dict) else {}


def given(fields: Fields) -> Fields:
    """Drops nulls, and NaN, which is how pandas writes a null."""
    return {key: value for key, value in fields.items() if value is not None and value == value}


def first_of(fields: Fields, *names: str) -> str | None:
    """Finds the first column that is not empty. In a CSV file, every row has every column."""
    return next((name for name in names if fields.get(name, "") != ""), None)


def best_of(fields: Fields, *names: str) -> str | None:
    """Like `first_of`, but it takes an empty column if there is no other."""
    return first_of(fields, *names) or next((name for name in names if name in fields), None)


def string(fields: Fields, key: str) -> str:
    value = fields.get(key, "")
    if type(value) not in (str, int, float):  # A spreadsheet stores the answer 42 as a number.
        raise RowError(
            f'"{key}" must be text. Change it, or choose the columns: --columns {key}= drops it.'
        )
    return str(value)


def parsed(value: Any, name: str, kind: type | tuple[type, ...]) -> Any:
    """Lists and objects are often stored as text: as JSON, or by pandas as Python prints them."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(value)
            break
    if not isinstance(value, kind):
        raise RowError(f"{name} must be {'a list' if kind is list else 'an object'}, in JSON.")
    return value
