"""Replaces PyTorch's AdamW by the engine's, and clips the gradients that engines hold."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from overspill._core import ConfigError, UsageError
from overspill._integrations.trainers.offloaded_model import OffloadedModel
from overspill._library.api.engine import AdamW, require_plain_adamw
from overspill._library.api.weights import Held, follow_split

#: What PyTorch's clipping adds to a norm before it divides by it.
_EPSILON = 1e-6

#: An optimizer keeps its replacement in this attribute, and so its moments if it is prepared again.
_SUCCESSOR = "overspill_successor"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def require_replaceable(optimizer: Optimizer) -> None:
    if isinstance(optimizer, AdamW):
        return
    if type(optimizer) is not torch.optim.AdamW:
        raise ConfigError(
            f"{type(optimizer).__module__}.{type(optimizer).__name__} cannot train an offloaded "
            "model. Use torch.optim.AdamW, which is Adam at weight_decay=0, or in the Trainer "
            "optim='adamw_torch'."
        )
    if optimizer.state:
        raise ConfigError("The optimizer has taken steps already. Pass a new one.")
    for group in optimizer.param_groups:
        require_plain_adamw(group)


def take_over(optimizer: Optimizer) -> AdamW:
    """The engine's AdamW with the same groups, so the old one's schedulers go on working."""
    require_replaceable(optimizer)
    follow_split(optimizer)
    if isinstance(optimizer, AdamW):
        return optimizer
    if _SUCCESSOR not in vars(optimizer):
        vars(optimizer)[_SUCCESSOR] = AdamW([dict(group) for group in optimizer.param_groups])
    ours: AdamW = vars(optimizer)[_SUCCESSOR]
    ours.param_groups, ours.defaults = optimizer.param_groups, optimizer.defaults
    vars(ours).update({k: hooks for k, hooks in vars(optimizer).items() if k.endswith("hooks")})
    optimizer._opt_called = True  # type: ignore[attr-defined]
    return ours


def clip_norm(parameters: Iterable[Tensor], max_norm: float, norm_type: float) -> Tensor:
    """As PyTorch's `clip_grad_norm_`, over any number of engines and ordinary parameters."""
    if float(norm_type) != 2:
        raise ConfigError(f"The engine clips by the L2 norm only. Leave norm_type={norm_type} out.")
    given = dict.fromkeys(p for p in parameters if not (held := Held.of(p)) or held.trainable)
    offloaded = OffloadedModel.all_of(given)
    for each in offloaded:
        for name, parameter in each.model.named_parameters():
            if parameter not in given and parameter.grad is not None:
                raise UsageError(
                    f"The engine clips all of its gradients by one norm, and '{name}' was left "
                    "out. Pass all parameters of the model, and of models that share its optimizer."
                )
    engines = [each.engine for each in offloaded]
    ordinary = [p for p in given if not OffloadedModel.of(p) and p.grad is not None]
    if len(engines) == 1 and not ordinary:
        return engines[0].clip_grad_norm_(max_norm)
    norms = [engine.clip_grad_norm_(torch.inf) for engine in engines]
    total = torch.nn.utils.get_total_norm(
        [*norms, *(p.grad for p in ordinary if p.grad is not None)]
    )
    factor = float(max_norm) / (float(total) + _EPSILON)
    if 0 < factor < 1:
        for engine, norm in zip(engines, norms, strict=True):
            engine.clip_grad_norm_(factor * (float(norm) + _EPSILON))
    torch.nn.utils.clip_grads_with_norm_(ordinary, max_norm, total)
    return total
