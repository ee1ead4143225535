"""The steps that a method of quantisation adds to transformers' loader."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Method:
    """The base class serves plain weights, and adds nothing."""

    #: Whether only adapters can be trained on the model. Its dtype may then be fp16.
    is_frozen = False

    @contextmanager
    def deferring(self) -> Iterator[dict[str, Any]]:
        """Keeps transformers from reading weights, and gives keywords for its `from_pretrained`."""
        yield {}

    def finish(self, model: Any, stored: Mapping[str, Tensor]) -> None:
        """Completes and checks the loaded model. `stored` has the files' tensors, unread."""

    def dequantized(self, unused: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Converts the stored tensors that the model does not use: no export is quantised."""
        return unused

    def convert(self, model: Any) -> None:
        """Gives a model that was built without files the layers that loading would give it."""


def forget_quantization(config: Any) -> None:
    """Call it once the weights are plain, so that an export's config describes them so."""
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
