"""An attention implementation for transformers that needs no mask of the whole sequence.

transformers gives SDPA a dense mask for packed rows and for sliding windows. That takes memory
and arithmetic for every pair of tokens, and rules out the flash kernel. Here the mask is only the
rows' lengths, and the model's usual kernel runs on one row, or one band of a window, at a time.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from overspill._integrations.models.sizes import largest
from overspill._support.frames import hide_from_compiler

#: The implementation's name, by that of the one that it replaces.
_NAMES = {"sdpa": "sdpa_by_rows", "eager": "eager_by_rows"}
#: The fewest queries in a band of a sliding window, so that a short window needs few kernels.
LEAST_BAND = 512
#: cuDNN is left out, since it would build a plan for each row's length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
#: Flash attention needs a head's size to be a multiple of this.
_HEAD_ALIGNMENT = 8


def can_attend_by_rows(model: Any) -> bool:
    """Whether the model's code lets its attention be replaced. Only a trial shows that it works."""
    text = model.config.get_text_config()
    owners = {type(m).__module__ for m in model.modules() if getattr(m, "config", None) is text}
    pluggable = any(hasattr(sys.modules.get(name), "ALL_ATTENTION_FUNCTIONS") for name in owners)
    sparse = any(hasattr(module, "indexer") for module in model.modules())  # It edits the mask.
    return text._attn_implementation in _NAMES and pluggable and not sparse


def window_in(text: Any) -> float:
    """How far back some of the layers attend, by the language model's config."""
    return float(largest(text, "sliding_window", "attention_chunk_size") or math.inf)


def keys_in_a_band(window: float) -> float:
    return max(window, LEAST_BAND) + window


def gains_by_rows(text: Any, seq_len: int, *, packs_rows: bool, fused: bool) -> bool:
    """Whether the usual attention would need a dense mask, or all the scores at once."""
    eager = text._attn_implementation == "eager"
    return packs_rows or window_in(text) <= seq_len or (eager and fused)


def has_fused_kernel(model: Any) -> bool:
    """Whether `attend_by_rows` gives the model SDPA, whose memory is linear in a row's length."""
    text = model.config.get_text_config()
    has_sinks = any(hasattr(module, "sinks") for module in model.modules())
    return bool(text._attn_implementation == "sdpa" or has_sinks)


def attends_by_rows(model: Any) -> bool:
    return model.config.get_text_config()._attn_implementation in _NAMES.values()


def attend_by_rows(model: Any) -> Callable[[], None]:
    """Switches the language model over, and returns a function that switches it back."""
    from transformers import AttentionInterface, AttentionMaskInterface

    text = model.config.get_text_config()
    usual = text._attn_implementation
    AttentionInterface.register(_NAMES[usual], functools.partial(_attend, usual))
    AttentionMaskInterface.register(_NAMES[usual], _rows_in)
    text._attn_implementation = {"": _NAMES[usual]}  # A plain name would reach the towers too.
    return lambda: setattr(text, "_attn_implementation", {"": usual})


def _refusal(cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"This model's attention has {cause}, so it cannot be taken row by row. Give --attention "
        "sdpa or eager."
    )


class _Rows:
    """Stands for a causal mask that keeps rows apart, and perhaps has a sliding window."""

    def __init__(self, lengths: list[list[int]], window: int | None) -> None:
        #: The lengths of each sequence's rows.
        self.lengths = lengths
        self.window = window
        self._masks: dict[object, Tensor] = {}

    def mask(self, queries: int, keys: int, sinks: int, like: Tensor) -> Tensor:
        """For the last `queries` of `keys` tokens. All see the `sinks` keys before those."""
        key = queries, keys, sinks, like.dtype
        if key not in self._masks:
            seen = torch.ones(queries, sinks + keys, dtype=torch.bool, device=like.device)
            last = sinks + keys - queries
            seen = seen.tril_(last).triu_(last + 1 - (self.window or keys))
            seen[:, :sinks] = True
            mask = like.new_zeros(seen.shape).masked_fill_(~seen, torch.finfo(like.dtype).min)
            self._masks[key] = mask[None, None]
        return self._masks[key]


def _rows_in(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: Any = "cpu",
    **_: Any,
) -> _Rows | None:
    """Reads the rows from transformers' own mask function, by asking about a few pairs a token."""
    if use_vmap or q_length != kv_length or not (attention_mask is None or attention_mask.all()):
        raise _refusal("a cache, a padding mask or an overlay")
    sequences = torch.arange(batch_size, device=device)[:, None]
    places = torch.arange(q_length, device=device).expand(batch_size, -1)

    def sees(keys: Tensor) -> Tensor:
        inside = keys.clamp(0, q_length - 1)
        return mask_function(sequences, sequences.new_zeros(()), places, inside) & (inside == keys)

    begins = ~sees(places - 1)
    firsts = torch.where(begins, places, 0).cummax(1).values
    firsts = firsts.maximum(places + 1 - (local_size or q_length))
    if not (sees(places) & sees(firsts) & ~sees(firsts - 1) & ~sees(places + 1)).all():
        return None  # `_attend` refuses it. Some models make a mask that no layer uses.
    bounds = ([*row.nonzero()[:, 0].tolist(), q_length] for row in begins.cpu())
    return _Rows([[b - a for a, b in itertools.pairwise(row)] for row in bounds], local_size)


def _attend(
    usual: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Rows | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The tensors' dimensions are the sequence, the head, the token and the feature."""
    rows, sinks = attention_mask, options.pop("s_aux", None)
    for unused in ("position_ids", "labels"):  # Models hand their keywords down to every layer.
        options.pop(unused, None)
    by_token = any(isinstance(option, Tensor) for option in options.values())
    if type(rows) is not _Rows or by_token or key.shape[2] != query.shape[2]:
        raise _refusal("a mask that is not causal, a bias or further keys")
    fused = usual == "sdpa" or (sinks is not None and options.get("softcap") is None)
    if fused:
        kernel = functools.partial(_fused, rows, module, sinks, options)
    else:
        options |= {} if sinks is None else {"s_aux": sinks}
        kernel = functools.partial(_eager, rows, module, options)
    length = query.shape[2]
    size, *others = set(itertools.chain(*rows.lengths))
    if not others and size <= (rows.window or size):  # Equal rows make a batch, without copies.
        folded = (
            t.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1) for t in (query, key, value)
        )
        result = kernel(*folded)
        return result.reshape(len(query), length, *result.shape[2:]), None
    results: list[Tensor] = []
    with sdpa_kernel(_KERNELS):
        for lengths, *sequence in zip(
            rows.lengths, *(t.split(1) for t in (query, key, value)), strict=True
        ):
            for row in zip(*(t.split(lengths, 2) for t in sequence), strict=True):
                results += itertools.starmap(kernel, _bands(rows.window, *row))
    return torch.cat(results, 1).view(len(query), length, *results[0].shape[2:]), None


hide_from_compiler(_attend, callees=True)  # It would compile again for each batch's rows.


def _bands(window: int | None, *row: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Consecutive queries of a row, each with the keys and values that their windows reach."""
    if window is None or row[0].shape[2] <= window:
        yield row
        return
    queries, *others = (t.split(max(window, LEAST_BAND), 2) for t in row)
    yield queries[0], *(parts[0] for parts in others)
    for n in range(1, len(queries)):
        yield queries[n], *(torch.cat([p[n - 1][:, :, -window:], p[n]], 2) for p in others)


def _eager(
    rows: _Rows, module: nn.Module, options: Any, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    own = sys.modules[type(module).__module__].eager_attention_forward
    mask = rows.mask(query.shape[2], key.shape[2], 0, query)
    result: Tensor = own(module, query, key, value, mask, **options)[0]
    return result


def _fused(
    rows: _Rows,
    module: nn.Module,
    sinks: Tensor | None,
    options: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> Tensor:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    queries, keys, size = query.shape[2], key.shape[2], value.shape[3]
    mask = None
    if keys > (rows.window or keys):
        mask = rows.mask(queries, keys, int(sinks is not None), query)
    if sinks is not None:
        options = options | {"scaling": options.get("scaling") or query.shape[3] ** -0.5}
        query, key, value = _with_sink(query, key, value, sinks / options["scaling"])
        if mask is None:  # The causal kernel needs as many queries as keys.
            query = nn.functional.pad(query, (0, 0, 1, 0))
    given = options | {"is_causal": True}
    result: Tensor = sdpa_attention_forward(module, query, key, value, mask, **given)[0]
    return result if sinks is None else result[:, -queries:, :, :size]


def _with_sink(query: Tensor, key: Tensor, value: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """A sink is one more key, with a value of zero and a given score for each head.

    The queries carry that score in an added feature, which is 1 in that key and 0 in the others.
    """
    used = query.shape[3]
    size = math.ceil(max(used + 1, value.shape[3]) / _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT
    carried = scores.to(query.dtype).view(1, -1, 1, 1).expand(*query.shape[:3], 1)
    unused = query.new_zeros(()).expand(*query.shape[:3], size - used - 1)
    key, value = (nn.functional.pad(t, (0, size - t.shape[3], 1, 0)) for t in (key, value))
    key[:, :, 0, used] = 1
    return torch.cat([query, carried, unused], 3), key, value
