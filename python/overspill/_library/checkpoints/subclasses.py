"""Names the classes of named tuples, enums and the like, and finds them again without an import.

A file can thus only choose among the plain containers and values that the program has defined.
"""

from __future__ import annotations

import enum
from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any

#: The types whose subclasses are kept, and how each gives the plain value of an instance.
BASES: dict[Any, Callable[[Any], Any]] = {
    tuple: tuple,
    list: list,
    dict: dict,
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}

#: The flag of a class that was made at run time.
_HEAP_TYPE = 1 << 9

#: A class's module and qualified name, and the fields of a named tuple.
Name = list[Any]


def name_of(item: Any) -> Name | None:
    """None unless the item can be rebuilt from its class and its plain value alone."""
    kind = type(item)
    if not isinstance(item, enum.Enum):
        base = next((base for base in BASES if isinstance(item, base)), None)
        if base is None or not _adds_only_methods(kind, base) or getattr(item, "__dict__", None):
            return None
    return _name(kind)


def as_subclass(name: Name, value: Any) -> Any:
    """If the program lacks the class, a named tuple gets one like it and the rest stay plain."""
    for kind in _subclasses(enum.Enum):
        if _name(kind) == name:
            return kind(value)
    base: Any = type(value)
    for kind in _subclasses(base) if base in BASES else ():
        if _name(kind) == name and _adds_only_methods(kind, base):
            item = base.__new__(kind, value)
            if issubclass(kind, list | dict):
                base.__init__(item, value)
            return item
    _, qualified, fields = name
    return (
        namedtuple(qualified.rpartition(".")[2], fields, rename=True)(*value) if fields else value
    )


def _name(kind: Any) -> Name:
    fields = list(getattr(kind, "_fields", ())) if issubclass(kind, tuple) else []
    return [kind.__module__, kind.__qualname__, fields]


def _adds_only_methods(kind: Any, base: type) -> bool:
    """A class that is written in C, or has slots, holds more than its base shows."""
    inner = (each for each in kind.__mro__ if each is not base and issubclass(each, base))
    return all(
        not vars(each).get("__slots__")
        and ("__slots__" in vars(each) or each.__dictoffset__)
        and each.__flags__ & _HEAP_TYPE
        for each in inner
    )


def _subclasses(base: type) -> Iterator[Any]:
    """The newest first, since running a notebook's cell again defines its class again."""
    kinds: list[type] = type.__subclasses__(base)
    for kind in reversed(kinds):
        yield kind
        yield from _subclasses(kind)
