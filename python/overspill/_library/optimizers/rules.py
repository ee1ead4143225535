"""The optimizers that the engine's kernels compute, and their groups as the engine takes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from overspill._core import ConfigError, Rule

if TYPE_CHECKING:
    from overspill._core import _Group

Settings = Mapping[str, Any]
_Ids = list[tuple[int, int]]

#: The kernels count smaller gradients as zero, which only an `eps` below this would notice.
_LEAST_EPS = 1e-15


class Kernel(NamedTuple):
    #: Optimizers of one kind can go on from each other's state.
    kind: str
    #: PyTorch's names for the engine's moments that a group uses.
    moments: Callable[[Settings], tuple[str, ...]]
    #: The setting of a group that the kernel does not have, if there is one.
    lacks: Callable[[Settings], str | None]
    group: Callable[[_Ids, Settings], _Group]


def adam_group(ids: _Ids, group: Settings, rule: Rule = Rule.ADAMW) -> _Group:
    beta1, beta2 = map(float, group["betas"])
    lr, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
    return ids, lr, beta1, beta2, eps, decay, rule, bool(group.get("maximize")), 0, 0, False


def own_group(ids: _Ids) -> _Group:
    return ids, 0, 0, 0, 0, 0, Rule.OWN, False, 0, 0, False


def _stock_adam_group(ids: _Ids, group: Settings) -> _Group:
    return adam_group(ids, group, Rule.ADAMW if group["decoupled_weight_decay"] else Rule.ADAM)


def _adam_lacks(group: Settings) -> str | None:
    if group["amsgrad"]:
        return "amsgrad"
    return f"an eps below {_LEAST_EPS}" if group["eps"] < _LEAST_EPS else None


def _sgd_group(ids: _Ids, group: Settings) -> _Group:
    names = "lr", "weight_decay", "momentum", "dampening"
    lr, decay, momentum, dampening = (float(group[name]) for name in names)
    maximize, nesterov = bool(group["maximize"]), bool(group["nesterov"])
    return ids, lr, 0, 0, 0, decay, Rule.SGD, maximize, momentum, dampening, nesterov


def _sgd_lacks(group: Settings) -> str | None:
    """PyTorch does not dampen the first gradient with momentum. The kernel spares only step 1."""
    return "dampening without momentum" if group["dampening"] and not group["momentum"] else None


ADAM = Kernel("Adam", lambda _: ("exp_avg", "exp_avg_sq"), _adam_lacks, _stock_adam_group)
SGD = Kernel(
    "SGD", lambda group: ("momentum_buffer",) if group["momentum"] else (), _sgd_lacks, _sgd_group
)

#: By exact class, since a subclass may compute something else.
_KERNELS = {torch.optim.AdamW: ADAM, torch.optim.Adam: ADAM, torch.optim.SGD: SGD}


def kernel_for(optimizer: torch.optim.Optimizer) -> Kernel | None:
    kernel = _KERNELS.get(type(optimizer))
    return None if kernel is None or any(map(kernel.lacks, optimizer.param_groups)) else kernel


def checked_group(kernel: Kernel, ids: _Ids, group: Settings) -> _Group:
    if setting := kernel.lacks(group):
        raise ConfigError(f"The engine's {kernel.kind} lacks {setting}. Set it before adopt.")
    return kernel.group(ids, group)
