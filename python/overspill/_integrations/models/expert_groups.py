"""Splits a stack of experts into groups, since a unit cannot hold part of a tensor.

transformers keeps all of a block's experts in two tensors. DeepSeek-V3's take 22.5 GB, and a device
must hold several units and their gradients. Exports and checkpoints join the groups again.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from overspill._integrations.models.adapters import adapter_layers
from overspill._library.api.weights import Guard, Pending, SplitModule, note_splits

_GROUPS = 16

_Reader = Callable[[Pending], Tensor]


class ExpertGroups(SplitModule):
    """Each group is a module of the stack's class with fewer experts, and gets only their rows."""

    def __init__(self, stack: Any, read: _Reader) -> None:
        super().__init__()
        self.training = stack.training
        self.num_experts: int = stack.num_experts
        count = min(_GROUPS, self.num_experts)
        self.bounds = [self.num_experts * place // count for place in range(count + 1)]
        spans = itertools.pairwise(self.bounds)
        self.groups = nn.ModuleList(_group(stack, *span, read) for span in spans)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        choices = top_k_index.shape[-1]
        experts, order = top_k_index.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, experts.new_tensor(self.bounds[1:])).tolist()
        # An index beyond the last expert means "no expert". Those rows form the last part.
        columns = hidden_states[order // choices], experts, top_k_weights.flatten()[order]
        sizes = [end - first for first, end in itertools.pairwise([0, *ends, len(order)])]
        *parts, unrouted = zip(*(column.split(sizes) for column in columns), strict=True)
        results = []
        for group, first, (rows, chosen, weights) in zip(self.groups, self.bounds, parts):  # noqa: B905
            given = rows, (chosen - first)[:, None], weights[:, None]
            # An idle group runs on one row, so that its gradient is zero, as in the whole stack.
            padded = (x if len(x) else x.new_zeros(1, x.shape[1]) for x in given)
            results.append(group(*padded)[: len(rows)])
        results.append(results[0].new_zeros(len(unrouted[0]), results[0].shape[1]))
        by_choice = torch.cat(results)[order.argsort()]
        return by_choice.view(len(hidden_states), choices, -1).sum(1)


def group_experts(model: nn.Module, too_large: Callable[[nn.Module], bool]) -> None:
    """Replaces each stack that is too large, in place. Its parameters become new ones."""
    # A stack's groups are read one after the other, and each has a part of all its tensors.
    read = functools.lru_cache(maxsize=4)(lambda whole: whole.read_checked(whole.name))
    wrappers = set(adapter_layers(model))
    before = dict(model.named_parameters())
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for parent in list(model.modules()):
        for name, stack in list(parent.named_children()):
            if not is_stack(stack) or not too_large(stack):
                continue
            # PEFT finds the tensors that it adapts or saves by their names.
            trained = any(parameter.requires_grad for parameter in stack.parameters())
            if name != "experts" or parent in wrappers or (wrappers and trained):
                continue
            if all(uses[parameter] == 1 for parameter in stack.parameters()):  # A tie must hold.
                setattr(parent, name, ExpertGroups(stack, read))
    note_splits(model, before)


def is_stack(module: Any) -> bool:
    """`has_gate` marks the classes that transformers can call with any subset of the experts."""
    if not hasattr(module, "has_gate") or getattr(module, "num_experts", 0) < 2:
        return False
    tensors = [*module.parameters(), *module.buffers()]
    own = list(module.parameters(recurse=False))
    return len(own) == len(tensors) and all(p.shape[:1] == (module.num_experts,) for p in own)


def _group(stack: Any, first: int, end: int, read: _Reader) -> nn.Module:
    substitutes: dict[int, Any] = {id(stack.config): stack.config}
    for whole in stack.parameters():
        substitutes[id(whole)] = nn.Parameter(_rows(whole, first, end, read), whole.requires_grad)
    group: Any = copy.deepcopy(stack, substitutes)
    group.num_experts = end - first
    result: nn.Module = group
    return result


def _rows(whole: Tensor, first: int, end: int, read: _Reader) -> Tensor:
    rows = whole.detach()[first:end]
    if not isinstance(rows, Guard) or not isinstance(backing := rows.backing, Pending):
        return rows
    if backing.read_range:
        return rows.clone()
    part = Pending(backing.name, rows, make=lambda: rows.geometry.within(read(backing)).clone())
    part.origin = backing.origin
    return Guard(part)
