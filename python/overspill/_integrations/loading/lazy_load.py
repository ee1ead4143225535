"""Runs transformers' own loader on tensors that have not been read, and records what it does."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from overspill._core import ConfigError
from overspill._integrations.loading.companions import companions_in, companions_on_hub
from overspill._integrations.loading.configs import saved_class
from overspill._integrations.loading.empty import build_plain
from overspill._integrations.loading.mismatches import require_shapes
from overspill._integrations.loading.origin import Origin, conversion_key
from overspill._integrations.loading.weight_files import WeightFile
from overspill._integrations.quantization.method import Method
from overspill._support.patches import replaced


class LazyLoad:
    """One call of transformers' `from_pretrained`. `lookup` has the keywords that find files."""

    def __init__(self, source: str, lookup: Mapping[str, Any]) -> None:
        self._source, self._lookup = source, lookup
        self._keys_by_file: dict[str, set[str]] = {}
        self._used: set[str] = set()
        self._missing: set[str] = set()
        #: Every tensor of the files, unread.
        self.stored: dict[str, Tensor] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        from transformers.core_model_loading import WeightTransform

        add = WeightTransform.add_tensor

        # transformers' report of unused tensors will not do: it renames them, and hides some.
        def add_and_record(transform: Any, target: str, key: str, *rest: Any) -> None:
            self._used.add(key)
            add(transform, target, key, *rest)

        with _around_load(self._load), replaced(WeightTransform, "add_tensor", add_and_record):
            yield

    def _load(
        self,
        load: Callable[..., Any],
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        **rest: Any,
    ) -> Any:
        self.stored.update(state_dict or {})
        for file in () if state_dict else checkpoint_files:
            self.stored.update(tensors := WeightFile(file).tensors())
            self._keys_by_file[file] = set(tensors)
        result = load(model, dict(self.stored), None, load_config, **rest)
        self._missing = set(result[0].missing_keys)  # transformers goes on to shorten its list.
        if not load_config.ignore_mismatched_sizes:
            require_shapes(self._source, result[0].mismatched_keys)
        return result

    def origin(self, model: Any, saved_config: Any, method: Method) -> Origin:
        ties = model.all_tied_weights_keys
        optional = {*ties, *ties.values(), *(model._keys_to_ignore_on_save or ())} - self._missing
        origin = Origin(self._companions(), optional=sorted(optional))
        if type(method) is Method:  # The conversions of a quantised model do not fit its export.
            origin.conversions = list(map(conversion_key, model._weight_conversions))
        with_unused = [file for file, keys in self._keys_by_file.items() if keys - self._used]
        if with_unused and _is_as_published(model, saved_config):
            origin.sources = [WeightFile(file, stays_open=True) for file in with_unused]
            tensors = (item for file in origin.sources for item in file.tensors().items())
            unused: dict[str, Tensor] = {k: v for k, v in tensors if k not in self._used}
            origin.unused = method.dequantized(unused, model.dtype)
        return origin

    def _companions(self) -> dict[str, bytes]:
        if os.path.isdir(self._source):
            return companions_in(Path(self._source, self._lookup.get("subfolder") or ""))
        file = next(iter(self._keys_by_file), None)
        return companions_on_hub(self._source, Path(file).parent, self._lookup) if file else {}


def trial_load(model_class: Any, config: Any, tensors: Mapping[str, Tensor]) -> tuple[Any, Any]:
    """An empty model for the config, and transformers' report on loading these tensors into it."""

    class Stop(Exception):
        """Ends the load before it allocates and initialises what is missing."""

    def load_and_stop(load: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> None:
        raise Stop(model, load(model, *args, **kwargs)[0])

    try:
        with _around_load(load_and_stop):
            model_class.from_pretrained(None, config=config, state_dict=tensors)
    except Stop as stop:
        return stop.args[0], stop.args[1]
    raise ConfigError(f"{model_class.__name__} does not load its weights through transformers.")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _around_load(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls `wrapper(load, ...)` where transformers would call `load(...)` to read the weights."""
    from transformers import PreTrainedModel, core_model_loading

    wrapped = functools.partial(wrapper, PreTrainedModel._load_pretrained_model)
    with (
        replaced(PreTrainedModel, "_load_pretrained_model", wrapped),
        replaced(core_model_loading, "tqdm", lambda items, **_: items),  # Nothing is read yet.
        seeded(0),  # Weights that the files lack are then the same in every run.
    ):
        yield


def _is_as_published(model: Any, saved_config: Any) -> bool:
    """False if the caller asked for another class or fewer layers, and so left tensors out."""
    if saved_class(saved_config) not in (None, type(model)):
        return False
    if type(model.config) is not type(saved_config):
        return False
    published = build_plain(type(model), saved_config, torch.float32)
    return bool(dict(published.named_modules()).keys() == dict(model.named_modules()).keys())
