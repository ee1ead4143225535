"""Refuses or reports the differences between a model and its stored weights."""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from overspill._core import CheckpointError
from overspill._integrations.loading.configs import saved_class
from overspill._integrations.loading.empty import build_plain

_log = logging.getLogger("overspill")

_MOST_NAMES = 8


def require_shapes(source: str, mismatches: set[tuple[str, torch.Size, torch.Size]]) -> None:
    for name, stored, needed in sorted(mismatches):
        raise CheckpointError(
            f"'{source}' holds '{name}' as {list(stored)}, and the model needs {list(needed)}. Fix "
            "the config, or pass ignore_mismatched_sizes=True to initialise it afresh."
        )


def require_stored(model: Any, saved_config: Any, source: str, missing: set[str]) -> None:
    """Refuses files that lack a weight of the class that wrote them. A new head is reported."""
    if not missing:
        return
    prefix = f"{model.base_model_prefix}."
    if writer_class := saved_class(saved_config):
        writer = build_plain(writer_class, saved_config, torch.float32)
    else:
        wrote = type(model).__name__ in (saved_config.architectures or ())
        writer = model if wrote else model.base_model
    expected = {name.removeprefix(prefix) for name in writer.state_dict()}
    if lost := sorted(name for name in missing if name.removeprefix(prefix) in expected):
        raise CheckpointError(
            f"'{source}' lacks {len(lost)} of the model's weights, such as '{lost[0]}'. Check "
            "that the files are complete and belong to this config."
        )
    _log.warning("Not in '%s', so newly initialised: %s", source, ", ".join(sorted(missing)))


def report_unused(model: nn.Module, source: str, keys: Collection[str]) -> None:
    """Names each outermost module that the model lacks, or the tensor if it is the only one."""
    if not keys or os.environ.get("RANK", "0") != "0":
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    groups: dict[str, list[str]] = {}
    for key in sorted(keys):
        parents = itertools.accumulate(key.split("."), "{}.{}".format)
        groups.setdefault(next((p for p in parents if p not in modules), key), []).append(key)
    names = [f"{name}.* ({len(g)} tensors)" if g[1:] else g[0] for name, g in groups.items()]
    more = f", and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    _log.warning(
        "In '%s', but not used by the model: %s%s", source, ", ".join(names[:_MOST_NAMES]), more
    )
