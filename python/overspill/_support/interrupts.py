"""Cleans up after work that Ctrl-C may cut short.

Note [Ctrl-C]
KeyboardInterrupt can land between any two steps, also inside a `finally` block. So work notes what
it is about to change before it changes it, and its cleanup can run any number of times, after any
part of the work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


def with_cleanup(work: Callable[[], _Result], cleanup: Callable[[], None]) -> _Result:
    """As try and finally, but a cleanup that is interrupted runs again."""
    try:
        result = work()
        cleanup()
    except BaseException:
        cleanup()
        raise
    return result
