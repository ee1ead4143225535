"""Finds a model's companions: the tokenizer, processor and licence files beside its weights."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from overspill._integrations.loading.configs import one_line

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
_LICENCES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
#: Some classes load these too: a second tokenizer, a way to generate, Qwen-Omni's voices.
_OTHERS = ("*_tokenizer/*", "custom_generate/*", "spk_dict.pt")
_CODE = ("*.py",)
_PATTERNS = (*TOKENIZER, *VOCABULARY, *PROCESSOR, PROCESSORS_TEMPLATE, *_LICENCES, *_OTHERS)


def companions_in(directory: Path) -> dict[str, bytes]:
    """The tokenizer's and the processor's files, any code that those name, and the licence."""
    files = files_in(directory, _PATTERNS)
    return files | files_in(directory, _CODE) if _names_code(files) else files


def companions_on_hub(name: str, cached: Path, lookup: Mapping[str, Any]) -> dict[str, bytes]:
    """Downloads them into `cached`, the folder of the hub's cache that has the model's weights."""
    _download(name, _PATTERNS, lookup)
    if _names_code(files_in(cached, _PATTERNS)):
        _download(name, _CODE, lookup)
    return companions_in(cached)


def files_in(directory: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
    return {str(path.relative_to(directory)): path.read_bytes() for path in readable}


def _names_code(files: Mapping[str, bytes]) -> bool:
    return any(b'"auto_map"' in text for name, text in files.items() if "config" in name)


def _download(name: str, patterns: Iterable[str], lookup: Mapping[str, Any]) -> None:
    import huggingface_hub

    if lookup.get("local_files_only") or huggingface_hub.is_offline_mode():
        return
    options = {key: lookup[key] for key in ("cache_dir", "revision", "token") if key in lookup}
    wanted = [os.path.join(lookup.get("subfolder") or "", pattern) for pattern in patterns]
    try:
        huggingface_hub.snapshot_download(name, allow_patterns=wanted, **options)
    except Exception as error:  # The hub's client has errors of many types.
        logging.getLogger("overspill").warning(
            "An export may lack the processor of '%s': %s.", name, one_line(error)
        )
