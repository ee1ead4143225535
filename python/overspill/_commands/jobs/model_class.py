"""Chooses the class of transformers that a command builds for a config."""

from __future__ import annotations

from typing import Any

from overspill import _core
from overspill._integrations.loading.configs import saved_class

#: The Auto classes whose models predict text, each with its table from configs to classes.
_AUTO_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}


def class_to_build(config: Any, source: str) -> Any:
    """The Auto class that builds the model as it was published."""
    import transformers

    if not _sees_ahead(config):
        remote = getattr(config, "auto_map", None) or {}
        for name in filter(remote.get, _AUTO_CLASSES):
            return getattr(transformers, name)
        classes = {
            getattr(transformers, name): table[type(config)]
            for name, table_name in _AUTO_CLASSES.items()
            if type(config) in (table := getattr(transformers, table_name))
        }
        # For Qwen3.5 and others, AutoModelForCausalLM builds the language model without its tower.
        published = [auto for auto, built in classes.items() if built is saved_class(config)]
        whole = [auto for auto, built in classes.items() if built.config_class is type(config)]
        for auto in (*published, *whole, *classes):
            return auto
    raise _core.ConfigError(
        f"'{source}' is not a causal language model. Train it from Python instead."
    )


def _sees_ahead(config: Any) -> bool:
    """Whether the config shows that tokens see later ones. `train` also tests the model."""
    import transformers

    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return bool(config.is_encoder_decoder or (masked and not getattr(config, "is_decoder", False)))
