"""What one kind of quantisation adds to transformers' loading."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Loader:
    """This one is for plain weights, and adds nothing."""

    #: Whether the model is a base for adapters, so that its dtype need not be one that trains.
    is_frozen = False

    @contextmanager
    def deferring(self) -> Iterator[dict[str, Any]]:
        """Keeps transformers from reading weights, and gives keywords for its `from_pretrained`."""
        yield {}

    def finish(self, model: Any, stored: Mapping[str, Tensor]) -> None:
        """Completes and checks the loaded model. `stored` has the files' tensors, unread."""

    def plain(self, unused: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Stored tensors that the model does not use, for an export, which is never quantised."""
        return unused

    def convert(self, model: Any) -> None:
        """Gives a model that was built without files the layers that loading would give it."""


def forget_quantization(config: Any) -> None:
    """Or an export's config would describe its plain weights as quantised."""
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
