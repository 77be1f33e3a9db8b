"""Parameters, FLOPs and memory of a trace, as formulas."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from shapetrace.analysis.allocator import Memory, memory_on
from shapetrace.dims import Dim, evaluate, free_symbols
from shapetrace.meta import TraceError
from shapetrace.meta.gpus import Gpu
from shapetrace.meta.scratch import Scratch
from shapetrace.record.recording import Block

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Share:
    """The cost of one module, children included, or of one forward node."""

    params: Dim = 0
    flops: Dim = 0
    backward_flops: Dim = 0
    saved_bytes: Dim = 0
    peak_bytes: Dim = 0  # the most memory alive in the whole model while this part runs


class Sums(NamedTuple):
    """The part of a ``Share`` that adds up. A table needs no more, and peaks are most of the work."""

    params: Dim = 0
    flops: Dim = 0
    backward_flops: Dim = 0
    saved_bytes: Dim = 0


PartSums = tuple[dict[str, Sums], dict[str, Sums]]  # by module and by node; what costs nothing may be missing


class _Later(Generic[_T]):
    """A field that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, cost: object, owner: type | None = None) -> _T:
        value: Any = None if cost is None else vars(cost)[self._name]  # the class gives the field's default
        if callable(value):
            value = vars(cost)[self._name] = value()
        return value

    def __set__(self, cost: object, value: _T | Callable[[], _T]) -> None:
        vars(cost)[self._name] = value


@dataclass(frozen=True, repr=False)
class Cost:
    """What a step costs: formulas, and plain ints after ``at``.

    >>> t = trace(nn.Linear(8, 4), spec("batch 8"), backward=True)
    >>> t.cost.flops, t.at(batch=2).cost.saved_bytes
    (64*batch, 64)

    The totals are ``params``, ``trainable_params``, ``flops``, ``backward_flops``, ``saved_bytes``, ``peak_bytes``,
    ``cache_bytes``, ``host_bytes`` and ``sent_bytes``. ``by_module`` and ``by_node`` break the cost down, and ``notes``
    says what it leaves out. ``docs/memory.md`` defines the figures.
    """

    params: Dim
    flops: Dim
    backward_flops: Dim
    saved_bytes: Dim
    peak_bytes: Dim
    by_module: _Later[dict[str, Share]] = _Later()
    by_node: _Later[dict[str, Share]] = _Later()  # by the forward node's name
    steps: list[tuple[str, str]] = field(default_factory=list)  # (phase, node name); phase may also be "optimizer"
    blocks: list[Block] = field(default_factory=list)  # with steps, gives memory over time at any sizes
    notes: list[str] = field(default_factory=list)  # bounds that were used, and what is left out
    example: dict[str, int] = field(default_factory=dict)  # sizes at which alive_at_peak orders what is still symbolic
    trainable_params: Dim = 0  # those that get a gradient
    cache_bytes: Dim = 0  # the key-value cache that the step leaves
    host_bytes: Dim = 0  # on CUDA, the peak of the tensors in host memory; they are not in peak_bytes
    sent_bytes: dict[str, Dim] = field(default_factory=dict)  # by mesh axis, what one rank sends
    gpu: Gpu | None = None  # the card that is described, on CUDA
    scratch: list[Scratch] = field(default_factory=list)  # what CUDA's kernels borrow; it is not in peak_bytes
    has_formulas: bool = True  # false where a part is the example's, and must be worked out again at other sizes

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __repr__(self) -> str:
        return f"Cost({', '.join(f'{name}={getattr(self, name)}' for name in Share.__slots__)})"

    @property
    def alive_at_peak(self) -> list[Block]:
        """The storages alive at the peak, largest first, at the given sizes or else the example's."""
        sizes = defaultdict(lambda: 1, self.example)
        value = cache(lambda nbytes: evaluate(nbytes, sizes))
        changes = [0] * (len(self.steps) + 2)
        for block in self.blocks:
            changes[max(block.born, 0)] += value(block.nbytes)
            changes[-1 if block.died is None else block.died + 1] -= value(block.nbytes)
        levels = list(accumulate(changes))
        step = levels.index(max(levels))
        alive = [block for block in self.blocks if block.born <= step and (block.died is None or step <= block.died)]
        return sorted(alive, key=lambda block: -value(block.nbytes))

    @property
    def peak_by_kind(self) -> dict[str, int]:
        """After ``at``: the bytes alive at the peak, by ``Block.kind``, largest first."""
        self._require_numbers("peak_by_kind")
        totals: Counter[str] = Counter()
        for block in self.alive_at_peak:
            totals[block.kind] += int(block.nbytes)
        return dict(totals.most_common())

    @property
    def allocated_bytes(self) -> int:
        """After ``at``, on CUDA: tensors and kernels' scratch memory, as ``torch.cuda.max_memory_allocated``."""
        return self._on_card("allocated_bytes").allocated

    @property
    def reserved_bytes(self) -> int:
        """After ``at``, on CUDA: what the caching allocator would hold in a running loop."""
        return self._on_card("reserved_bytes").reserved

    def _on_card(self, wanted: str) -> Memory:
        if self.gpu is None:
            raise TraceError(f'{wanted} is a figure of CUDA\'s allocator; trace with gpu= or device="cuda"')
        if "_memory" not in vars(self):
            self._require_numbers(wanted)
            vars(self)["_memory"] = memory_on(self, self.gpu)
        return vars(self)["_memory"]

    def byte_counts(self) -> set[Dim]:
        """Collect the distinct sizes of the blocks and of the scratch memory."""
        return {block.nbytes for block in self.blocks} | {each.nbytes for each in self.scratch}

    def _require_numbers(self, wanted: str) -> None:
        if free := sorted({name for size in self.byte_counts() for name in free_symbols(size)}):
            raise TraceError(f"{wanted} needs every size, as in t.at({', '.join(f'{name}=...' for name in free)}).cost")

    def map_dims(self, change: Callable[[Dim], Dim]) -> Cost:
        """A copy with every formula passed through ``change``."""
        change = cache(change)
        metas = {id(block.meta): block.meta for block in self.blocks}  # equal ones may differ in device
        metas = {key: meta.map_dims(change) for key, meta in metas.items()}

        def share(old: Share | Cost) -> list[Dim]:
            return [change(getattr(old, name)) for name in Share.__slots__]

        def sums() -> PartSums:
            modules, nodes = ({key: Sums(*map(change, old)) for key, old in each.items()} for each in sums_of(self))
            return modules, nodes

        changed = replace(
            self,
            **dict(zip(Share.__slots__, share(self))),  # type: ignore[arg-type]
            trainable_params=change(self.trainable_params),
            cache_bytes=change(self.cache_bytes),
            host_bytes=change(self.host_bytes),
            sent_bytes={axis: change(sent) for axis, sent in self.sent_bytes.items()},
            by_module=lambda: {path: Share(*share(old)) for path, old in self.by_module.items()},
            by_node=lambda: {name: Share(*share(old)) for name, old in self.by_node.items()},
            blocks=[Block(b.name, b.kind, change(b.nbytes), metas[id(b.meta)], b.born, b.died) for b in self.blocks],
            scratch=[Scratch(change(nbytes), kind, step) for nbytes, kind, step in self.scratch],
        )
        return with_sums(changed, sums)


def with_sums(cost: Cost, sums: Callable[[], PartSums]) -> Cost:
    """Give a cost a quicker way to its sums than through its shares."""
    vars(cost)["_sums"] = sums
    return cost


def sums_of(cost: Cost) -> PartSums:
    if "_sums" in vars(cost):
        return vars(cost)["_sums"]()
    modules, nodes = (
        {key: Sums(each.params, each.flops, each.backward_flops, each.saved_bytes) for key, each in shares.items()}
        for shares in (cost.by_module, cost.by_node)
    )
    return modules, nodes
