"""Lets Ctrl-C end waits in the engine, and cleans up after work that it cuts short.

Note [Ctrl-C]
KeyboardInterrupt can land between any two steps, also inside a `finally` block. So work notes what
it is about to change before it changes it, and its cleanup can run any number of times, after any
part of the work.
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import TypeVar

from overspill import _core

_Result = TypeVar("_Result")


def let_ctrl_c_end_waits() -> None:
    """A program with a handler of its own may want to finish its step, so it is not interrupted."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _core.share_ctrl_c()


def with_cleanup(work: Callable[[], _Result], cleanup: Callable[[], None]) -> _Result:
    """As try and finally, but a cleanup that is interrupted runs again."""
    try:
        result = work()
        cleanup()
    except BaseException:
        cleanup()
        raise
    return result
