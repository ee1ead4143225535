"""Looks at Python frames, and says which `torch.compile` may trace, without importing it."""

from __future__ import annotations

from collections.abc import Callable
from inspect import currentframe
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")
_frames: Any = torch._C._dynamo.eval_frame

#: The callback that `torch.compile` has set for this thread's new frames, or None.
current_compiler: Callable[[], object] = _frames.get_eval_frame_callback


def calling_module(skipping: str = "torch._") -> str:
    """The module of the innermost caller, apart from this package's and those with that prefix."""
    frame = currentframe()
    while frame is not None:
        name: str = frame.f_globals.get("__name__", "")
        if not name.startswith(("overspill.", skipping)):
            return name
        frame = frame.f_back
    return ""


def hide_from_compiler(function: Any, *, callees: bool) -> None:
    """The compiler leaves the function's frames alone, and with `callees` all that they call."""
    skip, usual = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    strategy = _frames._FrameExecStrategy(skip, skip if callees else usual)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # A graph ends where it is called.


def with_compiler(compiler: object, work: Callable[..., _Result], *args: Any) -> _Result:
    """Runs the work with this callback, or with None, without the compiler."""
    before = current_compiler()
    try:
        _frames.set_eval_frame(compiler)
        return work(*args)
    finally:
        _frames.set_eval_frame(before)


hide_from_compiler(with_compiler, callees=False)
