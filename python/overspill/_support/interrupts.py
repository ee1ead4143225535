"""Lets Ctrl-C end waits in the engine, and cleans up after work that it cuts short.

Note [Ctrl-C]
KeyboardInterrupt can be raised between any two bytecodes, also inside a `finally` block. So work
records what it is about to change before it changes it, and its cleanup can run any number of
times, after any part of the work.

Deferring SIGINT would not replace this rule. Any signal's handler may raise, such as that of an
alarm, and running out of memory needs the same cleanups. Also, the engine's code and the user's
alternate at each operation, so the handler would be swapped thousands of times in a step.
"""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import TypeVar

from overspill import _core

_Result = TypeVar("_Result")


def let_ctrl_c_end_waits() -> None:
    """Does nothing if the program has its own handler, which may want to finish the step."""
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
