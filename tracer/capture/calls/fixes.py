"""Find the one change that would make a refused call work, by asking its rule again with each change in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

from torch import nn

from shapetrace import dims
from shapetrace.capture.sizes.env import SizeEnv
from shapetrace.capture.tensors.standin import StandIn
from shapetrace.dims import Dim, Expr
from shapetrace.meta import TensorMeta, map_leaves
from shapetrace.meta.tensor import Shape, as_dim

_PRIMES = (3, 7, 11, 13, 17, 19, 23, 29)
_MOST_AXES = 6


class Fix(NamedTuple):
    """A change in words. One that holds at every size shows that the example sizes are not to blame."""

    text: str
    at_every_size: bool = True


class Operand(NamedTuple):
    """A tensor among a call's arguments. ``meta`` is found in them by identity."""

    name: str
    meta: TensorMeta
    is_weight: bool


def find_fix(
    size_env: SizeEnv, rule: Callable[..., Any], args: Any, kwargs: dict[str, Any], operands: list[Operand]
) -> Fix | None:
    """Return a transpose, an ``unsqueeze`` or a layer's width with which the rule accepts the call."""
    example = size_env.examples
    if any(not dims.free_symbols(dim) <= example.keys() for each in operands for dim in each.meta.shape):
        return None

    def works(operand: Operand, shape: Shape, sizes: Mapping[str, int]) -> bool:
        def at_sizes(leaf: Any) -> Any:
            if not isinstance(leaf, TensorMeta):
                return dims.substitute(leaf, sizes) if isinstance(leaf, Expr) else leaf
            axes = shape if leaf is operand.meta else leaf.shape
            return TensorMeta([dims.evaluate(dim, sizes) for dim in axes], leaf.dtype, device=leaf.device)

        try:
            return rule(*map_leaves(at_sizes, args), **map_leaves(at_sizes, kwargs)) is not NotImplemented
        except Exception:
            return False

    if not operands or works(operands[0], operands[0].meta.shape, example):
        return None  # the call fails for its devices, and not for its shapes
    # A change that works at the example alone rests on two sizes that happen to be equal.
    other = _other_sizes(size_env)
    data = [each for each in reversed(operands) if not each.is_weight and each.meta.ndim <= _MOST_AXES]
    highest = max((each.meta.ndim for each in operands), default=0)
    changes = [(rank, each, call, shape) for each in data for rank, call, shape in _changes(each.meta.shape, highest)]
    for _, operand, call, shape in sorted(changes, key=lambda each: each[0]):
        if works(operand, shape, example) and works(operand, shape, other):
            return Fix(f"{operand.name}{call} would make it work, as that is {_text(shape)}")
    for weight in (each for each in operands if each.is_weight and each.meta.ndim > 1):
        for width in (dim for each in data for dim in (each.meta.shape[-1:] + each.meta.shape[1:2])):
            if works(weight, (weight.meta.shape[0], width, *weight.meta.shape[2:]), example):
                name = "in_features" if weight.meta.ndim == 2 else "in_channels"
                sizes = ", ".join(f"{each}={example[each]}" for each in sorted(dims.free_symbols(width)))
                text = f"a layer with {name}={dims.evaluate(width, example)} would make it work"
                return Fix(f"{text} at {sizes}" if sizes else text, not sizes)
    return None


def _changes(shape: Shape, highest: int) -> Iterator[tuple[int, str, Shape]]:
    """Yield each change of a tensor's axes with its rank. Those that leave the first axis alone are likelier."""
    for axis in range(len(shape) + 1) if len(shape) < highest else ():
        yield 0 if axis else 2, f".unsqueeze({axis})", (*shape[:axis], 1, *shape[axis:])
    if shape and (missing := highest - len(shape)) > 1:
        yield 0, f"[:{', None' * missing}]", (shape[0], *[1] * missing, *shape[1:])
    for axis in (axis for axis, dim in enumerate(shape) if dim == 1):
        yield 1, f".squeeze({axis})", (*shape[:axis], *shape[axis + 1 :])
    for source, target in sorted(permutations(range(len(shape)), 2), reverse=True):
        order = list(range(len(shape)))
        order.insert(target, order.pop(source))
        swap = f".transpose({min(source, target)}, {max(source, target)})"
        call = swap if abs(source - target) == 1 else f".permute({', '.join(map(str, order))})"
        yield 3 if order[0] else 1, call, tuple(shape[axis] for axis in order)


def _other_sizes(size_env: SizeEnv) -> dict[str, int]:
    """Return the example with each size changed that the guards so far leave free."""
    sizes = dict(size_env.examples)
    for name, prime in zip(sorted(size_env.inputs), _PRIMES):
        trial = {**sizes, name: sizes[name] * prime}
        if all(dims.substitute(guard.condition, trial) is not False for guard in size_env.guards):
            sizes = trial
    return sizes


def fix_for_state(layer: nn.RNNBase, input: Any, hidden: Any) -> Fix | None:
    """Return the fix for a recurrent layer's first state that was given batch first. Torch's Python refuses it."""
    state = hidden[0] if isinstance(hidden, (tuple, list)) else hidden
    shape: list[Dim] = [as_dim(size) for size in state.shape]
    wanted = [layer.num_layers * (1 + layer.bidirectional), as_dim(input.shape[0 if layer.batch_first else 1])]
    # ``len(x)`` gives the batch as a plain number.
    examples = input._maker.size_env.examples if isinstance(input, StandIn) else {}
    given, needed = ([dims.substitute(dim, examples) for dim in each] for each in (shape[:2], wanted))
    if given[::-1] != needed or given == needed:
        return None
    return Fix(
        f"transpose(0, 1) of the first state would make it work, as that is {_text((*wanted, *shape[2:]))}; "
        "batch_first does not apply to states"
    )


def _text(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"
