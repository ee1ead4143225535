"""A model's origin: what an export needs from the base's folder, besides the weights in use."""

from __future__ import annotations

import logging
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from overspill._integrations.loading.weight_files import WeightFile


@dataclass
class Origin:
    #: The companions, by their paths in the folder.
    files: dict[str, bytes] = field(default_factory=dict)
    #: Stored tensors that the model does not use, such as `mtp.*`. None has been read.
    unused: dict[str, Tensor] = field(default_factory=dict)
    #: The open files that hold `unused`.
    sources: list[WeightFile] = field(default_factory=list)
    #: Tensors that are stored though the loader could do without them, such as a tied head.
    optional: list[str] = field(default_factory=list)
    #: The loader's conversions that the stored names needed, if that is known.
    conversions: list[str] | None = None

    def readable_unused(self) -> dict[str, Tensor]:
        """Drops them all, with a warning, if one of their files was overwritten in place."""
        if changed := [file.name for file in self.sources if file.has_changed()]:
            logging.getLogger("overspill").warning(
                "'%s' was overwritten, so exports lack the base's unused tensors, such as '%s'.",
                changed[0],
                min(self.unused, default=""),
            )
            self.unused, self.sources = {}, []
        return self.unused


ORIGINS: weakref.WeakKeyDictionary[nn.Module, Origin] = weakref.WeakKeyDictionary()


def adopt(model: Any, origin: Origin) -> None:
    """Gives a saved origin to a rebuilt model, so that its export names tensors as the base did."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    ORIGINS[model] = origin
    if origin.conversions is not None and not hasattr(model, "_weight_conversions"):
        known = {conversion_key(each): each for each in get_model_conversion_mapping(model)}
        if known.keys() >= set(origin.conversions):
            model._weight_conversions = [known[each] for each in origin.conversions]


def conversion_key(conversion: Any) -> str:
    """Identifies one of transformers' weight conversions. Checkpoints store these strings."""
    scope = getattr(conversion, "scope_prefix", None)
    return f"{scope}: {conversion.source_patterns} -> {conversion.target_patterns}"
