"""The one way in which the package changes another library, where that offers no hook.

A replacement lasts for one block, and only the thread that runs the block gets it. So a model that
another thread opens meanwhile is an ordinary one.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

#: Blocks of two threads could end in the wrong order, and leave a replacement behind.
_ONE_THREAD = threading.RLock()


@contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Replaces a module's function, or a class's plain or static method, for this thread."""
    with _ONE_THREAD:
        stored, original = inspect.getattr_static(owner, name), getattr(owner, name)
        inherited = name not in vars(owner)
        thread = threading.get_ident()

        @functools.wraps(original, updated=())
        def choose(*args: Any, **kwargs: Any) -> Any:
            return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

        try:
            setattr(owner, name, staticmethod(choose) if type(stored) is staticmethod else choose)
            yield
        finally:
            setattr(owner, name, stored)
            if inherited:
                delattr(owner, name)
