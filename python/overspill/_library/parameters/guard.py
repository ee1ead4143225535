"""A tensor that has a shape but no memory, and gets its values when an operation needs them.

Note [Guards]
A weight's guard never turns into an ordinary tensor, and its views are guards too. So what holds
one, autograd's saved tensors included, asks for the values again at each use. No use can be missed,
and memory that is lent for one operation is never reachable after it. Freeing and refilling a real
storage would need hooks that foresee every use, and a unit's side outputs escape those. Code that
needs real tensors for longer gets them another way: see Note [Lent weights].
"""

from __future__ import annotations

import abc
import copy
import functools
import weakref
from collections.abc import Callable
from inspect import currentframe
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from overspill._core import UsageError
from overspill._support.frames import hide_from_compiler
from overspill._support.interrupts import with_cleanup

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_aten = torch.ops.aten
_SAME_VIEW = (_aten.detach.default, _aten.alias.default)
_DETACH = _aten.detach.default
_TRANSPOSE = _aten.t.default
_SET = _aten.set_.source_Tensor

#: Most uses of a weight are one of these. They take no lists and only write new memory.
_PRODUCTS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.mul.Tensor)
_TENSOR: Any = torch._C.TensorBase
_STRIDED = torch.strided
_make_tensor: Any = Tensor._make_wrapper_subclass
_VIEWS_BETWEEN_SWEEPS = 32


class Geometry(NamedTuple):
    """A view of a contiguous array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Geometry:
        return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def within(self, array: Tensor, start: int = 0) -> Tensor:
        return array.as_strided(self.shape, self.strides, start + self.offset)


class Backing(abc.ABC):
    """Supplies the values behind a guard and its views, as one contiguous array."""

    def __init__(self, name: str, shape: torch.Size, dtype: torch.dtype, device: torch.device):
        self.name = name
        self.device = device
        self.dtype = dtype
        with torch.inference_mode(False):
            self.meta = torch.empty(shape, dtype=dtype, device="meta")
        self.whole = Geometry.of(self.meta)
        self._views: list[weakref.ref[Guard]] = []
        self._most_views = _VIEWS_BETWEEN_SWEEPS

    def note_view(self, guard: Guard) -> None:
        """Most operations call this, and a weak set would take several times as long."""
        self._views.append(weakref.ref(guard))
        if len(self._views) > self._most_views:
            self._views = [view for view in self._views if view() is not None]
            self._most_views = 2 * len(self._views) + _VIEWS_BETWEEN_SWEEPS

    def views(self) -> list[Guard]:
        """The live guards of these values."""
        alive = (view() for view in self._views)
        return [
            guard for guard in alive if isinstance(guard, Guard) and guard.backing.stands_for(self)
        ]

    def stands_for(self, other: object) -> bool:
        """Whether it shows the other backing's values."""
        return other is self

    def note_data(self, data: Guard) -> None:  # noqa: B027
        """Hears of each `data` that is handed out."""

    def release_views(self) -> None:  # noqa: B027
        """Before the parameter gets other memory: its views are to keep the present values."""

    @abc.abstractmethod
    def lend(self, guards: list[Guard], loan: Loan) -> None:
        """Puts the values of this backing's guards in the loan, and may add those of the others."""

    @abc.abstractmethod
    def read(self) -> Tensor:
        """A copy of the values."""

    @abc.abstractmethod
    def write(self, values: Tensor) -> None: ...

    def exclusively(self, edit: Callable[[], Any]) -> Any:
        """Runs an edit, from reading the values to writing them, with no other thread between."""
        return edit()

    def check_edit(self, values: Tensor) -> None:  # noqa: B027
        """Raises if these values may not be written."""

    @abc.abstractmethod
    def assign(self, guard: Guard, value: Tensor) -> None:
        """Does `guard.data = value`."""

    @abc.abstractmethod
    def real_view(self, geometry: Geometry) -> Tensor:
        """The values, at an address that is valid until the running call of their unit ends."""

    def storage(self) -> torch.UntypedStorage:
        raise no_memory(self)

    def for_saver(self, guard: Guard) -> Tensor | None:
        """The values at a lasting address, if the caller only writes them to a file."""
        return None

    def lend_quickly(self, guard: Guard, first: bool) -> Tensor | None:
        """The values of one guard of a product, or None if the product needs a `Loan`."""
        return None

    def postpone(self, func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """The operation's result, if it can be given without the values, or NotImplemented."""
        return NotImplemented

    def keep_own_hook_last(self, guard: Guard) -> None:  # noqa: B027
        """The hook that takes the gradient away must run after the user's."""

    def duplicate(self, guard: Guard) -> Tensor:
        return guard.detach().clone()

    def copy_to_save(self, guard: Guard) -> Tensor:
        return guard.geometry.within(self.read())

    def gradient(self, guard: Guard) -> Tensor | None:
        gradient: Tensor | None = _TENSOR.grad.__get__(guard)
        return gradient

    def set_gradient(self, guard: Guard, value: Tensor | None) -> None:
        _TENSOR.grad.__set__(guard, value)


class Loan:
    """The real tensors that stand in for guards during one operation."""

    def __init__(self, func: OpOverload) -> None:
        self.values: dict[int, Tensor] = {}
        self.may_keep_arguments = _may_keep_arguments(func)
        self.borrowed_storages: list[int] = []
        #: Cleanups. They run last to first, and perhaps twice. See Note [Ctrl-C].
        self.afterwards: list[Callable[[], None]] = []
        self.frame: FrameType | None = None

    def run(self, func: OpOverload, args: Args, kwargs: Kwargs, guards: list[Guard]) -> Any:
        def operate() -> Any:
            for guard in guards:
                if id(guard) not in self.values:
                    guard.backing.lend(guards, self)
            real_kwargs = map_tensors(self.value_of, kwargs) if kwargs else kwargs
            return map_tensors(self.detach, func(*map_tensors(self.value_of, args), **real_kwargs))

        self.frame = currentframe()
        return with_cleanup(operate, self._end)

    def _end(self) -> None:
        self.frame = None
        self.values.clear()
        while self.afterwards:
            try:
                self.afterwards[-1]()
            except Exception:  # It would only fail again, and keep the others from running.
                self.afterwards.pop()
                self._end()
                raise
            self.afterwards.pop()

    def value_of(self, tensor: Tensor) -> Tensor:
        return self.values.get(id(tensor), tensor)

    def detach(self, result: Tensor) -> Tensor:
        """Copies a result that is in a slot. Some operations return a view undeclared."""
        if isinstance(result, Guard) or result.layout != torch.strided:
            return result
        borrowed = result.untyped_storage().data_ptr() in self.borrowed_storages
        return result.clone() if borrowed else result


class Guard(Tensor):
    """See Note [Guards]."""

    backing: Backing
    geometry: Geometry
    #: Whether it is another guard's `data`.
    is_data = False

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Guard], backing: Backing, geometry: Geometry | None = None) -> Guard:
        return _new_guard(backing, geometry or backing.whole, cls)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        # These two fast paths cover all five operations of a linear layer in a step.
        if (func is _TRANSPOSE or func is _DETACH) and not torch.is_inference_mode_enabled():
            base = args[0]
            return _new_guard(
                base.backing, _transposed(base.geometry) if func is _TRANSPOSE else base.geometry
            )
        if func in _PRODUCTS and not kwargs:
            result = _product(func, args)
            if result is not NotImplemented:
                return result
        kwargs = kwargs or {}
        if func.is_view and isinstance(args[0], Guard):
            result = _view(func, args, kwargs)
            if result is not NotImplemented:
                return result
        if func is _SET and (result := _set(*args)) is not NotImplemented:
            return result
        guards = guards_in(args) + guards_in(kwargs) if kwargs else guards_in(args)
        if "c10d" in func.namespace:
            return _collective(func, args, kwargs)
        result = guards[0].backing.postpone(func, args, kwargs)
        if result is not NotImplemented:
            return result
        edited = guards_in(written_arguments(func, args, kwargs)) if _is_mutable(func) else []
        if not edited:
            return Loan(func).run(func, args, kwargs, guards)
        return edited[0].backing.exclusively(lambda: _edit(func, args, kwargs, guards, edited))

    @property
    def data(self) -> Tensor:
        data: Guard = _TENSOR.data.__get__(self)
        data.is_data = True
        self.backing.note_data(data)
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        if not self.is_same_view(value):
            self.backing.assign(self, value)

    @property
    def grad(self) -> Tensor | None:
        return self.backing.gradient(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        self.backing.set_gradient(self, value)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        handle = super().register_post_accumulate_grad_hook(hook)
        self.backing.keep_own_hook_last(self)
        return handle

    def data_ptr(self) -> int:
        if (values := self.backing.for_saver(self)) is not None:
            return values.data_ptr()
        try:
            return self.backing.real_view(self.geometry).data_ptr()
        except UsageError as error:
            raise _NoAddress(*error.args) from None

    def const_data_ptr(self) -> int:
        return self.data_ptr()

    def __dlpack__(self, **options: Any) -> Any:
        if self.requires_grad:
            raise BufferError("Cannot export a tensor that requires a gradient. Use its detach().")
        # The consumer gets a copy, since it may keep the address after the lease ends.
        return self.backing.real_view(self.geometry).clone().__dlpack__(**options)

    def untyped_storage(self) -> torch.UntypedStorage:
        values = self.backing.for_saver(self)
        return self.backing.storage() if values is None else values.untyped_storage()

    def tolist(self) -> Any:
        return self.in_memory().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.in_memory().numpy(force=force)
        array.flags.writeable = False  # Writing to a copy would be lost.
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<offloaded {self.backing.name}: {list(self.shape)}, {self.dtype}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = self._like_self(self.backing.duplicate(self))
        result.__dict__.update(copy.deepcopy(attributes_of(self), memo))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self.backing.copy_to_save(self)).__reduce_ex__(protocol)

    def is_same_view(self, other: Tensor) -> bool:
        same = isinstance(other, Guard) and other.backing.stands_for(self.backing)
        return same and other.geometry == self.geometry  # type: ignore[attr-defined]

    def in_memory(self) -> Tensor:
        """An ordinary copy. Before offload, `clone` would return another guard."""
        return torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(self)

    def _like_self(self, values: Tensor) -> Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)


hide_from_compiler(Guard.__torch_dispatch__.__func__, callees=True)  # type: ignore[attr-defined]


def _new_guard(backing: Backing, geometry: Geometry, kind: type[Guard] = Guard) -> Guard:
    shape, strides, offset = geometry
    guard: Guard = _make_tensor(
        kind, shape, strides, offset, None, backing.dtype, _STRIDED, backing.device
    )
    if backing.name.endswith("weight_ih_l0"):
        # cuDNN's recurrent layers inspect the storage of this weight, which the full check forbids.
        torch._C._set_throw_on_mutable_data_ptr(guard)
    else:
        forbid_address(guard)
    guard.__dict__ = {"backing": backing, "geometry": geometry}
    backing.note_view(guard)
    return guard


def forbid_address(tensor: Tensor) -> None:
    """C++ would otherwise get a null pointer, which many kernels read as "no such argument"."""
    torch._C._set_storage_data_ptr_access_error_msg(
        torch._C._storage_address(tensor),  # type: ignore[attr-defined]
        "An offloaded tensor has no data pointer. Give the extension a clone() of it, or register "
        "the function as an operator of torch.library. To make it another tensor's `data`, assign "
        "a clone() too.",
    )


class _NoAddress(UsageError, NotImplementedError):
    """PEFT compares addresses to find ties after a merge, and goes on if it gets this type."""


def no_memory(backing: Backing) -> UsageError:
    return UsageError(
        f"'{backing.name}' is offloaded, so it has no memory of its own to point to. To save the "
        "weights, call save_pretrained, torch.save or Engine.export. For a copy of one, call its "
        "clone(). Give torch.export a copy.deepcopy of the model."
    )


def require_alike(guard: Guard, value: Tensor) -> None:
    if (value.shape, value.dtype, value.device) != (guard.shape, guard.dtype, guard.device):
        raise UsageError(
            f"'{guard.backing.name}' is offloaded, so its shape, dtype and device are fixed. "
            "Resize or convert the model before offload, and do not move it."
        )


def become(parameter: Tensor, value: Tensor) -> None:
    """Turns the parameter into `value` in place, so every reference to it sees the change."""
    new = torch.nn.Parameter(value, parameter.requires_grad)
    attributes = attributes_of(parameter) | new.__dict__
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    # torch.utils.swap_tensors refuses tensors with weak references, as recurrent layers keep.
    torch._C._swap_tensor_impl(parameter, new)
    if not (isinstance(parameter, Guard) and isinstance(new, Guard)):  # A subclass of Guard stays.
        parameter.__class__, new.__class__ = new.__class__, parameter.__class__
    parameter.__dict__ = attributes
    if hooks[0] is not None:
        parameter._backward_hooks = hooks[0]
    if hooks[1] is not None:
        parameter._post_accumulate_grad_hooks = hooks[1]


def make_ordinary(view: Tensor, values: Tensor) -> None:
    """Turns the view into an ordinary tensor in place, unless autograd refers to it."""
    if view._use_count() == 1 and not view.requires_grad:
        torch._C._swap_tensor_impl(view, values)
        view.__class__, values.__class__ = values.__class__, view.__class__
        view.__dict__, values.__dict__ = attributes_of(view), view.__dict__


def was_assigned_as_data(guard: Guard) -> bool:
    """`tensor.data = guard` cannot be intercepted. It shares the guard's empty storage."""
    storage = torch._C._storage_address(guard)  # type: ignore[attr-defined]
    return torch._C._storage_Use_Count(storage) > 1


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def guards_in(values: Args | list[Any] | Kwargs) -> list[Guard]:
    found = []
    for item in values.values() if isinstance(values, dict) else values:
        if type(item) in (list, tuple, dict):
            found += guards_in(item)
        elif isinstance(item, Guard):
            found.append(item)
    return found


@functools.cache
def _is_mutable(func: OpOverload) -> bool:
    return func._schema.is_mutable


@functools.cache
def _may_keep_arguments(func: OpOverload) -> bool:
    """`set_` keeps its argument, and an operation of an extension might."""
    return func.namespace != "aten" or torch.Tag.inplace_view in func.tags


def written_arguments(func: OpOverload, args: Args, kwargs: Kwargs) -> list[Any]:
    written = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], Guard):
        raise UsageError(
            f"{func} cannot reshape the offloaded '{args[0].backing.name}' in place. Use the form "
            "that returns a new view, or do this before offload."
        )
    return written


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """The attributes that the user and other libraries have set."""
    own = ("backing", "geometry", "is_data", "addressed", "_is_param")
    return {k: v for k, v in tensor.__dict__.items() if k not in own}


def _edit(
    func: OpOverload, args: Args, kwargs: Kwargs, guards: list[Guard], edited: list[Guard]
) -> Any:
    """Works on whole copies, and writes none of them back until all have been checked."""
    loan = Loan(func)
    wholes = {
        backing: backing.read() for backing in dict.fromkeys(guard.backing for guard in edited)
    }
    for guard in guards:
        if guard.backing in wholes:
            loan.values[id(guard)] = guard.geometry.within(wholes[guard.backing])
    targets = [(guard, loan.value_of(guard)) for guard in edited]
    result = loan.run(func, args, kwargs, guards)
    for guard, target in targets:
        if target.shape != guard.shape:
            raise UsageError(
                f"{func} would resize the offloaded '{guard.backing.name}'. Give it a result of "
                "the same shape, or do this before offload."
            )
    for backing, values in wholes.items():
        backing.check_edit(values)
    for backing, values in wholes.items():
        backing.write(values)
    originals = {id(target): guard for guard, target in targets}
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _collective(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Runs a collective on copies, since it outlasts the call and does not declare its writes."""
    name = func._schema.name.partition("::")[2]
    targets = guards_in(args[:1]) if name.endswith("_") else []
    copies = {id(guard): guard.in_memory() for guard in guards_in([args, kwargs])}
    if not targets or name == "broadcast_":
        args, kwargs = map_tensors(lambda t: copies.get(id(t), t), (args, kwargs))
        result = func(*args, **kwargs)
        if targets and func.namespace == "c10d":
            torch.distributed.Work.unbox(result[1]).wait()
            targets = [guard for guard in targets if not copies[id(guard)].equal(guard)]
        if not targets:  # Ranks have the same weights, so a broadcast among them changes none.
            return result
    raise UsageError(
        f"The collective {name.strip('_')} cannot write to the offloaded "
        f"'{targets[0].backing.name}'. Give it a clone, and copy_ that back on every rank."
    )


@functools.lru_cache(1 << 12)
def _transposed(geometry: Geometry) -> Geometry:
    if len(geometry.shape) > 2:
        raise RuntimeError(f"t() expects at most 2 dimensions, not {len(geometry.shape)}")
    return Geometry(geometry.shape[::-1], geometry.strides[::-1], geometry.offset)


def _set(target: Tensor, source: Tensor) -> Any:
    """A parametrization gives a parameter its values with `set_`, often the ones that it has."""
    if not isinstance(target, Guard):
        return NotImplemented
    if target.is_same_view(source):
        return target
    alike = (source.shape, source.dtype) == (target.shape, target.dtype)
    if not alike or not isinstance(target, torch.nn.Parameter):
        return NotImplemented
    target.backing.release_views()
    Guard.__torch_dispatch__(_aten.copy_.default, (), (target, source))
    return target


def _product(func: OpOverload, args: Args) -> Any:
    """Runs a product without a `Loan`, which saves a third of the overhead."""
    real, first = [], True
    for item in args:
        if isinstance(item, Guard):
            item, first = item.backing.lend_quickly(item, first), False
            if item is None:
                return NotImplemented
        real.append(item)
    return func._op(*real)


def _view(func: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    base: Guard = args[0]
    if torch.is_inference_mode_enabled():
        # Inference mode sends us `reshape` and the like whole. Each may be a view or a copy.
        if func not in _SAME_VIEW and func.has_kernel_for_dispatch_key(_COMPOSITE):
            return func.decompose(*args, **kwargs)
        if not base.is_inference():
            with torch.inference_mode(False):
                return _view(func, args, kwargs)
    if func in _SAME_VIEW:
        return Guard(base.backing, base.geometry)
    shapes = func(base.geometry.within(base.backing.meta), *args[1:], **kwargs)
    if isinstance(shapes, Tensor) and shapes.dtype != base.dtype:
        return NotImplemented
    return map_tensors(lambda view: Guard(base.backing, Geometry.of(view)), shapes)
