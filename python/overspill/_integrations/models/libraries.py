"""Tells which library a model is from, without importing a library that is not in use."""

from __future__ import annotations

import sys
from typing import Any

from overspill import _private


def is_from_transformers(model: Any) -> bool:
    models = sys.modules.get("transformers.modeling_utils")
    if models is None or not isinstance(model, models.PreTrainedModel):
        return False
    _private.require("transformers")
    return True


def is_from_diffusers(model: Any) -> bool:
    models = sys.modules.get("diffusers.models.modeling_utils")
    return models is not None and isinstance(model, models.ModelMixin)
