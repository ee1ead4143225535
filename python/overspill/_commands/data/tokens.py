"""Turns documents into tokens, and says which of them are learned."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from overspill._commands.data.layouts import Completion, Document, Ready, Text
from overspill._core import ConfigError
from overspill._integrations.chats.chat import Chat, RowError
from overspill._integrations.chats.replies import ChatText, Replies
from overspill._integrations.chats.template import Span

Tokens = NDArray[np.uint32]

#: This bit is set in a token that is only context.
NOT_LEARNED = 1 << 31

#: A tokenizer takes over a hundred bytes for each character, so longer texts go in windows.
_WINDOW = 1 << 17
#: Within this many characters of a window's ends, tokens may differ from those of the whole text.
_MARGIN = 1 << 11

END_ADDED = "get the tokenizer's end token after their last reply, since no other token ends it"


def open_tokenizer(model: str, *, optional: bool, trust_remote_code: bool = False) -> Any:
    """If it is `optional` and missing, returns None, and each byte is then a token."""
    import transformers

    try:
        names = os.listdir(model) if Path(model).is_dir() else ["tokenizer"]
        if not any(part in name for name in names for part in ("token", "vocab", "spiece")):
            raise OSError("there are no tokenizer files")
        auto = transformers.AutoTokenizer
        tokenizer = auto.from_pretrained(model, trust_remote_code=trust_remote_code)
        # From a config alone, transformers builds one that knows only the special tokens.
        if "tokenizer.json" not in names and len(tokenizer) < len(tokenizer.get_added_vocab()) + 2:
            raise OSError("it has no vocabulary, such as tokenizer.json")
        tokenizer.chat_template = tokenizer.chat_template or _processors_template(model)
        return tokenizer
    except Exception as error:  # The Rust library raises the base class for a damaged file.
        if optional and isinstance(error, OSError | ValueError):
            return None
        raise ConfigError(
            f"Cannot open the tokenizer of '{model}': {str(error).splitlines()[0].rstrip('.')}. "
            "Save it beside the model."
        ) from error


def _processors_template(model: str) -> str | None:
    """Some models with a tower keep their only template in a file that tokenizers do not read."""
    from transformers.utils import cached_file

    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(
            json.loads(Path(cached_file(model, "chat_template.json")).read_bytes())["chat_template"]
        )
    return None


def masked(ids: Any, learned: Any) -> Tokens:
    tokens = np.asarray(ids, np.uint32)
    return np.where(learned, tokens, tokens | np.uint32(NOT_LEARNED))


def overlapping(offsets: NDArray[np.int64], spans: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Says which tokens have a character in one of the spans, which are in order."""
    following = np.searchsorted(spans[:, 1], offsets[:, 0], side="right")
    starts = np.append(spans[:, 0], np.iinfo(np.int64).max)
    return starts[following] < offsets[:, 1]


def _masked_by_search(ids: list[int], encoding: Any, spans: list[Span]) -> Tokens:
    """Gives the mask of `overlapping` by bisection, which is quicker than listing all offsets.

    The offsets must be in order, so the tokenizer may not have added special tokens.
    """
    tokens, places = np.array(ids, np.uint32) | np.uint32(NOT_LEARNED), range(len(ids))
    for start, stop in (span for span in spans if span[0] < span[1]):
        first = bisect.bisect_right(places, start, key=lambda n: encoding.token_to_chars(n)[1])
        last = bisect.bisect_left(places, stop, key=lambda n: encoding.token_to_chars(n)[0])
        tokens[first:last] &= np.uint32(NOT_LEARNED - 1)
    return tokens


class Encoder:
    def __init__(self, tokenizer: Any, today: str) -> None:
        self._tokenizer = tokenizer
        self._replies = Replies(tokenizer, today)
        self._end = None if tokenizer is None else tokenizer.eos_token_id

    @functools.cached_property
    def stops(self) -> list[int]:
        """The tokens that end a text or a turn. A marker of several tokens is not among them."""
        if self._tokenizer is None:
            return []
        markers = {self._tokenizer.eos_token, *self._replies.stops()} - {None}
        known = self._tokenizer.get_vocab()
        return sorted(known[marker] for marker in markers if marker in known)

    @functools.cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before every text, such as BOS."""
        added, plain = (self._call("a", special=each)["input_ids"] for each in (True, False))
        return list(added[: added.index(plain[0])]) if plain and plain[0] in added else []

    def encode(self, documents: list[Document]) -> list[tuple[Tokens, set[str]]]:
        """Returns each document's tokens, and remarks on it for the user."""
        results: list[tuple[Tokens, set[str]]] = []
        try:
            chats = [self._find(each) for each in documents if isinstance(each, Chat)]
            encoded = map(self._with_a_stop, self._chats(chats), (chat.remarks for chat in chats))
            for document in documents:
                match document:
                    case Text():
                        results.append((self._text(document), set()))
                    case Chat():
                        results.append(next(encoded))
                    case Completion():
                        results.append((self._completion(document), set()))
                    case Ready():
                        results.append((masked(document.ids, document.learned), set()))
        except UnicodeEncodeError as error:
            raise RowError("the text has half of a character. Fix the row.") from error
        return results

    def _find(self, chat: Chat) -> ChatText:
        return self._replies.find(chat)

    def _with_a_stop(self, tokens: Tokens, remarks: set[str]) -> tuple[Tokens, set[str]]:
        """Adds EOS if no token ends the last reply, since the model would never learn to stop."""
        end, learned = self._end, np.flatnonzero(tokens < NOT_LEARNED)
        if end is None or not len(learned):
            return tokens, remarks
        kept = tokens[: learned[-1] + 1]
        last_reply = kept[np.flatnonzero(kept >= NOT_LEARNED).max(initial=0) :]
        if any(stop in last_reply for stop in self.stops):
            return tokens, remarks
        return np.append(kept, np.uint32(end)), remarks | {END_ADDED}

    def _opened_once(self, tokens: Tokens) -> Tokens:
        """Drops a second BOS, which text gets if a chat template has rendered it already."""
        count = len(self._opening)
        is_twice = (tokens[: 2 * count] % NOT_LEARNED).tolist() == self._opening * 2
        return tokens[count:] if is_twice else tokens

    def _chats(self, chats: list[ChatText]) -> list[Tokens]:
        longest = max((len(chat.text) for chat in chats), default=0)
        if not 0 < longest <= _WINDOW or not self._tokenizer.is_fast:
            return [self.with_spans(chat.text, chat.learned, special=False) for chat in chats]
        result = self._call([chat.text for chat in chats], special=False)
        spans = (chat.learned for chat in chats)
        return list(map(_masked_by_search, result["input_ids"], result.encodings, spans))

    def _text(self, document: Text) -> Tokens:
        text, tokenizer = document.text, self._tokenizer
        if tokenizer is None or not text:
            return np.frombuffer(text.encode(), np.uint8).astype(np.uint32)
        if len(text) > _WINDOW and tokenizer.is_fast:
            ids = np.concatenate([ids for ids, _ in self._windows(text, special=document.first)])
        else:
            ids = np.array(self._call(text, special=document.first)["input_ids"], np.uint32)
        ids, end = self._opened_once(ids) if document.first else ids, tokenizer.eos_token_id
        if document.first and len(ids) and ids[-1] == end:
            ids = ids[:-1]
        return np.append(ids, np.uint32(end)) if document.last and end is not None else ids

    def _completion(self, document: Completion) -> Tokens:
        prompt, completion, tokenizer = document.prompt, document.completion, self._tokenizer
        if tokenizer is None:
            ids = np.frombuffer((prompt + completion).encode(), np.uint8)
            return masked(ids, np.arange(len(ids)) >= len(prompt.encode()))
        text = prompt + completion
        tokens = self._opened_once(self.with_spans(text, [(len(prompt), len(text))], special=True))
        if (end := tokenizer.eos_token_id) is None:
            return tokens
        ends_already = len(tokens) and tokens[-1] % NOT_LEARNED == end
        return np.append(tokens[:-1] if ends_already else tokens, np.uint32(end))

    def with_spans(self, text: str, learned: list[Span], *, special: bool) -> Tokens:
        """Tokenises `text`, with a loss only in the spans. `special` adds tokens such as BOS."""
        if not self._tokenizer.is_fast:
            raise RowError(
                "the tokenizer does not say where its tokens stand, so replies cannot be found. "
                'Save it as a tokenizer.json, or give rows of "text" or "input_ids".'
            )
        spans = np.array([span for span in learned if span[0] < span[1]], np.int64).reshape(-1, 2)
        windows = self._windows(text, special=special)
        return np.concatenate([masked(ids, overlapping(where, spans)) for ids, where in windows])

    def _call(self, text: str | list[str], *, special: bool) -> Any:
        for each in [text] if isinstance(text, str) else text:
            each.encode()  # The tokenizer's own error for half a character does not say so.
        return self._tokenizer(
            text, add_special_tokens=special, return_attention_mask=False, verbose=False
        )

    def _windows(self, text: str, *, special: bool) -> Iterator[tuple[Tokens, NDArray[np.int64]]]:
        """Yields tokens and their offsets. Each window starts at a token of the one before."""
        start = done = 0
        size = _WINDOW
        while True:
            result = self._call(text[start : start + size], special=special and not start)
            ids, pairs = np.array(result["input_ids"], np.uint32), result.encodings[0].offsets
            flat = np.fromiter(itertools.chain.from_iterable(pairs), np.int64, 2 * len(pairs))
            offsets = flat.reshape(-1, 2) + start
            starts = np.maximum.accumulate(offsets[:, 0])  # Added tokens are all at 0.
            first = np.searchsorted(starts, done) if start else 0
            if start < done and done not in starts[first : first + 1]:
                start = done  # This window has no token there, so restart it exactly there.
                continue
            if start + size >= len(text):
                yield ids[first:], offsets[first:]
                return
            again, cut = np.searchsorted(starts, start + size - _MARGIN * np.array([2, 1]))
            if again == cut or cut == len(ids):  # One token, or none, covers a margin.
                size *= 2
                continue
            yield ids[first:cut], offsets[first:cut]
            start, done, size = int(starts[again]), int(starts[cut]), _WINDOW
