"""Remembers what a model's directory holds beside the weights that the model uses."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overspill._integrations.loading.classes import one_line, saved_class
from overspill._integrations.loading.empty import build_plain
from overspill._integrations.loading.weight_files import WeightFile
from overspill._integrations.quantization.method import Loader
from overspill._support.patches import replaced

#: Files are picked by name, since a model's directory may also hold a run's state or its data.
TOKENIZER = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
#: The forms of a vocabulary that transformers no longer writes, and that other programs read.
VOCABULARY = (
    *("*.model", "tokenizer.model.v*", "*.spm", "*.tiktoken", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)
PROCESSOR = ("*processor_config.json", "audio_tokenizer_config.json")
PROCESSORS_TEMPLATE = "chat_template.json"
LICENCES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
#: Some classes load these too: a second tokenizer, a way to generate, Qwen-Omni's voices.
_OTHERS = ("*_tokenizer/*", "custom_generate/*", "spk_dict.pt")
CODE = ("*.py",)
_PATTERNS = (*TOKENIZER, *VOCABULARY, *PROCESSOR, PROCESSORS_TEMPLATE, *LICENCES, *_OTHERS)


@dataclass
class Origin:
    files: dict[str, bytes] = field(default_factory=dict)
    #: Stored tensors that the model has no place for, such as `mtp.*`. None has been read.
    unused: dict[str, Tensor] = field(default_factory=dict)
    sources: list[WeightFile] = field(default_factory=list)
    #: Tensors that are stored though the loader could do without them, such as a tied head.
    optional: list[str] = field(default_factory=list)
    #: The loader's conversions that the stored names needed, if that is known.
    conversions: list[str] | None = None


ORIGINS: weakref.WeakKeyDictionary[nn.Module, Origin] = weakref.WeakKeyDictionary()


def adopt(model: Any, origin: Origin) -> None:
    """For a model that was built without its files. Its export then has those files' names."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    ORIGINS[model] = origin
    if origin.conversions is not None and not hasattr(model, "_weight_conversions"):
        known = {_spelling(each): each for each in get_model_conversion_mapping(model)}
        if known.keys() >= set(origin.conversions):
            model._weight_conversions = [known[each] for each in origin.conversions]


def _spelling(conversion: Any) -> str:
    scope = getattr(conversion, "scope_prefix", None)
    return f"{scope}: {conversion.source_patterns} -> {conversion.target_patterns}"


def companions_in(directory: Path) -> dict[str, bytes]:
    """The tokenizer's and the processor's files, any code that those name, and the licence."""
    files = files_in(directory, _PATTERNS)
    return files | files_in(directory, CODE) if _names_code(files) else files


def files_in(directory: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
    return {str(path.relative_to(directory)): path.read_bytes() for path in readable}


def _names_code(files: Mapping[str, bytes]) -> bool:
    return any(b'"auto_map"' in text for name, text in files.items() if "config" in name)


class Reading:
    """Watches one call of transformers' loader. `lookup` has the keywords that find the model."""

    def __init__(self, source: str, lookup: Mapping[str, Any]) -> None:
        self._source, self._lookup = source, lookup
        self._keys: dict[str, set[str]] = {}
        self._taken: set[str] = set()
        self.stored: dict[str, Tensor] = {}
        self.missing: set[str] = set()

    @contextmanager
    def tensors(self, given: Any, files: list[str]) -> Iterator[dict[str, Tensor]]:
        """The loader reports unused tensors only after renaming them, and hides some of them."""
        from transformers.core_model_loading import WeightTransform

        self.stored.update(given or {})
        for file in () if given else files:
            self.stored.update(tensors := WeightFile(file).tensors())
            self._keys[file] = set(tensors)
        add = WeightTransform.add_tensor

        def take(transform: Any, target: str, key: str, *rest: Any) -> None:
            self._taken.add(key)
            add(transform, target, key, *rest)

        with replaced(WeightTransform, "add_tensor", take):
            yield dict(self.stored)

    def origin(self, model: Any, saved_config: Any, loader: Loader) -> Origin:
        ties = model.all_tied_weights_keys
        optional = {*ties, *ties.values(), *(model._keys_to_ignore_on_save or ())} - self.missing
        origin = Origin(self._files(), optional=sorted(optional))
        if type(loader) is Loader:
            origin.conversions = list(map(_spelling, model._weight_conversions))
        left = {file: keys - self._taken for file, keys in self._keys.items()}
        if any(left.values()) and _is_as_published(model, saved_config):
            origin.sources = [WeightFile(f, stays_open=True) for f, keys in left.items() if keys]
            tensors = (item for file in origin.sources for item in file.tensors().items())
            unused: dict[str, Tensor] = {k: v for k, v in tensors if k not in self._taken}
            origin.unused = loader.plain(unused, model.dtype)
        return origin

    def _files(self) -> dict[str, bytes]:
        subfolder = self._lookup.get("subfolder") or ""
        if os.path.isdir(self._source):
            return companions_in(Path(self._source, subfolder))
        if not self._keys:
            return {}
        cached = Path(next(iter(self._keys))).parent
        self._download(_PATTERNS, subfolder)
        if _names_code(files_in(cached, _PATTERNS)):
            self._download(CODE, subfolder)
        return companions_in(cached)

    def _download(self, patterns: tuple[str, ...], subfolder: str) -> None:
        import huggingface_hub

        names = ("cache_dir", "revision", "token")
        options = {name: value for name, value in self._lookup.items() if name in names}
        if self._lookup.get("local_files_only") or huggingface_hub.is_offline_mode():
            return
        try:
            wanted = [os.path.join(subfolder, pattern) for pattern in patterns]
            huggingface_hub.snapshot_download(self._source, allow_patterns=wanted, **options)
        except Exception as error:  # The hub's client has errors of many types.
            logging.getLogger("overspill").warning(
                "An export may lack the processor of '%s': %s.", self._source, one_line(error)
            )


def _is_as_published(model: Any, saved_config: Any) -> bool:
    """False if the caller has asked for another class or fewer layers, and so for less."""
    if saved_class(saved_config) not in (None, type(model)):
        return False
    if type(model.config) is not type(saved_config):
        return False
    published = build_plain(type(model), saved_config, torch.float32)
    return bool(dict(published.named_modules()).keys() == dict(model.named_modules()).keys())
