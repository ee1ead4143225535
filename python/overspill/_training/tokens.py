"""Turns documents into tokens, and says which of them are learned."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill._core import ConfigError
from overspill._training.documents import Conversation, Text

#: Marks a token that is context only.
NOT_LEARNED = 1 << 31


def open_tokenizer(model: str, *, optional: bool) -> Any:
    """If it is `optional` and missing, returns None, and each byte is then a token."""
    import transformers

    try:
        names = os.listdir(model) if Path(model).is_dir() else ["tokenizer"]
        if not any(part in name for name in names for part in ("token", "vocab", "spiece")):
            raise OSError("there are no tokenizer files")
        return transformers.AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        if optional:
            return None
        raise ConfigError(
            f"Cannot open the tokenizer of '{model}': {str(error).splitlines()[0].rstrip('.')}. "
            "Save it beside the model."
        ) from error


def encode(document: Text | Conversation, tokenizer: Any) -> NDArray[np.uint32]:
    try:
        if isinstance(document, Conversation):
            return _encode_conversation(document, tokenizer)
        encoded = document.text.encode()
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"{document.where}: the text has half of a character. Fix the row."
        ) from error
    if tokenizer is None or not encoded:
        return np.frombuffer(encoded, np.uint8).astype(np.uint32)
    ids = tokenizer(document.text, add_special_tokens=document.first, verbose=False)["input_ids"]
    end = tokenizer.eos_token_id
    if document.first and ids[-1:] == [end]:
        ids.pop()
    if document.last and end is not None:
        ids.append(end)
    return np.array(ids, np.uint32)


def _encode_conversation(conversation: Conversation, tokenizer: Any) -> NDArray[np.uint32]:
    where, messages = conversation.where, conversation.messages
    if tokenizer is None or not tokenizer.chat_template:
        raise ConfigError(
            f'{where}: "messages" need a chat template, and this model has none. Use an '
            'instruction-tuned model, or rows of "text".'
        )

    def render(count: int, *, prompt: bool = False) -> str:
        try:
            text = tokenizer.apply_chat_template(
                messages[:count], tokenize=False, add_generation_prompt=prompt
            )
        except Exception as error:  # A template may raise anything.
            raise ConfigError(
                f"{where}: the chat template refuses these messages: {error}"
            ) from error
        return str(text)

    replies = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise ConfigError(f'{where}: no message has the role "assistant", so nothing is learned.')
    whole = render(len(messages))
    whole.encode()
    spans, done = [], 0
    for turn, message in enumerate(messages):
        content = message["content"].strip()
        start = whole.find(content, done)
        # The extra character takes in the token that ends the turn.
        end = start + len(content) + 1
        if turn in replies and turn > 0:
            before, through = render(turn, prompt=True), render(turn + 1)
            if whole.startswith(through) and through.startswith(before):
                start, end = len(before), len(through)
        if turn in replies:
            if start < 0:
                raise ConfigError(
                    f'{where}: the chat template rewrites reply {turn + 1}. Use "text" rows.'
                )
            spans.append((start, end))
        done = max(done, end - 1 if start >= 0 else 0)
    result = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(result["offset_mapping"]).T
    learned = np.any([(ends > start) & (starts < end) for start, end in spans], axis=0)
    ids = np.array(result["input_ids"], np.uint32)
    return np.where(learned, ids, ids | np.uint32(NOT_LEARNED))
