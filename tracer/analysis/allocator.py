"""What CUDA's caching allocator makes of a step that runs in a loop, under its default settings."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from shapetrace.dims import Dim
from shapetrace.meta import CPU
from shapetrace.meta.amounts import MIB
from shapetrace.meta.gpus import Gpu
from shapetrace.meta.scratch import Scratch
from shapetrace.record.recording import Block

_GRAIN = 512
_MOST_STEPS = 6  # a loop that still takes new segments then takes very few

NOTE = (
    "These figures follow the allocator's default settings. They count the scratch memory of convolutions, "
    "attention, sort and embedding, in which cuDNN's workspace is an estimate."
)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Pool:
    """The free pieces of some segments. No two segments touch, so only pieces of one segment merge."""

    def __init__(self, least_rest: int) -> None:
        self.least_rest = least_rest  # less than this is not split off a piece
        self.segments: dict[int, int] = {}  # address to size
        self.free: list[tuple[int, int]] = []  # size and address, in order
        self._starting: dict[int, int] = {}  # a free piece's address to its size
        self._ending: dict[int, int] = {}  # where it ends, to its size

    def add(self, address: int, size: int) -> None:
        if before := self._ending.get(address):
            address, size = address - before, size + before
            self.remove(address, before)
        if after := self._starting.get(address + size):
            self.remove(address + size, after)
            size += after
        insort(self.free, (size, address))
        self._starting[address] = self._ending[address + size] = size

    def remove(self, address: int, size: int) -> None:
        del self.free[bisect_left(self.free, (size, address))], self._starting[address], self._ending[address + size]

    def take(self, size: int) -> tuple[int, int] | None:
        """The address and the size of the best fit."""
        place = bisect_left(self.free, (size,))
        if place == len(self.free):
            return None
        found, address = self.free[place]
        self.remove(address, found)
        if found - size < self.least_rest:
            return address, found
        self.add(address + size, found - size)
        return address, size

    def release(self) -> int:
        """Give back the segments that are wholly free, and say how large they were."""
        idle = [(address, size) for size, address in self.free if self.segments.get(address) == size]
        for address, size in idle:
            self.remove(address, size)
            del self.segments[address]
        return sum(size for _, size in idle)


Values = Mapping[Dim, Any]
Piece = tuple[_Pool, int, int]  # with its address and its size


class Allocator:
    """The policy of ``c10/cuda/CUDACachingAllocator.cpp`` on one stream. It raises ``MemoryError`` as that would."""

    def __init__(self, capacity: float = math.inf) -> None:
        self.capacity = capacity
        self.allocated = self.reserved = self.most_allocated = self.most_reserved = 0
        self._small, self._large = _Pool(_GRAIN), _Pool(MIB + 1)
        self._next_address = 0

    def allocate(self, nbytes: int) -> Piece:
        size = _round_up(nbytes, _GRAIN)
        pool = self._small if size <= MIB else self._large
        while (found := pool.take(size)) is None:
            self._grow(pool, 2 * MIB if size <= MIB else 20 * MIB if size < 10 * MIB else _round_up(size, 2 * MIB))
        self.allocated += found[1]
        self.most_allocated = max(self.most_allocated, self.allocated)
        return pool, *found

    def free(self, piece: Piece) -> None:
        pool, address, size = piece
        pool.add(address, size)
        self.allocated -= size

    def empty_cache(self) -> None:
        self.reserved -= self._small.release() + self._large.release()

    def _grow(self, pool: _Pool, size: int) -> None:
        if self.reserved + size > self.capacity:
            self.empty_cache()
            if self.reserved + size > self.capacity:
                raise MemoryError(f"no room for a segment of {size} bytes")
        pool.segments[self._next_address] = size
        pool.add(self._next_address, size)
        self._next_address += size + _GRAIN
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)


class Memory(NamedTuple):
    """What ``max_memory_allocated`` and ``max_memory_reserved`` would say of a loop, and whether the card holds it."""

    allocated: int
    reserved: int
    fits: bool


class Timed(Protocol):
    """What the allocator needs of a ``Cost``."""

    @property
    def blocks(self) -> list[Block]: ...
    @property
    def scratch(self) -> list[Scratch]: ...
    @property
    def steps(self) -> list[tuple[str, str]]: ...
    @property
    def flops(self) -> Dim: ...
    @property
    def backward_flops(self) -> Dim: ...


class Loop:
    """A cost's blocks as the requests of one step after another. It may hold formulas, but runs on ints only.

    ``values`` gives numbers for the formulas of the sizes.
    """

    def __init__(self, cost: Timed, gpu: Gpu, values: Values | None = None) -> None:
        value = (values or {}).get
        blocks = [each for each in cost.blocks if value(each.nbytes, each.nbytes) != 0 and each.meta.device != CPU]
        self.sizes: list[Any] = [value(block.nbytes, block.nbytes) for block in blocks]
        heirs = _heirs(blocks, self.sizes)
        renewed = _renewed(blocks)
        # For each part of a cache: its block before the step, and what the step adds to it.
        self.growth = [(old, self.sizes[new] - self.sizes[old]) for new, old in renewed.items()]
        for new, old in renewed.items():
            self.sizes[old] = self.sizes[new]  # so that the step can be repeated
        self.heirs = heirs | renewed
        left = set(self.heirs.values())
        self.passing = [index for index, block in enumerate(blocks) if block.born >= 0 or index in left]
        starts = {phase: step for step, (phase, _) in reversed(list(enumerate(cost.steps)))}
        # At each step the allocations come first. A request is an index into ``sizes``, or its complement to free it.
        every: list[tuple[int, bool, int]] = []
        once: list[tuple[int, bool, int]] = []
        self.resident: list[int] = []  # allocated before the first step, as weights are
        for index, block in enumerate(blocks):
            if block.died is not None:
                every.append((block.died, True, index))
            if block.born >= 0 or (block.died is not None and index not in left):
                every.append((block.born, False, index))
            elif block.kind == "optimizer" and "optimizer" in starts:
                once.append((starts["optimizer"], False, index))
            elif index not in left:
                self.resident.append(index)
        self.workspaces: dict[int, bool] = {}  # cuDNN's, each with whether ``cudnn.benchmark`` searches for it
        for nbytes, kind, step in cost.scratch:
            every += [(step, frees, len(self.sizes)) for frees in (False, True)]
            if kind != "required":
                self.workspaces[len(self.sizes)] = kind == "benchmarked"
            self.sizes.append(value(nbytes, nbytes))
        for phase, flops in (("forward", cost.flops), ("backward", cost.backward_flops)):
            if flops != 0 and phase in starts:  # autograd has a thread of its own
                once.append((starts[phase], False, len(self.sizes)))
                self.sizes.append(gpu.workspace_bytes)
        self.first, self.later = (
            [~index if frees else index for _, frees, index in sorted(requests, key=lambda each: each[:2])]
            for requests in (once + every, every)
        )

    def run(self, allocator: Allocator, workspaces: bool = True) -> None:
        if symbolic := [size for size in self.sizes if type(size) is not int]:
            raise ValueError(f"the allocator needs every size, and one request is for {symbolic[0]} bytes")
        held = {index: allocator.allocate(self.sizes[index]) for index in self.resident}
        for index, nbytes in self._cache_sizes(allocator.capacity):
            held[index], old = allocator.allocate(nbytes), held.get(index)
            if old:
                allocator.free(old)
        for count in range(_MOST_STEPS):
            reserved = allocator.reserved
            for request in self.later if count else self.first:
                if request < 0:
                    if piece := held.pop(~request, None):
                        allocator.free(piece)
                elif request in self.workspaces:
                    if self.workspaces[request] and not count:
                        allocator.empty_cache()
                    if workspaces and self.sizes[request]:
                        with suppress(MemoryError):  # PyTorch then picks an algorithm that needs less
                            allocator.free(allocator.allocate(self.sizes[request]))
                elif self.sizes[request]:
                    held[request] = allocator.allocate(self.sizes[request])
            if count >= 2 and allocator.reserved == reserved:
                return
            for index, piece in [(index, held.pop(index)) for index in self.passing if index in held]:
                if index in self.heirs:
                    held[self.heirs[index]] = piece
                else:
                    allocator.free(piece)

    def _cache_sizes(self, capacity: float) -> Iterator[tuple[int, int]]:
        """Give each part of a cache with the sizes that it takes as ``generate`` grows it from one token.

        Segments come in multiples of 2 MiB, so it grows by a MiB at a time. That starts late enough to fill the card
        once with outgrown segments. A card with no limit would never give those back, so there it does not grow.
        """
        growing = [(self.sizes[index], added) for index, added in self.growth if added > 0]
        stride = max(1, MIB // max((added for _, added in growing), default=1))
        count = max(((size - 1) // added for size, added in growing), default=0) // stride
        most = int(4 * capacity // sum(size for size, _ in growing)) if growing and capacity < math.inf else 0
        for back in range(min(count, most), -1, -1):
            for index, added in self.growth:
                yield index, self.sizes[index] if added <= 0 else max(added, self.sizes[index] - back * stride * added)


def _heirs(blocks: list[Block], sizes: list[Dim]) -> dict[int, int]:
    """For a block that outlives the step, the one that stands for it in the next: a gradient, or an output."""
    waiting: dict[tuple[bool, object], list[int]] = defaultdict(list)
    for index, block in reversed(list(enumerate(blocks))):
        if block.born < 0 and block.kind in ("activation", "gradient"):
            waiting[block.kind == "gradient", sizes[index]].append(index)
    heirs = {}
    for index, block in enumerate(blocks):
        if block.born >= 0 and block.died is None and (same := waiting.get((block.kind == "gradient", sizes[index]))):
            heirs[index] = same.pop()
    return heirs


def _renewed(blocks: list[Block]) -> dict[int, int]:
    """For each part of a cache that the step leaves, the part that it takes the place of."""
    cache = [(index, block) for index, block in enumerate(blocks) if block.kind == "cache"]
    old = sorted((block.died, index) for index, block in cache if block.born < 0 and block.died is not None)
    new = sorted((block.born, index) for index, block in cache if block.born >= 0 and block.died is None)
    return {after: before for (_, after), (_, before) in zip(new, old)} if len(new) == len(old) else {}


def _replayed(loop: Loop, capacity: float, workspaces: bool = True) -> Allocator | None:
    allocator = Allocator(capacity)
    try:
        loop.run(allocator, workspaces)
    except MemoryError:
        return None
    return allocator


def fits(cost: Timed, gpu: Gpu, values: Values | None = None) -> bool:
    """Whether the loop runs on this card. A full card gives back idle segments, so this is no mere comparison.

    cuDNN can do without its workspace, whose size is only an estimate, so that decides nothing.
    """
    return _replayed(Loop(cost, gpu, values), gpu.memory - gpu.context_bytes, workspaces=False) is not None


def memory_on(cost: Timed, gpu: Gpu, values: Values | None = None) -> Memory:
    """For sizes that are all known. Where the loop does not fit, the figures are those of a card with no limit."""
    loop, capacity = Loop(cost, gpu, values), gpu.memory - gpu.context_bytes
    lean = allocator = _replayed(loop, capacity, workspaces=False)
    if lean is None or loop.workspaces:
        allocator = _replayed(loop, capacity if lean else math.inf) or lean
    assert allocator is not None
    return Memory(allocator.most_allocated, allocator.most_reserved, lean is not None)
