"""A hook that stays on copies of a model. Their pickles name it, so it must not move."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from torch import nn

from overspill._core import UsageError


class _RefuseStateDict:
    """Refuses `state_dict()` on several ranks, where one that saved alone would hang."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        #: The thread that is saving, loading or exporting.
        self.exempt: int | None = None

    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if self.enabled and not keep_vars and self.exempt != get_ident():
            raise UsageError(
                "The weights are shared out over the ranks, so state_dict() cannot give them. To "
                "save them, call Engine.export on every rank."
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> _RefuseStateDict:
        return _RefuseStateDict(enabled=False)
