"""Define ``StandIn``, the tensor subclass that the model sees in place of each real tensor.

A stand-in has a shape, strides, a dtype and a device, but no data. Its sizes may be ``torch.SymInt``s.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NoReturn, Protocol

import torch
from torch import fx, nn

from shapetrace.capture.sizes.env import SizeEnv
from shapetrace.capture.tensors import strides
from shapetrace.capture.tensors.addresses import Address, StorageView, no_memory
from shapetrace.capture.tensors.host import is_pinned
from shapetrace.capture.tensors.layouts import Layout, Layouts
from shapetrace.compat import internals
from shapetrace.compat.internals import make_wrapper, no_torch_function, refuse_data_pointer
from shapetrace.compat.optimizers import gradient_hooks, set_gradient_hooks
from shapetrace.compat.wrappers import is_wrapper_class
from shapetrace.dims import Dim
from shapetrace.meta import TensorMeta, TraceError, wrap_axis
from shapetrace.patches.support.layout import is_contiguous
from shapetrace.record.events import Event, Freed, Storage, new_event
from shapetrace.record.replay import Lineage

PLAIN_CLASSES = (torch.Tensor, nn.Parameter)


class Owner(Protocol):
    """Handles what a stand-in cannot answer itself: the router during the trace, and ``EscapedStandIns`` afterwards."""

    def read(self, tensor: StandIn, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def as_text(self, tensor: StandIn, spec: str) -> str: ...
    def dispatch_unseen(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class StorageLifetime:
    """Logs when a storage is freed. Every stand-in of the storage holds it, so it dies when the real storage would."""

    __slots__ = ("__del__", "storage")

    def __init__(self, storage: Storage, log: list[Event]) -> None:
        # ``__del__`` is a C callable, because a finalizer written in Python would swallow a KeyboardInterrupt.
        self.storage, self.__del__ = storage, partial(log.append, new_event(Freed, (storage,)))


def _reads(name: str) -> Callable[..., Any]:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        return self._maker.owner.read(self, name, args, kwargs)

    return method


def _has_no_memory(what: str) -> Callable[..., NoReturn]:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> NoReturn:
        raise no_memory(self._maker.size_env, what)

    return method


class StandIn(torch.Tensor):
    """A tensor without data. It answers metadata queries itself, and passes everything else to its ``Owner``."""

    # Not in ``__dict__``, which a subclass may copy from one tensor to another.
    __slots__ = ("_changes", "_elsewhere", "_layout", "_lifetime", "_maker", "_name", "_node", "_viewed")
    _maker: StandIns
    _layout: Layout
    _lifetime: StorageLifetime
    _node: fx.Node | None  # a weight gets its node when it is first used
    _name: str | None  # of a weight whose data has been replaced
    _viewed: StandIn | None  # the tensor that this one is a view of
    _changes: list[fx.Node] | None  # what autograd's version counter would count
    _elsewhere: StandIn  # once it has changed its device: holds its C++ tensor for the other one

    __qualname__ = "StandIn(torch.Tensor)"  # a library that does not import torch may look for it in ``str(type(x))``
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Only a worker thread, or code that runs after the trace, gets here: the modes take all other calls.
        if any(map(is_wrapper_class, types)):
            return NotImplemented  # the mode has let the call pass to that subclass
        first = next(stand_ins((args, kwargs)))
        return first._maker.owner.dispatch_unseen(op, args, kwargs or {})

    @property
    def _meta(self) -> TensorMeta:
        return self._layout.metas[0]

    @property
    def _whole_meta(self) -> TensorMeta:
        """Return the metadata including ``requires_grad``."""
        return self._layout.metas[self.requires_grad]

    def _alias(self) -> StandIn:
        """Return a detached alias that shares this tensor's node."""
        alias = self._maker.make(self._layout, self._lifetime, False)
        alias._node = self._node
        alias._changes = self._changes = [] if self._changes is None else self._changes
        return alias

    def _sized(self, dim: Dim) -> Any:
        size_env = self._maker.size_env
        return size_env.pin(dim) if size_env.closed else size_env.size(dim)

    def _show_layout(self) -> None:
        if self._node is not None and not self._maker.size_env.cursor.inside:
            self._maker.layouts_seen.add(self._node)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        if self._maker.size_env.closed:
            return torch.Size(map(self._sized, self._meta.shape))
        return self._layout.shape

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else _at_axis(self.shape, dim)

    def stride(self, dim: int | None = None) -> Any:
        self._show_layout()
        meta, steps = self._meta, self._meta.stride
        if strides.model_asks(self._maker.size_env):
            asked = meta.shape if dim is None else [_at_axis(meta.shape, dim)]
            steps = strides.strides(self._maker, meta, self._node, asked)
        return tuple(map(self._sized, steps)) if dim is None else self._sized(_at_axis(steps, dim))

    def storage_offset(self) -> Any:
        self._show_layout()
        return self._sized(self._meta.offset)

    def dim(self) -> int:
        return len(self._layout.shape)

    def numel(self) -> Any:
        return self._sized(self._meta.numel())

    ndimension, nelement = dim, numel
    ndim = property(dim)
    nbytes = property(lambda self: self.numel() * self.dtype.itemsize)
    dtype = property(lambda self: self._layout.metas[0][1])
    device = property(lambda self: self._layout.metas[0].device)
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_cpu = property(lambda self: self.device.type == "cpu")
    is_meta = property(lambda self: False)
    _base = property(lambda self: self._viewed)

    def get_device(self) -> int:
        return 0 if self.is_cuda else -1

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        self._show_layout()
        if strides.model_asks(self._maker.size_env):
            return strides.is_contiguous(self._maker, self._meta, self._node, memory_format)
        return is_contiguous(self._meta, memory_format)

    def is_pinned(self, device: Any = None) -> bool:
        return is_pinned(self._lifetime.storage)

    def record_stream(self, s: Any) -> None:
        """Do nothing, since a trace has no streams to wait for."""

    def __len__(self) -> int:
        if not self._layout.shape:
            raise TypeError("len() of a 0-d tensor")
        return self._maker.size_env.pin(self._meta.shape[0])

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor({self._meta})"

    def __format__(self, spec: str) -> str:
        return self._maker.owner.as_text(self, spec)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __copy__(self) -> torch.Tensor:
        return self.as_subclass(type(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._maker.owner.read(self, "detach", (), {}).__reduce_ex__(protocol)

    def untyped_storage(self) -> Any:
        return StorageView(self._maker, self._lifetime, self._maker.resizes)

    def storage(self) -> Any:
        return StorageView(self._maker, self._lifetime, None, self.dtype.itemsize)

    def data_ptr(self) -> Any:
        self._show_layout()
        meta = self._meta
        return Address(self._maker, self._lifetime.storage, meta.offset * meta.dtype.itemsize, meta.numel())

    const_data_ptr = data_ptr

    def set_(self, source: Any = None, *place: Any, **named: Any) -> Any:
        """Treat ``set_`` as an assignment to ``data`` where autograd is not involved.

        No function mode sees this call.
        """
        source = self.new_empty(0) if source is None else source
        plain = isinstance(source, torch.Tensor) and source.dtype is self.dtype and not place and not named
        if not plain or (torch.is_grad_enabled() and (self.requires_grad or source.requires_grad)):
            return super().set_(source, *place, **named)
        self.data = source
        return self

    def as_subclass(self, cls: type) -> Any:
        with internals.subclasses_off():
            alias = self.view_as(self)
        if not isinstance(alias, StandIn):
            return alias.as_subclass(cls)
        alias.__class__ = stand_in_class(cls)
        return alias

    item, tolist, numpy, __array__ = _reads("item"), _reads("tolist"), _reads("numpy"), _reads("__array__")
    __bool__ = is_nonzero = _reads("__bool__")
    __int__, __index__ = _reads("__int__"), _reads("__index__")
    __float__, __complex__ = _reads("__float__"), _reads("__complex__")
    _typed_storage = share_memory_ = _has_no_memory("storage access")
    __dlpack__ = _has_no_memory("DLPack")
    apply_ = map_ = map2_ = _has_no_memory("a Python function over elements")


def _at_axis(values: tuple[Any, ...], axis: Any) -> Any:
    if type(axis) is int and -len(values) <= axis < len(values):
        return values[axis]
    if not values:
        raise IndexError(f"dimension specified as {axis} but tensor has no dimensions")
    return values[wrap_axis(axis.__index__(), len(values))]


class _Subclassed(StandIn):
    """The base of a stand-in for a user's tensor subclass, whose ``super()`` must find the default
    ``__torch_function__``.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return vars(torch.Tensor)["__torch_function__"].__func__(cls, func, types, args, kwargs)

    @property
    def requires_grad(self) -> bool:
        with internals.functions_off():
            return super().requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        with internals.functions_off():
            torch.Tensor.requires_grad.__set__(self, flag)  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def stand_in_class(cls: type[torch.Tensor]) -> type:
    if issubclass(cls, StandIn):
        return cls
    if cls in PLAIN_CLASSES or is_wrapper_class(cls) or cls.__module__.startswith("torch._subclasses."):
        return StandIn  # the last are fake tensors, which stand for dense ones
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TraceError(
            f"{cls.__name__} has a __torch_dispatch__ but no __tensor_flatten__, so what it holds and computes cannot "
            "be known. Give it __tensor_flatten__ and __tensor_unflatten__, as torch.compile needs too"
        )
    ours = StandIn if cls.__torch_function__ is internals.no_torch_function else _Subclassed
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (cls, ours), {"_users_class": cls, "__repr__": StandIn.__repr__})


def has_own_behaviour(cls: type) -> bool:
    """Return whether this is a user's tensor subclass."""
    return cls not in PLAIN_CLASSES and not issubclass(cls, (nn.UninitializedParameter, nn.UninitializedBuffer))


class StandIns:
    """Makes the stand-ins of one run.

    With ``sizes_in_cpp``, each stores its sizes in its ``TensorImpl``, as autograd needs. Otherwise C++ must ask Python
    for them, which costs nothing until it does.
    """

    def __init__(
        self,
        size_env: SizeEnv,
        lineage: Lineage,
        layouts_seen: set[fx.Node],
        owner: Callable[[], Owner],
        sizes_in_cpp: bool,
        resizes: list[Event] | None,
    ) -> None:
        """``owner`` returns the router, which is built later because it needs this object."""
        self.size_env, self.lineage, self.layouts = size_env, lineage, Layouts(size_env)
        self._owner, self._sizes_in_cpp = owner, sizes_in_cpp
        self.resizes = resizes  # on a mesh, the log for storages that are resized
        self.layouts_seen = layouts_seen  # the tensors whose strides the model's Python has asked about
        self.unused_address: TraceError | None = None  # ends the trace, unless the model compares the address

    @property
    def owner(self) -> Owner:
        return self._owner()

    def close(self, owner: Owner) -> None:
        """Hand the stand-ins that outlive the run to another owner."""
        self._owner = lambda: owner
        self.layouts.close()

    def make(self, layout: Layout, lifetime: StorageLifetime, requires_grad: bool, cls: type = StandIn) -> StandIn:
        if not self._sizes_in_cpp:
            dtype, device = layout.metas[0][1], layout.underneath
            tensor = make_wrapper(
                cls, (), None, None, None, dtype, torch.strided, device, False, requires_grad, "sizes"
            )
            refuse_data_pointer(tensor)
        elif internals.makes_ordinary_tensors():
            # Handing symbolic sizes to C++ takes four times as long as copying a tensor that has them.
            if layout.pattern is None:
                layout.pattern = internals.without_python(_with_sizes(layout, StandIn, False))
            tensor = internals.wrapper_like(layout.pattern, cls, requires_grad)
        else:
            tensor = _with_sizes(layout, cls, requires_grad)
        if layout.is_lazy:
            internals.mark_lazy(tensor, layout.metas[0].dtype)
        tensor._maker, tensor._layout, tensor._lifetime = self, layout, lifetime
        tensor._node = tensor._name = tensor._viewed = tensor._changes = None
        return tensor

    def change_layout(self, tensor: StandIn, layout: Layout) -> None:
        """Change a tensor's shape or strides in place, as ``t_`` and ``resize_`` do."""
        old, tensor._layout = tensor._layout, layout
        if old.underneath is not layout.underneath:
            self._change_device(tensor)
        if self._sizes_in_cpp or old.metas[0].dtype is not layout.metas[0].dtype:
            with internals.functions_off(), internals.dispatch_off():
                torch.Tensor.data.__set__(tensor, self.make(layout, tensor._lifetime, False))  # type: ignore[attr-defined]

    def _change_device(self, tensor: StandIn) -> None:
        """Swap the C++ tensor, which cannot go between ``cpu`` and ``meta``.

        The old one is kept for the way back, since autograd may be about to accumulate a gradient in it.
        """
        with internals.functions_off(), internals.dispatch_off():
            if not hasattr(tensor, "_elsewhere"):
                nowhere = StorageLifetime(tensor._lifetime.storage, [])
                tensor._elsewhere = self.make(tensor._layout, nowhere, False)  # noqa: SLF001
            requires_grad = tensor.requires_grad
            internals.swap_impls(tensor, tensor._elsewhere)  # noqa: SLF001
            tensor.requires_grad = requires_grad
            set_gradient_hooks(tensor, *gradient_hooks(tensor))

    @contextmanager
    def with_sizes(self) -> Iterator[None]:
        outer, self._sizes_in_cpp = self._sizes_in_cpp, True
        try:
            yield
        finally:
            self._sizes_in_cpp = outer


def _with_sizes(layout: Layout, cls: type, requires_grad: bool) -> StandIn:
    tensor = make_wrapper(
        cls, layout.shape, layout.stride, layout.offset, None, layout.metas[0].dtype, torch.strided,
        layout.underneath, False, requires_grad, storage_size=0,
    )  # fmt: skip
    refuse_data_pointer(tensor)
    return tensor


def stand_ins(value: Any) -> Iterator[StandIn]:
    """Yield the stand-ins in a call's arguments or result, depth first."""
    if isinstance(value, StandIn):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from stand_ins(item)
