"""Detects edits of a lent weight through `.data`. See Note [Lent weights].

Edits are found by the weight's version, which `.data` does not share. Compiled graphs raise the
version anyway, but the eager backend and skipped frames do not. The compiler needs a plain tensor,
so while a weight is lent, `Tensor` itself gets a `data` that shares the weight's version. This is
the one change to another library that is not made by `_support/patches.py`, which would hold a
lock for the whole call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from overspill._library.parameters.lent import LentWeights
from overspill._support.frames import hide_from_compiler
from overspill._support.interrupts import with_cleanup

_Result = TypeVar("_Result")

_STOCK: Any = torch._C.TensorBase.data
_AUTOGRAD: Any = torch._C._autograd
_STOCK_IN_GRAPHS = _AUTOGRAD._get_data_attr

#: One entry for each running call. All threads share the replacement: it alters only lent weights.
_lending: dict[object, LentWeights] = {}
_lock = threading.RLock()


def data_of(tensor: Tensor) -> Tensor:
    is_lent = any(lent.weight_behind(tensor) for lent in list(_lending.values()))
    return tensor.detach() if is_lent else _STOCK.__get__(tensor)


hide_from_compiler(data_of, callees=True)


def counting_data_edits(lent: LentWeights, work: Callable[[], _Result]) -> _Result:
    call = object()

    def run() -> _Result:
        with _lock:
            _lending[call] = lent
            Tensor.data = property(data_of, _STOCK.__set__)  # type: ignore[assignment]
            _AUTOGRAD._get_data_attr = data_of
        return work()

    def restore() -> None:
        with _lock:
            _lending.pop(call, None)
            if not _lending and "data" in vars(Tensor):
                _AUTOGRAD._get_data_attr = _STOCK_IN_GRAPHS
                del Tensor.data

    return with_cleanup(run, restore)
