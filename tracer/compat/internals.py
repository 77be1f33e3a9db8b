"""Torch's private functions for modes, wrapper tensors, autograd and schemas."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shapetrace.compat.cuda import real_cuda

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])

OpOverload, OpOverloadPacket = torch._ops.OpOverload, torch._ops.OpOverloadPacket
OPS = (OpOverload, OpOverloadPacket)
make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
_make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
no_torch_function: Any = _C._disabled_torch_function_impl
functions_off = _C.DisableTorchFunction
subclasses_off = _C.DisableTorchFunctionSubclass
subclasses_on = _C._is_torch_function_enabled
functions_on = _C._EnableTorchFunction
dispatch_off = _C._DisableTorchDispatch
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
any_autocast = _C._is_any_autocast_enabled
transforms_active = _C._are_functorch_transforms_active
set_grad_enabled = _C._set_grad_enabled
forward_grad_enabled = _C._is_fwd_grad_enabled
next_autograd_number = _C._autograd._get_sequence_nr
swap_impls = _C._swap_tensor_impl
refuse_data_pointer = _C._set_throw_on_mutable_data_ptr
check: Callable[..., None] = torch._check  # a condition on the symbolic ints of ``torch.export``
check_tensor: Callable[..., None] = torch._assert_async
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
shape_as_tensor, traceable_assert = torch._shape_as_tensor, torch._assert
CONSTANT_ANSWERS: dict[Any, bool] = {
    torch._has_compatible_shallow_copy_type: True,  # ``Module.to`` asks this, and then assigns to ``.data``
    torch._nested_tensor_from_mask_left_aligned: False,  # asked on the way to a fast path that any mode turns off
}


class DispatchMode(TorchDispatchMode):
    """Hands every ATen call to ``handler(op, args, kwargs)``."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler
        self.lets_pass: Callable[[type], bool] | None = None  # to a subclass, whose own calls then come here


def never_compiled(function: _F) -> _F:
    """As ``torch.compiler.disable``, which imports dynamo. A model may do that, and compile, in mid-trace."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@never_compiled
def _hand_over(self: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if self.lets_pass is not None and any(map(self.lets_pass, types)):
        return NotImplemented
    return self.handler(op, args, kwargs or {})


# Set afterwards: in the class body, torch would wrap it in a decorator that imports the whole of dynamo.
DispatchMode.__torch_dispatch__ = _hand_over  # type: ignore[method-assign]


@contextmanager
def only_modes(function_mode: Any = None, dispatch_mode: Any = None) -> Iterator[None]:
    """Set this thread's torch modes aside, for these or none. Entering a mode with ``with`` changes global flags."""
    functions = [pop_function_mode() for _ in range(_C._len_torch_function_stack())]
    dispatches = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    try:
        if function_mode is not None:
            push_function_mode(function_mode)
        if dispatch_mode is not None:
            _C._push_on_torch_dispatch_stack(dispatch_mode)
        yield
    finally:
        for _ in range(_C._len_torch_function_stack()):
            pop_function_mode()
        for _ in range(_C._len_torch_dispatch_stack()):
            _C._pop_torch_dispatch_stack(None)
        for mode in reversed(functions):
            push_function_mode(mode)
        for mode in reversed(dispatches):
            _C._push_on_torch_dispatch_stack(mode)


@contextmanager
def real_torch() -> Iterator[None]:
    """Plain eager PyTorch, even from inside a dispatch, where torch has most of its layers turned off."""
    excluded = _C._dispatch_tls_local_exclude_set()
    for key in ("Python", "PythonTLSSnapshot", "ADInplaceOrView", "BackendSelect", "Conjugate", "Negative"):
        excluded = excluded.remove(getattr(_C.DispatchKey, key))
    with only_modes(), real_cuda(), _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
        yield


def has_function_mode() -> bool:
    return _C._len_torch_function_stack() > 0


def makes_ordinary_tensors() -> bool:
    """False in inference mode and under ``torch.func``, where a new tensor has other dispatch keys."""
    return not (torch.is_inference_mode_enabled() or transforms_active())


def without_python(wrapper: torch.Tensor) -> torch.Tensor:
    """A plain tensor with a wrapper's metadata."""
    with functions_off(), dispatch_off():
        return wrapper.data


def wrapper_like(pattern: torch.Tensor, cls: type, requires_grad: bool) -> Any:
    """It shares the pattern's storage, which has no memory. Its version counter is its own."""
    with functions_off(), dispatch_off():
        return _make_subclass(cls, pattern.data, requires_grad)


def run_backward(start: torch.Tensor, gradient: torch.Tensor) -> None:
    """``torch.autograd.backward``, less its check of the gradient's shape, which imports sympy."""
    engine = torch.autograd.graph._engine_run_backward
    engine((start,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def unseen_hooks(pack: Callable[..., Any], unpack: Callable[..., Any]) -> torch.autograd.graph.saved_tensors_hooks:
    """Hooks on saved tensors that a selective checkpoint does not take for the user's, and warn about."""
    marked: Any = partial(pack)
    marked._checkpoint_internal, marked._user_hooks = True, None
    return torch.autograd.graph.saved_tensors_hooks(marked, unpack)


def in_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def running_autograd_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def running_autograd_name() -> str:
    """The name of the autograd node whose backward is running, such as "SortBackward0"."""
    node = _C._current_autograd_node()
    return "" if node is None else node.name()


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the op's schema says it writes to."""
    schema = op._schema
    if not schema.is_mutable:
        return []
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


@lru_cache(maxsize=1024)
def returns_views(op: Any) -> bool:
    """Whether autograd knows that the results share memory with an argument. Of ``unsafe_split`` it does not."""
    return isinstance(op, OpOverload) and any(result.alias_info is not None for result in op._schema.returns)


_SWITCHES = ("flash_sdp", "mem_efficient_sdp", "cudnn_sdp", "math_sdp", "cudnn", "mkldnn")
_GETTERS = (
    *(getattr(_C, f"_get_{name}_enabled") for name in _SWITCHES),
    *(_C._get_cudnn_benchmark, partial(_C._get_fp32_precision_getter, "cuda", "conv"), torch.get_default_dtype),
)
_SETTERS = (
    *(getattr(_C, f"_set_sdp_use_{name}") for name in ("flash", "mem_efficient", "cudnn", "math")),
    *(_C._set_cudnn_enabled, _C._set_mkldnn_enabled, _C._set_cudnn_benchmark),
    *(partial(_C._set_fp32_precision_setter, "cuda", "conv"), torch.set_default_dtype, _C._set_sdp_priority_order),
)

Settings = tuple[Any, ...]


def settings() -> Settings:
    """The process's switches that choose a kernel or a dtype, as ``sdpa_kernel`` sets them."""
    flash, efficient, fused, math, cudnn, mkldnn, benchmark, tf32, dtype = _GETTERS
    order = tuple(_C._get_sdp_priority_order())
    return flash(), efficient(), fused(), math(), cudnn(), mkldnn(), benchmark(), tf32(), dtype(), order


@contextmanager
def under(wanted: Settings | None) -> Iterator[None]:
    """Put earlier settings in force. Other threads see them too, so only those that differ are touched."""
    changes = [each for each in zip(_SETTERS, wanted or (), settings()) if each[1] != each[2]]
    try:
        for setter, new, _ in changes:
            setter(new)
        yield
    finally:
        for setter, _, old in changes:
            setter(old)


def functions_named(owner: Any, names: str) -> list[Any]:
    """Those of these dotted names that this release has."""
    found = [reduce(lambda parent, part: getattr(parent, part, None), name.split("."), owner) for name in names.split()]
    return [each for each in found if each is not None]


# Private functions that a function mode sees, and that need no answer of ours.
HARMLESS = functions_named(
    torch,
    "Tensor._is_view _is_functional_tensor _C._set_multithreading_enabled "
    "_C._set_view_replay_enabled _C._nn._parse_to ops.profiler._record_function_enter_new "
    "ops.profiler._record_function_exit ops.profiler._record_function_exit._RecordFunction",
)


def op_of(definition: torch.library.CustomOpDef) -> Any:
    return definition._opoverload


def mark_lazy(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """Set the bit by which the dispatcher knows a lazy conjugate, or a lazy negative."""
    (_C._set_conj if dtype.is_complex else _C._set_neg)(tensor, True)


def function_of(context: Any) -> type[torch.autograd.Function] | None:
    """The custom Function that this ``ctx`` or ``grad_fn`` belongs to."""
    return getattr(context, "_forward_cls", None)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether ``vmap`` or ``grad`` has wrapped this tensor."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor)
