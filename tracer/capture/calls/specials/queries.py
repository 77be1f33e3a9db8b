"""Handle the functions that make no new tensor: metadata, values, comparisons, ``cond`` and ``while_loop``."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shapetrace.capture.calls.engine import Args, Kwargs
from shapetrace.capture.calls.lowering import Lowering
from shapetrace.capture.calls.specials.table import QUERIES, Route, special
from shapetrace.capture.cursor import Cursor
from shapetrace.capture.graph.tensor_table import TensorTable
from shapetrace.capture.sizes.numbers import one_like
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.capture.values.evaluator import ValueEvaluator
from shapetrace.compat import internals
from shapetrace.compat.internals import functions_named
from shapetrace.meta import map_leaves

_handles = partial(special, QUERIES)


def sample(leaf: Any) -> Any:
    """Return a small real value of the same type and dtype, for questions of type promotion."""
    if isinstance(leaf, Tensor):
        return torch.zeros((1,) * leaf.dim(), dtype=leaf.dtype)
    return one_like(leaf) if isinstance(leaf, (torch.SymInt, torch.SymFloat)) else leaf


class TensorQueries:
    """Answers queries from metadata, or through the ``ValueEvaluator`` where a value is needed."""

    def __init__(
        self, cursor: Cursor, tensor_table: TensorTable, evaluator: ValueEvaluator, lowering: Lowering, route: Route
    ) -> None:
        self._cursor, self._tensor_table, self._evaluator = cursor, tensor_table, evaluator
        self._lowering, self._route = lowering, route

    @_handles(
        *functions_named(Tensor, "is_floating_point is_complex is_signed is_conj is_neg is_inference element_size"),
        *functions_named(Tensor, "is_shared has_names"),
        *functions_named(Tensor, "__dir__ __hash__ requires_grad.__get__"),
        *functions_named(torch, "is_floating_point is_complex is_signed is_conj is_neg is_inference can_cast device"),
        *functions_named(torch, "promote_types sym_int sym_float sym_max sym_min sym_not sym_ite sym_sum"),
        *internals.HARMLESS,
    )
    def _as_it_is(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    @_handles(
        *functions_named(Tensor, "size stride storage_offset dim ndimension numel nelement is_contiguous get_device"),
        *(Tensor.__len__, torch.numel, torch.get_device),
    )
    def _metadata(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """Answer a metadata query.

        A stand-in's own methods never get here, so this is a real tensor, a tensor under vmap, or a function such as
        ``torch.numel``.
        """
        tensor, *rest = args or kwargs.values()
        if internals.is_transformed(tensor):
            return self._lowering.as_aten_nodes(func, args, kwargs)
        if not self._tensor_table.stands_for(tensor):
            return func(*args, **kwargs)
        return getattr(StandIn, func.__name__)(
            self._tensor_table.stand_in_for(tensor), *rest, **(kwargs if args else {})
        )

    @_handles(
        *functions_named(Tensor, "item tolist numpy __array__ __bool__ is_nonzero __int__ __index__ __float__"),
        *(Tensor.__complex__, torch.is_nonzero),
    )
    def _read(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return getattr(StandIn, func.__name__)(self._tensor_table.stand_in_for(args[0]), *args[1:], **kwargs)

    @_handles(*functions_named(Tensor, "__repr__ __format__ data_ptr untyped_storage storage __reduce_ex__"))
    def _of_real_tensor(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(args[0], StandIn):
            return getattr(StandIn, func.__name__)(*args, **kwargs)
        with internals.real_torch():
            return func(*args, **kwargs)

    @_handles(Tensor.__deepcopy__)
    def _deep_copy(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        return self._lowering.watched(func, StandIn.__deepcopy__, (self._tensor_table.stand_in_for(args[0]), None), {})

    @_handles(torch.equal, Tensor.equal, torch.allclose, Tensor.allclose)
    def compare(self, func: Any, args: Args, kwargs: Kwargs) -> bool:
        """Compute ``equal`` or ``allclose``, whose result is a Python bool."""
        first, second = map(self._tensor_table.stand_in_for, (*args, *kwargs.values())[:2])
        if self._cursor.inside:
            return self._evaluator.compare_inside(first, second)
        if func.__name__ == "allclose":
            close = self._route(torch.isclose, args, kwargs)
        elif first.dim() != second.dim() or first.shape != second.shape:
            return False
        else:
            close = self._route(torch.eq, (first, second), {})
        return bool(self._route(torch.all, (close,), {}))

    @_handles(torch.is_same_size, Tensor.is_same_size)
    def _same_size(self, func: Any, args: Args, kwargs: Kwargs) -> bool:
        first, second = map(self._tensor_table.stand_in_for, (*args, *kwargs.values()))
        return first.dim() == second.dim() and first.shape == second.shape

    @_handles(Tensor.type)
    def _type(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if len(args) > 1 or kwargs:
            return self._route(func, args, kwargs)
        with internals.real_torch():
            name = torch.empty(0, dtype=args[0].dtype).type()
        return name.replace("torch.", "torch.cuda.") if self._tensor_table.stand_in_for(args[0]).is_cuda else name

    @_handles(torch.result_type)
    def _result_type(self, func: Any, args: Args, kwargs: Kwargs) -> torch.dtype:
        with internals.real_torch():
            args, kwargs = map_leaves(sample, (args, kwargs))
            return func(*args, **kwargs)

    @_handles(*internals.CONSTANT_ANSWERS)
    def _constant(self, func: Any, args: Args, kwargs: Kwargs) -> bool:
        return internals.CONSTANT_ANSWERS[func]

    @_handles(internals.traceable_assert)
    def _assert(self, func: Any, args: Args, kwargs: Kwargs) -> None:
        condition, message = (*args, *kwargs.values())
        assert condition, message

    # ---- Control flow, which runs as it does in eager mode

    @_handles(torch.ops.higher_order.cond)
    def _cond(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Args) -> Any:
            return true_fn(*operands) if pred else false_fn(*operands)

        return self._lowering.watched(func, cond, args, kwargs)

    @_handles(torch.ops.higher_order.while_loop)
    def _while_loop(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Args, additional_inputs: Args) -> Any:
            while cond_fn(*carried_inputs, *additional_inputs):
                carried_inputs = body_fn(*carried_inputs, *additional_inputs)
            return carried_inputs

        return self._lowering.watched(func, while_loop, args, kwargs)
