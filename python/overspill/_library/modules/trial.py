"""Tries a module on made-up tokens, to find whether slices give its result and save memory.

The trial changes nothing: it restores the module's attributes and the random state, and it never
runs backward. It needs no other rank. When in doubt it says no, which only costs memory.
"""

from __future__ import annotations

import copy
import math
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from overspill import _core
from overspill._library.activations.saved_tensors import with_hooks
from overspill._library.modules.tokens import TokenCall, joined
from overspill._library.parameters.guard import Guard

#: The short sample's length. It is prime, so that no layer is likely to have a size like it.
_SHORT = 37
#: The long sample has two slices' tokens, and at least this many.
_LEAST_LONG = 256
#: How far rounding may move a token's result in fp32, relative to its norm.
_FP32_ROUNDING = 1e-4


class _Unsliceable(Exception):
    """The module has done something that slices would change."""


def slices_are_right(
    module: nn.Module, forward: Callable[..., Any], call: TokenCall, size: int
) -> bool:
    device = call.tensors[0].device
    python_state = random.getstate()
    try:
        with (
            _disable_current_modes(),  # Selective checkpointing would record the trial.
            torch.inference_mode(False),
            torch.random.fork_rng([] if device.type == "cpu" else [device]),
        ):
            drawn = _random_state(device)
            with_hooks(lambda _: None, _never, _Trial(module, forward, call, size).run)
            return drawn == _random_state(device)  # Dropout is off, and other noise may be shared.
    except (_core.Error, torch.OutOfMemoryError):
        raise
    except Exception:  # A module may raise anything on inputs that it does not expect.
        return False
    finally:
        random.setstate(python_state)


def _never(_: None) -> Tensor:
    raise _Unsliceable


def _require(condition: Any) -> None:
    if not condition:
        raise _Unsliceable


def _random_state(device: torch.device) -> object:
    on_gpu = None if device.type == "cpu" else torch.cuda.get_rng_state(device).tolist()
    return torch.get_rng_state().tolist(), on_gpu, random.getstate()


class _Trial:
    def __init__(
        self, module: nn.Module, forward: Callable[..., Any], call: TokenCall, size: int
    ) -> None:
        self._module, self._forward, self._call = module, forward, call
        self._long = max(2 * size, _LEAST_LONG)
        self._device = call.tensors[0].device
        self._generator = torch.Generator(self._device).manual_seed(0)
        #: A sample's shape before its length: nothing, one sequence or two.
        self._batch = tuple(min(2, count) for count in call.shape[:-1])
        dtypes = [t.dtype for t in (*call.tensors, *module.parameters()) if t.is_floating_point()]
        if torch.is_autocast_enabled(self._device.type):
            dtypes.append(torch.get_autocast_dtype(self._device.type))
        self._rounding = max(_FP32_ROUNDING, *(2 * torch.finfo(dtype).eps for dtype in dtypes))

    def run(self) -> None:
        with _sandbox(self._module, self._noise_like), torch.enable_grad():
            self._require_separate_tokens()
            with _Watcher(), torch.no_grad():
                # A small input shows a term that depends on the position.
                for scale in (1, 1e-3):
                    self._require_same_in_slices(self._sample((*self._batch, _SHORT), scale))
                # One token, repeated, overflows an expert's capacity.
                long = self._sample((*(1 for _ in self._batch), self._long))
                for tensor in long:
                    tokens = tensor.flatten(0, len(self._batch))
                    tokens[1 : self._long * 3 // 4] = tokens[0]
                self._require_same_in_slices(long)
            with _Watcher():
                self._require_a_gain()

    def _noise_like(self, like: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        noise = torch.empty(shape or like.shape, dtype=like.dtype, device=self._device)
        return noise.normal_(generator=self._generator)

    def _sample(self, shape: tuple[int, ...], scale: float = 1) -> list[Tensor]:
        """Random floats. Other values, such as the numbers of experts, come from real tokens."""
        sample = []
        for real in self._call.tensors:
            sizes = (*shape, *real.shape[len(shape) :])
            if real.is_floating_point():
                sample.append(self._noise_like(real, sizes).mul_(scale))
            else:
                rows = real.flatten(0, len(shape) - 1)
                chosen = torch.arange(math.prod(shape), device=real.device) % len(rows)
                sample.append(rows[chosen].view(sizes))
        return sample

    def _result(self, tensors: list[Tensor]) -> Any:
        versions = [tensor._version for tensor in tensors]
        args, kwargs = self._call.arguments(tensors)
        result = self._forward(*args, **kwargs)
        _require(versions == [tensor._version for tensor in tensors])
        return result

    def _by_token(self, result: Any, shape: tuple[int, ...]) -> list[Tensor]:
        """Each tensor of a result, with a row for each token."""
        parts = [t for t in (result if type(result) is tuple else [result]) if t is not None]
        _require(parts and all(type(t) is Tensor and t.shape[: len(shape)] == shape for t in parts))
        return [part.reshape(math.prod(shape), -1) for part in parts]

    def _require_separate_tokens(self) -> None:
        """All tokens but three are NaN, which spreads through any sum, however small its weight."""
        shape = (*self._batch, _SHORT)
        poisoned = torch.ones(math.prod(shape), dtype=torch.bool, device=self._device)
        poisoned[[0, _SHORT // 2, -1]] = False
        sample = self._sample(shape)
        for tensor in filter(Tensor.is_floating_point, sample):
            tensor.flatten(0, len(shape) - 1)[poisoned] = math.nan
        del tensor
        watcher = _Watcher(poisoned_tokens={_SHORT, math.prod(shape)})
        watcher.derived += map(weakref.ref, filter(Tensor.is_floating_point, sample))
        with watcher:
            result = self._result(sample)
        _require(all(part[~poisoned].isfinite().all() for part in self._by_token(result, shape)))
        del result, sample
        # A tensor that is still alive was stored somewhere, perhaps for a loss.
        _require(all(tensor() is None for tensor in watcher.derived))

    def _require_same_in_slices(self, sample: list[Tensor]) -> None:
        shape = tuple(sample[0].shape[: len(self._call.shape)])
        whole = self._by_token(self._result(sample), shape)
        sliced = joined(list(map(self._result, self._call.split(sample, 3))), shape)
        for wanted, got in zip(whole, self._by_token(sliced, shape), strict=True):
            _require(wanted.dtype == got.dtype and wanted.shape == got.shape)
            errors, sizes = ((t.float().norm(dim=1)) for t in (got - wanted, wanted))
            _require((errors <= self._rounding * torch.maximum(sizes, sizes.mean())).all())

    def _require_a_gain(self) -> None:
        """For each token, the module must save clearly more than its input, which slices keep."""
        short, long = (self._saved_bytes((*self._batch, n * _SHORT)) for n in (1, 2))
        _require(long[0] - short[0] >= 1.5 * (long[1] - short[1]))

    def _saved_bytes(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The bytes that a sample saves for backward, and those of the sample."""
        storages = {}

        def note(tensor: Tensor) -> None:
            if type(tensor) is Tensor:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        sample = [t.requires_grad_(t.is_floating_point()) for t in self._sample(shape)]
        with_hooks(note, _never, lambda: self._result(sample))
        return sum(s.nbytes() for s in storages.values()), sum(t.nbytes for t in sample)


class _Watcher(TorchFunctionMode):
    """Turns dropout off, and stops the module before it does what a trial or a slice must not."""

    def __init__(self, poisoned_tokens: set[int] | None = None) -> None:
        """`poisoned_tokens` has the sizes of a dimension of tokens, if the input holds NaNs."""
        super().__init__()
        self._tokens = poisoned_tokens
        #: The tensors that have been computed from the poisoned input.
        self.derived: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if func is nn.functional.dropout:
            _require(not self._tokens or not self._tokens.isdisjoint(args[0].shape))
            return first
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        _require(not isinstance(first if writes else kwargs.get("out"), Guard))
        _require("distributed" not in (getattr(func, "__module__", None) or ""))
        result = func(*args, **kwargs)
        if self._tokens:
            for tensor in tree_leaves(list(result) if isinstance(result, tuple) else result):
                self._inspect(tensor, first)
        return result

    def _inspect(self, tensor: object, source: object) -> None:
        if not isinstance(tensor, Tensor) or type(tensor) is not Tensor:
            return
        if not tensor.is_floating_point():
            # This is a router. Its choice for a token may depend on the others, but only at times.
            is_derived = any(source is each() for each in self.derived if each() is not None)
            _require(tensor.dtype is torch.bool or not is_derived)
        elif tensor.isnan().any():
            _require(tensor.dim())  # A scalar of all the tokens, such as a balancing loss.
            self.derived.append(weakref.ref(tensor))


_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


class _FixedChildren(dict[str, Any]):
    """A module that changes its children as it runs, as a parametrization does, must run whole."""

    def __setitem__(self, *_: Any) -> None:
        raise _Unsliceable

    __delitem__ = __setitem__


@contextmanager
def _sandbox(module: nn.Module, noise_like: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Gives the layers copies of their attributes and buffers, and refuses a change to those."""
    originals = {layer: vars(layer).copy() for layer in module.modules()}
    classes = {layer: type(layer) for layer in originals}
    try:
        for layer, attributes in originals.items():
            vars(layer).update(_copied(_state_in(attributes)))
            vars(layer)["_modules"] = _FixedChildren(layer._modules)
            # A trained weight that is still zero would hide the branch behind it.
            vars(layer)["_parameters"] = {
                name: noise_like(p) if p is not None and p.requires_grad and not p.any() else p
                for name, p in layer._parameters.items()
            }
        yield
        _require(all(_same(_state_in(vars(m)), _state_in(old)) for m, old in originals.items()))
    finally:
        for layer, attributes in originals.items():
            for name in vars(layer).keys() - attributes.keys():
                del vars(layer)[name]
            vars(layer).update(attributes)
            object.__setattr__(layer, "__class__", classes[layer])


def _state_in(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in attributes.items() if name not in ("_parameters", "_modules")}


def _copied(value: Any) -> Any:
    if type(value) is Tensor:
        return value.clone()
    if not isinstance(value, list | dict | set):
        return value
    result = copy.copy(value)
    if not isinstance(result, set):
        for key in range(len(result)) if isinstance(result, list) else list(result):
            result[key] = _copied(result[key])
    return result


def _same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Tensor):
        return bool(one.dtype == other.dtype and torch.equal(one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)
