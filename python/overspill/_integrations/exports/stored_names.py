"""Gives an export's tensors the names and shapes that the loader of its config expects.

Loaders give random values to the weights that they do not find, and drop the ones that they do not
know, with at most a warning. So each export is first tried on its loader, with no tensor read.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from overspill._core import ConfigError
from overspill._integrations.exports.config_files import config_values
from overspill._integrations.loading.empty import build_plain
from overspill._integrations.loading.lazy_load import trial_load
from overspill._integrations.models.libraries import is_from_diffusers
from overspill._integrations.quantization.kinds import has_4_bit_layers
from overspill._library.api.weights import Guard, Pending


class _Report(NamedTuple):
    missing: Collection[str]
    unexpected: Collection[str]
    #: Each name with the shape that is stored and the one that is needed.
    mismatched: Collection[tuple[str, torch.Size, torch.Size]]


def loadable(
    model: Any,
    config: Any,
    tensors: dict[str, Tensor],
    *,
    buffers: Collection[str] = (),
    warns: bool = True,
) -> dict[str, Tensor]:
    """Takes tensors by the model's names. Gives them as they are to be stored, or raises.

    The loader may drop the model's buffers, and those named in `buffers`.
    """
    forms = [tensors]
    if not is_from_diffusers(model):
        # Prefer the names of published files. transformers cannot read those back for every model.
        forms.insert(0, as_stored(model, tensors))
    droppable = {*buffers, *dict(model.named_buffers(remove_duplicate=False))}
    for form in forms:
        try:
            report = _report(model, config, form)
        except Exception as error:  # A class of the user's may need more than its config.
            if warns:
                _warn(f"The export's names are not checked, since its config gives {error!r}.")
            return form
        dropped = set(report.unexpected) - droppable
        added = _added_at_the_top(tensors, report, dropped)
        removed = {key: _removed_module(model, key) for key in report.missing}
        dropped = {key for key in dropped if _top(key) not in added}
        missed = [key for key, module in removed.items() if not module]
        if problem := _problem(_Report(missed, dropped, report.mismatched)):
            continue
        if added and warns:
            _warn(f"The export holds {', '.join(added)}, which its config's loader ignores.")
        if removed and warns:
            names = ", ".join(sorted(set(removed.values())))
            _warn(f"The model has no {names}, which its config's loader initialises afresh.")
        return form
    raise ConfigError(
        f"The export would not load as this model: {problem}. Make the model's config agree with "
        "its layers, and undo wrappers, pruning and weight norms. Engine.save keeps any model."
    )


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` would write them. It splits Mixtral's fused experts, for example."""
    from transformers.core_model_loading import revert_weight_conversion

    plain, own = model, dict(model.named_parameters(remove_duplicate=False))
    if has_4_bit_layers(model):  # Its own conversions would quantise the plain tensors.
        plain = build_plain(type(model), model.config, torch.float32)
    elif tensors.keys() - own.keys() - dict(model.named_buffers()).keys():
        # Some conversions look a tensor up in the model, where a wrapper would hide it.
        with suppress(ConfigError):
            plain = build_plain(type(model), model.config, torch.float32)
            plain._weight_conversions = getattr(model, "_weight_conversions", None)
    return dict(revert_weight_conversion(plain, dict(tensors)))


def loads_unconverted(model: Any, config: Any, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the loader would take these tensors under the model's own names."""
    try:
        report = _report(model, config, tensors)
    except Exception:  # A class of the user's may need more than its config.
        return False
    return not _problem(report)


def _warn(message: str) -> None:
    logging.getLogger("overspill").warning("%s", message)


def _report(model: Any, config: Any, tensors: Mapping[str, Tensor]) -> _Report:
    if is_from_diffusers(model):
        with torch.device("meta"):
            needed = type(model).from_config(config).state_dict()
        shapes = [(k, tensors[k].shape, v.shape) for k, v in needed.items() if k in tensors]
        mismatched = [row for row in shapes if row[1] != row[2]]
        return _Report(needed.keys() - tensors, tensors.keys() - needed, mismatched)
    read_back = type(config).from_dict(config_values(config.to_json_string()))
    unread = {key: Guard(Pending(key, tensor)) for key, tensor in tensors.items()}
    built, found = trial_load(type(model), read_back, unread)
    missing = set(found.missing_keys) - set(built._keys_to_ignore_on_save or ())
    ties = list(built.all_tied_weights_keys.items())
    missing -= {source for name, source in ties if name not in missing}
    missing -= {name for name, source in ties if source not in missing}
    return _Report(missing, found.unexpected_keys, found.mismatched_keys)


def _top(key: str) -> str:
    return key.partition(".")[0]


def _added_at_the_top(keys: Collection[str], report: _Report, dropped: set[str]) -> list[str]:
    """Children that the user has added to the model, such as a value head. They may be dropped."""
    known = {*(set(keys) - set(report.unexpected)), *report.missing}
    return sorted(set(map(_top, dropped & set(keys))) - set(map(_top, known)))


def _removed_module(model: nn.Module, key: str) -> str:
    """The parent of this tensor that is set to None, as BERT's pooler can be, or else ""."""
    path = key.split(".")[:-1]
    for depth, name in enumerate(path):
        if (child := getattr(model, name, None)) is None:
            # With no attribute at all, a list has lost a member or a module was replaced.
            return ".".join(path[: depth + 1]) if hasattr(model, name) else ""
        model = child
    return ""


def _problem(report: _Report) -> str | None:
    for name, stored, needed in sorted(report.mismatched):
        return f"'{name}' is {list(stored)}, and the config makes it {list(needed)}"
    problems = [
        f"{verb} {len(names)} tensor{'s' * (len(names) > 1)}, such as '{min(names)}'"
        for verb, names in (("would miss", report.missing), ("would drop", report.unexpected))
        if names
    ]
    return f"its loader {', and '.join(problems)}" if problems else None
