"""Reads sizes from transformers' configs, where they may be missing or vary by layer."""

from __future__ import annotations

from typing import Any


def text_config(model: object) -> Any:
    """The config of a transformers model's language part. Any other model gives None."""
    find = getattr(getattr(model, "config", None), "get_text_config", None)
    return find() if callable(find) else None


def largest(source: Any, *names: str) -> Any:
    """The largest positive number under the first name that has one, or else 0."""
    for name in names:
        # transformers raises if an attribute that varies by layer is read from the whole config.
        stored = getattr(source, "attribute_map", {}).get(name, name)
        varies = stored in (getattr(source, "per_layer_attributes", None) or ())
        owners = source.per_layer_config if varies else [source]
        numbers = [
            number
            for value in (getattr(owner, name, None) for owner in owners)
            for number in (value if isinstance(value, list | tuple) else [value])
            if isinstance(number, int | float) and number > 0
        ]
        if numbers:
            return max(numbers)
    return 0


def hidden_size(text: Any) -> int:
    return int(largest(text, "hidden_size", "d_model", "model_dim", "embedding_dim"))
