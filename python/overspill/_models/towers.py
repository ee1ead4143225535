"""Finds the parts of a multimodal model that text does not reach."""

from __future__ import annotations

from typing import Any

from torch import nn


def beside_the_text(model: Any) -> set[nn.Module]:
    """A vision-language model's towers and projectors, which a batch of text does not reach."""
    text = model.config.get_text_config()
    parts = {type(getattr(model.config, name, None)) for name in model.config.sub_configs}
    others = parts - {type(text), type(None)}
    towers = [m for m in model.modules() if type(getattr(m, "config", None)) in others]
    idle = {module for tower in towers for module in tower.modules()}
    decoder = model.get_decoder()
    if text is not model.config and decoder not in idle:
        used = filter(None, (decoder, model.get_input_embeddings(), model.get_output_embeddings()))
        reached = {module for part in used for module in part.modules()}
        idle |= {module for module in model.modules() if reached.isdisjoint(module.modules())}
    return idle
