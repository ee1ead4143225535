"""Tries an export's names and shapes on the loader of its config, without reading a tensor.

Loaders give random values to the weights that they do not find, and drop the ones that they do not
know, with at most a warning.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overspill._core import ConfigError
from overspill._models.loading import load_report
from overspill._models.stored_form import as_stored, is_from_diffusers
from overspill._parameters.guard import Guard
from overspill._parameters.pending import Pending


class _Report(NamedTuple):
    missing: Collection[str]
    unexpected: Collection[str]
    #: Each name with the shape that is stored and the one that is needed.
    mismatched: Collection[tuple[str, torch.Size, torch.Size]]


def loadable(
    model: Any, config: Any, tensors: dict[str, Tensor], *, warns: bool = True
) -> dict[str, Tensor]:
    """Takes tensors by the model's names. Gives them as they are to be stored, or raises."""
    forms = [tensors]
    if not is_from_diffusers(model):
        # The published form, unless transformers cannot read back what it makes of this model.
        forms.insert(0, as_stored(model, tensors))
    for form in forms:
        try:
            report = _report(model, config, form)
        except Exception as error:  # A class of the user's may need more than its config.
            if warns:
                _warn(f"The export's names are not checked, since its config gives {error!r}.")
            return form
        beside = _beside_the_model(model, report)
        if not (problem := _problem(model, report, beside)):
            if beside and warns:
                _warn(f"The export holds {', '.join(beside)}, which its config's loader ignores.")
            return form
    raise ConfigError(
        f"The export would not load as this model: {problem}. Make the model's config agree with "
        "its layers, and undo wrappers, pruning and weight norms. Engine.save keeps any model."
    )


def _warn(message: str) -> None:
    logging.getLogger("overspill").warning("%s", message)


def _report(model: Any, config: Any, tensors: Mapping[str, Tensor]) -> _Report:
    if is_from_diffusers(model):
        with torch.device("meta"):
            needed = type(model).from_config(config).state_dict()
        shapes = [(k, tensors[k].shape, v.shape) for k, v in needed.items() if k in tensors]
        mismatched = [row for row in shapes if row[1] != row[2]]
        return _Report(needed.keys() - tensors, tensors.keys() - needed, mismatched)
    read_back = type(config).from_dict(json.loads(config.to_json_string()))
    unread = {key: Guard(Pending(key, tensor)) for key, tensor in tensors.items()}
    built, found = load_report(type(model), read_back, unread)
    missing = set(found.missing_keys)
    ties = list(built.all_tied_weights_keys.items())
    missing -= {source for name, source in ties if name not in missing}
    missing -= {name for name, source in ties if source not in missing}
    return _Report(missing, found.unexpected_keys, found.mismatched_keys)


def _beside_the_model(model: Any, report: _Report) -> list[str]:
    """What the user has hung on the model, such as a value head. Its forward does not use that."""
    unexpected, names = set(report.unexpected), dict(model.named_parameters())
    known = {name.partition(".")[0] for name in (*(names.keys() - unexpected), *report.missing)}
    return sorted({name.partition(".")[0] for name in unexpected & names.keys()} - known)


def _problem(model: Any, report: _Report, beside: Collection[str]) -> str | None:
    for name, stored, needed in sorted(report.mismatched):
        return f"'{name}' is {list(stored)}, and the config makes it {list(needed)}"
    buffers = dict(model.named_buffers(remove_duplicate=False))
    dropped = [k for k in report.unexpected if k not in buffers and k.split(".")[0] not in beside]
    problems = [
        f"{verb} {len(names)} tensor{'s' * (len(names) > 1)}, such as '{min(names)}'"
        for verb, names in (("would miss", report.missing), ("would drop", dropped))
        if names
    ]
    return f"its loader {', and '.join(problems)}" if problems else None
