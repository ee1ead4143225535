"""Makes an export stop generating where its tokenizer ends a text or a reply."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from overspill._integrations.chats.chat import RowError
from overspill._integrations.chats.framing import Framing
from overspill._integrations.chats.template import Template


def add_stops(folder: Path, processor: Any) -> None:
    """A base model's config knows only the end of text, which a tuned model may never predict."""
    file = folder / "generation_config.json"
    if not file.exists():
        return
    config = json.loads(file.read_bytes())
    known = config.get("eos_token_id")
    known = known if isinstance(known, list) else [] if known is None else [known]
    if new := [stop for stop in dict.fromkeys(_stops(processor)) if stop not in (None, *known)]:
        config.pop("_from_model_config", None)
        file.write_text(json.dumps(config | {"eos_token_id": known + new}, indent=2) + "\n")


def _stops(processor: Any) -> list[int | None]:
    tokenizer = getattr(processor, "tokenizer", processor)
    stops = [getattr(tokenizer, "eos_token_id", None)]
    source = getattr(processor, "chat_template", None) or getattr(tokenizer, "chat_template", None)
    if source := source.get("default") if isinstance(source, dict) else source:
        template, known = Template(tokenizer, source, "2000-01-01"), tokenizer.get_vocab()
        for tools in (False, True):
            with suppress(RowError):
                stops += map(known.get, sorted(Framing(template, tools=tools, options={}).stops()))
    return stops
