"""A hook that stays on copies of a model. Their pickles name it, so it must not move."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import nn


class _AfterStateDict:
    """Gives `action` a module's state dict and its prefix. A copy does nothing."""

    action: Callable[[dict[str, Any], str], None] | None = None
    #: The thread that is saving, loading or exporting.
    exempt: int | None = None

    def __call__(self, module: nn.Module, state: Any, prefix: Any, *_: Any) -> None:
        if self.action and self.exempt != get_ident():
            self.action(state, prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return _AfterStateDict, ()


#: Its name in the pickles of earlier releases.
_RefuseStateDict = _AfterStateDict
