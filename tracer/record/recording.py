"""Define ``Recording``, the result of a trace as plain data. Analysis and views read nothing else.

Each node's ``meta`` holds:

``tensor_meta``      its ``TensorMeta``, nested like the result; absent if it yields no tensor
``value``            instead, for size arithmetic and ``item``: the formula, or a ``Real``
``nn_module_stack``  ``{path: (path, class)}``, outermost first, the root left out; a loaded trace has class names
``source``           the user's line, a ``Source`` or None
``callers``          on calls: the user's lines that led to that one, outermost first
``rule``             a ``RuleUsed``: who answered the call
``call``             the ``Call``; absent from inputs, weights, size arithmetic, ``getitem`` of a tuple, loaded traces
``kind``             on ``get_attr`` nodes: "parameter", "buffer" or "constant"
``forward``          on backward nodes: the name of the forward node that caused it, or None
``saved_from``       on backward placeholders: the name of the forward node that made the tensor
``placement``        on a mesh, where the tensor is one rank's part of a DTensor: text such as "tp: Shard(0)"
``error``            on the last node of a partial trace: the message
"""

from __future__ import annotations

import linecache
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from shapetrace.compat.internals import Settings
from shapetrace.dims import Condition, Dim, Expr
from shapetrace.meta import TensorMeta
from shapetrace.meta.gpus import Gpu
from shapetrace.meta.scratch import Scratch
from shapetrace.record.annotations import Annotation
from shapetrace.record.cells import cell_name

# The last two hold calls that have no node, and that count for the peak alone.
Phase = Literal["forward", "backward", "optimizer", "evaluation", "another step"]
OUTSIDE_THE_STEP = ("evaluation", "another step")
StorageKind = Literal[
    "parameter",
    "buffer",
    "input",
    "constant",
    "activation",
    "gradient",
    "optimizer",
    "temporary",
    "cache",
    "gathered",
    "communication",
]
ModuleStack = dict[str, tuple[str, type]]


@dataclass(frozen=True, slots=True)
class Source:
    """A line of the user's code. It prints as ``net.py:41``."""

    file: str
    line: int
    function: str
    stored_text: str | None = None  # set by the loader, which must not read the files that a dump names

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip() if self.stored_text is None else self.stored_text

    def __str__(self) -> str:
        return f"{cell_name(self.file) or PurePath(self.file).name}:{self.line}"

    def as_stack_trace(self) -> str:
        """Format the line as a node's ``stack_trace``, for fx's own tools."""
        return f'  File "{self.file}", line {self.line}, in {self.function}\n    {self.text}\n'


class Place(NamedTuple):
    """Where in the model something happened."""

    source: Source | None
    module: str
    op: str | None


@dataclass(frozen=True, slots=True)
class Symbol:
    """A named size.

    ``origin`` is "input"; "data" for what tensor values decide; "sizes" for a value that follows from the input sizes
    by running part of the graph; or "library" for what only a library such as cuDNN knows.
    """

    formula: Expr
    origin: Literal["input", "data", "sizes", "library"]
    example: int | None
    lower: int | None
    upper: Dim | None = None
    defaulted: bool = False  # the user gave no example value
    source: Source | None = None
    guess: Dim | None = None  # what costs take it as, if data decides it and it has no bound


@dataclass(frozen=True, slots=True, eq=False)
class Guard:
    """A condition on sizes under which the trace holds. It prints as the condition, and equals its text.

    ``kind`` is "op" if an op requires it, "branch" if code branched on it, "pin" if code took a size's value.
    """

    condition: Condition
    kind: Literal["op", "branch", "pin"]
    source: Source | None
    op: str | None = None
    module: str = ""
    unless: bool | Condition = False  # where the op does not fail, but runs another way

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Guard):
            return (self.condition, self.kind, self.source) == (other.condition, other.kind, other.source)
        return self.condition == other

    def __hash__(self) -> int:
        return hash(self.condition)

    def __str__(self) -> str:
        return str(self.condition)

    def __repr__(self) -> str:
        return f"Guard({self.condition}, {self.kind}, {self.source})"


@dataclass(frozen=True, slots=True)
class Assumption:
    """What was taken to be true of tensor values, such as ``all_1 is True``.

    ``basis`` says where the answer came from: "example" data, data "invented" from a spec's ``values``, the "healthy"
    side of a sanity check, a "random" draw, the user's "assume", or the "sizes" alone (``at`` evaluates those again).
    Inputs that were not given are listed here too, as "guessed".
    """

    text: str
    basis: Literal["example", "invented", "healthy", "random", "assume", "sizes", "guessed"]
    source: Source | None
    module: str = ""
    kind: Literal["op", "branch"] = "branch"
    condition: Condition | None = None  # set if it is about a data-dependent size

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Assumption({self.text}, {self.basis}, {self.source})"


@dataclass(frozen=True, slots=True)
class Finding:
    """A likely bug that raises no error. ``code`` names its kind, and ``node`` the node that shows it, if one does.

    Where the same line runs again, as in every block of a model, ``repeats`` names the later nodes that show it.
    """

    code: str
    message: str
    source: Source | None
    module: str = ""
    node: str | None = None
    repeats: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{f'{self.source}: ' if self.source else ''}{self.message} [{self.code}]"

    def __repr__(self) -> str:
        return f"Finding({self})"


class Probed(NamedTuple):
    """What the probe found, and a sentence for each part of it that did not run."""

    findings: list[Finding]
    notes: list[str]


class Claim(NamedTuple):
    """A jaxtyping annotation, and the tensor that it described in one call."""

    subject: str  # a parameter's name, or "return"
    choices: tuple[Annotation, ...]  # several, for a union
    meta: TensorMeta


class AnnotatedCall(NamedTuple):
    """The claims of one call of a function. They share the names of their axes."""

    claims: tuple[Claim, ...]
    source: Source  # the line of the ``def``
    callers: tuple[Source, ...]
    module: str


class Excerpt(NamedTuple):
    """The text of one of the user's functions, which starts on ``line`` of ``file``."""

    file: str
    line: int
    function: str
    lines: tuple[str, ...]


class RuleUsed(NamedTuple):
    """How a call's outputs were computed, and by which rule.

    ``way`` is "patch", "aten" (lowered to ATen ops with rules), "fake", "example" (sizes pinned) or "module".
    """

    way: str
    name: str


class Modes(NamedTuple):
    """Grad mode, and the autocast dtype of each device where autocast is on."""

    grad: bool
    cpu_autocast: torch.dtype | None = None
    cuda_autocast: torch.dtype | None = None


@dataclass(slots=True, eq=False)
class Call:
    """One distinct call, shared by the nodes that repeat it.

    ``target(*args, **kwargs)`` repeats it, with a real tensor for each ``TensorMeta`` and a number for each formula and
    ``Real`` (``map_leaves`` and ``number_at`` do that). Formulas here keep their symbols after ``at``.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    rule: RuleUsed
    modes: Modes
    settings: Settings | None = None  # torch's switches at the time, which choose kernels
    flops: Dim | None = None  # what a patch states, in place of the built-in formula
    temporaries: tuple[TensorMeta, ...] = ()  # the tensors that a patch states to live only during the call
    scratch: tuple[Scratch, ...] = ()  # what a CUDA kernel takes from the allocator while it runs


def is_between_ranks(call: Call) -> bool:
    """Return whether the call sends tensors on a mesh, or fills a buffer for that."""
    return str(call.target).startswith(("c10d.", "_c10d_functional.", "_dtensor.", "fsdp."))


@dataclass(frozen=True, slots=True)
class Block:
    """The life of a storage, from step ``born`` to step ``died`` inclusive; -1 and None are before and after."""

    name: str  # a weight's or input's path, or the node that made it
    kind: str  # a ``StorageKind``; "optimizer" is an optimizer's state, and "temporary" what its step allocates
    nbytes: Dim
    meta: TensorMeta
    born: int
    died: int | None


class Step(NamedTuple):
    """An ATen call. ``call`` is None where none is known, as inside a patched module.

    ``node`` belongs to ``graph`` in the forward phase (the loss included), and to ``backward_graph`` in the backward
    phase. An optimizer's calls are all named "step". In the other phases it is in neither graph.
    """

    phase: Phase
    node: str
    call: Call | None


class Timeline(NamedTuple):
    """Every ATen call of a trace, and the life of every storage."""

    steps: list[Step]
    blocks: list[Block]
    saved: list[tuple[str | None, Dim]]  # the maker and the bytes of each storage that autograd keeps, weights aside
    notes: list[str]  # what is left out
    has_formulas: bool = True  # false where a call's cost is known for the example's sizes alone
    on_host: Sequence[Block] = ()  # on CUDA, the storages in host memory, which are not among the blocks


@dataclass(frozen=True, slots=True)
class Saved:
    """A tensor that autograd keeps: ``node`` made it, and ``by`` needs it for its gradient. Both are node names."""

    meta: TensorMeta
    node: str | None
    by: str | None
    kind: str  # of its storage


@dataclass(frozen=True, slots=True)
class Collective:
    """One exchange among the ranks along an ``axis`` of the mesh. ``nbytes`` is the size of the whole tensor."""

    kind: str  # "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast"...
    axis: str
    nbytes: Dim
    module: str
    phase: Phase
    node: str | None  # in the graph of its phase; an optimizer's calls have none
    ranks: int

    @property
    def sent_bytes(self) -> Dim:
        """Return the bytes that one rank sends in a ring algorithm."""
        if self.kind in ("broadcast", "reduce"):
            return self.nbytes * (self.ranks > 1)
        return self.nbytes * (2 if self.kind == "all_reduce" else 1) * (self.ranks - 1) // self.ranks


class Weight(NamedTuple):
    """A parameter or buffer. A tied one is listed once, under its first path."""

    meta: TensorMeta
    kind: Literal["parameter", "buffer"]


@dataclass(slots=True, eq=False)
class Recording:
    """One trace. After ``at``, all but ``timeline`` and each node's ``Call`` have ``sizes`` put in."""

    name: str  # of the model's class, or of the function
    graph: fx.Graph
    inputs: dict[str, TensorMeta]  # by path, such as "x" or "batch.views.0"
    outputs: list[TensorMeta]
    symbols: dict[str, Symbol]  # those that are still free
    guards: list[Guard]
    assumptions: list[Assumption]
    modules: dict[str, str]  # the class name of every module path, "" for the root
    weights: dict[str, Weight]
    device: Literal["cpu", "cuda"] = "cpu"
    autocast: torch.dtype | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)  # what ``at`` gave
    pinned: dict[str, Guard] = field(default_factory=dict)  # input symbols left with one value, and the guard to blame
    backward_graph: fx.Graph | None = None
    grads: dict[str, TensorMeta] = field(default_factory=dict)
    saved: list[Saved] = field(default_factory=list)
    error: str | None = None  # of a partial trace
    timeline: Callable[..., Timeline] | None = None  # worked out on first use; None in a loaded trace
    optimizer: str | None = None  # the names of the classes of those that step
    mesh: dict[str, int] = field(default_factory=dict)  # the sizes of its axes; the trace is of rank 0
    collectives: list[Collective] = field(default_factory=list)  # these keep their symbols after ``at``
    packed: dict[str, int] = field(default_factory=dict)  # the parameters in weights that hold several to an element
    compiled: bool = False  # the cost is that under ``torch.compile``, for some or all of the model
    accumulate: int = 1  # the graphs are of the last of so many passes
    gpu: Gpu | None = None  # the card that was named
    notes: list[str] = field(default_factory=list)  # what the run itself knows that a cost leaves out
    unregistered: frozenset[str] = frozenset()  # paths of the tensors and modules that ``model.to`` would not reach
    checks: list[Guard] = field(default_factory=list)  # every condition as the run met it, where ``guards`` has fewer
    whole: Recording | None = None  # after ``at``, the recording with every symbol
    observed: list[Finding] = field(default_factory=list)  # the findings that the run itself has made
    findings: list[Finding] | None = None  # worked out on first use, or loaded
    probed: Probed | None = None  # once the probe has been asked for
    annotated: list[AnnotatedCall] = field(default_factory=list)
    excerpts: list[Excerpt] | None = None  # likewise
