"""What ``trace`` returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import fx

from shapetrace import dims
from shapetrace.capture.process.table import no_garbage_collection
from shapetrace.explore.path import Path
from shapetrace.explore.paths import Paths
from shapetrace.meta import TensorMeta, TraceError
from shapetrace.record.program import Program
from shapetrace.record.recording import Assumption, Collective, Finding, Guard, Recording, Saved, Symbol
from shapetrace.record.specialise import narrowed, read_sizes, settle, specialised
from shapetrace.record.specs import SpecError

if TYPE_CHECKING:
    import networkx
    from rich.console import RenderableType

    from shapetrace.analysis.cost import Cost
    from shapetrace.analysis.fitting import Fit
    from shapetrace.explore.legal import Legal
    from shapetrace.explore.sweep import Sweep
    from shapetrace.views.dump.document import Traced


class Trace:
    """A model's graph, with every shape as a formula.

    >>> t = trace(resnet50, spec("batch 3 h w"))
    >>> t.outputs[0].shape
    (batch, 1000)
    >>> t.at(batch=8, h=224, w=224).cost.flops
    65426948096

    It prints as a table, and shows as a graph in a notebook. ``trace`` and ``load`` make one.
    """

    def __init__(self, recording: Recording, *, program: Program | None = None, cost: Cost | None = None) -> None:
        self._place(Paths([Path(recording, program, cost)]), None, None)

    def _place(self, paths: Paths, path: Path | None, sizes: dict[str, int] | None) -> None:
        self._paths, self._path, self._narrowed = paths, path or paths.listed[0], sizes is not None
        # After ``at``, the graphs of ``_quick`` are still those of the path, with every symbol.
        self._quick = self._path.recording if sizes is None else narrowed(self._path.recording, sizes)

    @cached_property
    @no_garbage_collection.applied()
    def _recording(self) -> Recording:
        return specialised(self._path.recording, dict(self._quick.sizes)) if self._narrowed else self._quick

    @property
    def _program(self) -> Program | None:
        return self._path.program

    @property
    def _given(self) -> dict[str, int]:
        """The input sizes that ``at`` has put in."""
        return {name: size for name, size in self._quick.sizes.items() if name in self._path.example}

    @property
    def paths(self) -> list[Trace]:
        """A trace for each path (each way through the model's branches on sizes), starting with this one."""
        if not self._paths.is_explored:
            return [self]
        given, traces = (
            self._given,
            [over(Paths([self._path]), None, dict(self._quick.sizes) if self._narrowed else None)],
        )
        for path in self._paths.listed if not self._narrowed or given.keys() < self._path.example.keys() else ():
            with suppress(TraceError):
                if path is not self._path:
                    sizes = settle(path.recording, given, path.program) if self._narrowed else None
                    traces.append(over(Paths([path]), None, sizes))
        return traces

    @property
    def error(self) -> str | None:
        """How the model fails on this path, if it does. The graph then ends at the call that failed."""
        return self._quick.error

    @property
    def graph(self) -> fx.Graph:
        """The forward graph. Each node that yields tensors has ``meta["tensor_meta"]``."""
        return _with_stack_traces(self._recording.graph)

    @property
    def backward_graph(self) -> fx.Graph | None:
        """With ``backward=True``, the ATen calls of the backward pass. ``meta["forward"]`` names a forward node."""
        graph = self._recording.backward_graph
        return graph and _with_stack_traces(graph)

    @property
    def inputs(self) -> list[TensorMeta]:
        """The input tensors, in depth-first order."""
        return list(self._quick.inputs.values())

    @property
    def outputs(self) -> list[TensorMeta]:
        """The output tensors, in depth-first order."""
        return list(self._quick.outputs)

    @property
    def symbols(self) -> dict[str, Symbol]:
        """The sizes that are still free, by name. Each has an ``example`` value, and bounds ``lower`` and ``upper``."""
        return dict(self._quick.symbols)

    @property
    def guards(self) -> list[Guard]:
        """The conditions on sizes under which the trace holds. Each has ``condition``, ``kind`` and ``source``."""
        return list(self._quick.guards)

    @property
    def assumptions(self) -> list[Assumption]:
        """What the trace took to be true of tensors' values. Each has ``text``, ``basis`` and ``source``."""
        return list(self._quick.assumptions)

    @property
    def grads(self) -> dict[str, TensorMeta]:
        """With ``backward=True``, the gradient of each parameter that gets one."""
        return dict(self._recording.grads)

    @property
    def saved(self) -> list[Saved]:
        """With ``backward=True``, the tensors that autograd keeps: each ``meta`` is made by ``node`` for ``by``."""
        return list(self._recording.saved)

    @property
    def collectives(self) -> list[Collective]:
        """With ``mesh=``, the exchanges between ranks, in order. ``nbytes`` is that of the whole tensor."""
        sizes = self._quick.sizes
        return [replace(each, nbytes=dims.substitute(each.nbytes, sizes)) for each in self._quick.collectives]

    @cached_property
    def module(self) -> fx.GraphModule:
        """The graph as a module that shares the model's weights, and is called as the model is."""
        from shapetrace.runnable.build import build_module

        program, whole = self._runnable("module"), self._path.recording
        _with_stack_traces(whole.graph)
        return build_module(whole, program, self._quick.sizes)

    def dynamic_shapes(self) -> Any:
        """Return the symbols and their bounds, in the form that ``torch.export`` takes.

        >>> t = trace(nn.Linear(4, 2), spec("batch 4"))
        >>> exported = torch.export.export(t.module, (torch.ones(3, 4),), dynamic_shapes=t.dynamic_shapes())
        >>> exported.module()(torch.ones(7, 4)).shape
        torch.Size([7, 2])
        """
        from shapetrace.runnable.export import dynamic_shapes

        return dynamic_shapes(self._quick, self._runnable("arguments to describe").interface, self.module)

    def _runnable(self, wanted: str) -> Program:
        if self._program is None:
            raise TraceError(f"a {'partial' if self._quick.error else 'loaded'} trace has no {wanted}; trace the model")
        return self._program

    @property
    def cost(self) -> Cost:
        """Parameters, FLOPs and memory: formulas, and plain ints after ``at``."""
        if self._cost is None:
            raise TraceError("a partial trace has no cost")
        return self._cost

    @cached_property
    @no_garbage_collection.applied()
    def _cost(self) -> Cost | None:
        sizes = self._quick.sizes
        whole = self._path.cost_for(sizes)
        return whole.map_dims(lambda dim: dims.substitute(dim, sizes)) if whole and self._narrowed else whole

    def at(self, mapping: Mapping[Any, int] | None = None, /, **sizes: int) -> Trace:
        """Return the same trace with numbers in place of these symbols.

        >>> t.at(batch=8, h=640, w=480).inputs
        [float32[8, 3, 640, 480]]

        Raises ``GuardError`` for sizes at which the trace does not hold. With ``explore=True`` it takes the path that
        holds, tracing again if none does, and so raises only where the model itself fails.

        Args:
            mapping: Sizes as a dict, if keywords do not suit.
            sizes: A value for each symbol to replace. The others stay free.
        """
        path = self._path
        earlier = {name: size for name, size in self._quick.sizes.items() if name in path.recording.symbols}
        given = {**earlier, **read_sizes(self._quick, mapping, sizes)}
        inputs = {name: size for name, size in given.items() if name in path.example}
        paths = self._paths.for_sizes(inputs)
        if not paths.is_explored:
            return over(paths, path, settle(path.recording, given, path.program))
        chosen, known = paths.choose(inputs)
        if on_data := [name for name in given if path.recording.symbols[name].origin in ("data", "library")]:
            if chosen is not path:
                raise SpecError(f"these sizes take another path, which has its own {on_data[0]}; give them first")
            known = settle(path.recording, given, path.program)
        return over(paths, chosen, known)

    def largest(
        self,
        symbol: str,
        mapping: Mapping[Any, int | str] | None = None,
        /,
        *,
        memory: int | str | None = None,
        **sizes: int | str,
    ) -> int:
        """Find the largest value of one symbol at which the model works and its peak memory fits.

        >>> t = trace(nn.Conv3d(1, 32, 3), spec("batch 1 d h w"))
        >>> t.largest("batch", memory="1GiB", d=64, h=64, w=64)
        34
        >>> t.largest("d", memory="1GiB", batch=1, h="d", w="d")
        203

        It traces again where larger sizes take another path. If it cannot, it warns, and returns an int that prints
        as "at least 360". If nothing fits, it raises ``ValueError``.

        Args:
            symbol: The name of the size to maximise.
            mapping: The other sizes as a dict, if keywords do not suit.
            memory: Bytes, or text such as "80GiB". Leave it out to use the card that ``gpu=`` named.
            sizes: The other sizes, each a number or a formula in ``symbol``.
        """
        from shapetrace.analysis.fitting import budget_of
        from shapetrace.explore.largest import largest

        sweep = self._sweep(self._paths.wider or self._paths, symbol, mapping, sizes)
        if self.error is not None:
            raise TraceError("a partial trace has no cost")
        return largest(sweep, budget_of(memory, self._quick.gpu))

    def legal(self, symbol: str, mapping: Mapping[Any, int | str] | None = None, /, **sizes: int | str) -> Legal:
        """Return the values of one symbol that work. Print the result, iterate over it, or test it with ``in``.

        >>> trace(lambda x: x[::2].view(-1, 8), spec("d=16")).legal("d")
        15, 16, 31, 32, ...

        Other symbols are free, unless you give their sizes as for ``largest``. Without ``explore=True``, the result
        covers only the traced path.
        """
        from shapetrace.explore.legal import legal

        return legal(self._sweep(self._paths, symbol, mapping, sizes))

    def _sweep(self, paths: Paths, symbol: str, mapping: Mapping[Any, Any] | None, sizes: Mapping[str, Any]) -> Sweep:
        from shapetrace.explore.sweep import Sweep, read_held

        return Sweep(paths, str(symbol), {**self._given, **read_held(self._quick, str(symbol), mapping, sizes)})

    def lint(self, *, probe: bool = False) -> list[Finding]:
        """Find likely bugs that raise no error. Each has ``code``, ``message``, ``source`` and ``module``.

        >>> [finding.code for finding in trace(torch.sub, (spec("batch 1"), spec("batch"))).lint()]
        ['crossed-broadcast']
        >>> [finding.code for finding in trace(lambda x: x - x.mean(), spec("batch 8")).lint(probe=True)]
        ['samples-mix']

        With ``probe=True`` it also runs the graph on small random inputs, and warns about each test that it had to
        skip. From then on, every view of the trace shows the probe's findings too.
        """
        from shapetrace.lint import findings_of, without_probe

        for note in self._probe() if probe else ():
            warnings.warn(note, stacklevel=2)
        return list((findings_of if probe else without_probe)(self._quick))

    def _probe(self) -> list[str]:
        from shapetrace.lint import run_probe

        return run_probe(self._path.recording, self._program)

    def listing(self, module: str | None = None) -> RenderableType:
        """Return the model's source for printing, with the shape that each line makes beside it.

        >>> rich.print(t.listing("layer1.0"))  # doctest: +ELLIPSIS
        ResNet ...
        Bottleneck.forward ...

        ``module`` is a module's path or class name. It limits the listing to that module and what it calls.
        """
        from shapetrace.views.terminal.listing import render

        return render(self._recording, module)

    def table(self, depth: int | None = None) -> RenderableType:
        """Return the table that a trace prints as, with ``depth`` levels of modules.

        >>> rich.print(t.table(depth=1))  # doctest: +ELLIPSIS
        ResNet ...
        layer1 Sequential ...
        """
        from shapetrace.views.terminal.table import render

        others = [each._recording for each in self.paths[1:]]
        return render(self._recording, self._cost, depth=depth, others=others, unexplored=self._unexplored)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str | None:
        """Save the trace as JSON for ``load``. Without a path, return the text.

        >>> t.to_json("resnet50.json")
        """
        from shapetrace.views.dump.document import to_text

        with no_garbage_collection.applied():
            return _written(to_text(self._recording, self._cost, self._others(), self._unexplored), path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str | None:
        """Save the interactive viewer as one page that works offline. Without a path, return the text.

        >>> t.to_html("resnet50.html")
        """
        from shapetrace.views.page.html import page

        return _written(page(self._page()), path)

    def to_networkx(self) -> networkx.DiGraph:
        """Return the graph for networkx. Its nodes have the same attributes as in the JSON.

        >>> networkx.dag_longest_path(t.to_networkx())[:4]
        ['x', 'conv2d', 'batch_norm', 'relu']
        """
        from shapetrace.views.dump.network import to_networkx

        return to_networkx(self._recording, self._cost)

    @no_garbage_collection.applied()
    def _document(self) -> dict[str, Any]:
        from shapetrace.views.dump.document import to_document

        return to_document(self._recording, self._cost, self._others(), self._unexplored)

    def _others(self) -> list[Traced]:
        return [(each._recording, each._cost) for each in self.paths[1:]]

    @property
    def _unexplored(self) -> str | None:
        return self._paths.unexplored if self._given.keys() < self._path.example.keys() else None

    @no_garbage_collection.applied()
    def _page(self, sizes: Mapping[str, int] | None = None, fit: Fit | None = None) -> dict[str, Any]:
        """The page keeps its sliders after ``at``. They start at ``sizes``, or else at those that it was given."""
        from shapetrace.views.page.extras import page_document

        return page_document(self._paths.listed, self._paths.unexplored, self._path, sizes or self._quick.sizes, fit)

    def __reduce__(self) -> tuple[Any, ...]:
        """The model and its rules need not pickle, so a trace travels as its dump."""
        return _from_document, (self._document(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Trace:
        """A trace with graphs of its own. The weights stay the model's."""
        return over(self._paths, self._path, dict(self._quick.sizes))

    def __rich__(self) -> RenderableType:
        return self.table()

    @no_garbage_collection.applied()
    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        from shapetrace.views.page.html import notebook_frame

        return notebook_frame(self._page())


def over(paths: Paths, path: Path | None = None, sizes: dict[str, int] | None = None) -> Trace:
    """The trace that shows one of these paths, by default the first, with these sizes put in."""
    trace = Trace.__new__(Trace)
    trace._place(paths, path, sizes)  # noqa: SLF001
    return trace


def loaded(paths: list[Traced], unexplored: str | None) -> Trace:
    return over(Paths([Path(recording, cost=cost) for recording, cost in paths], unexplored))


def _from_document(document: dict[str, Any]) -> Trace:
    from shapetrace.views.dump.load import paths_from_document

    with no_garbage_collection.applied():
        return loaded(*paths_from_document(document))


def _written(text: str, path: str | os.PathLike[str] | None) -> str | None:
    if path is None:
        return text
    from shapetrace.views.files import write_atomic

    write_atomic(path, text)
    return None


def _with_stack_traces(graph: fx.Graph) -> fx.Graph:
    """Put each node's line where fx's own tools look for it. Reading source files waits until a graph is wanted."""
    if not getattr(graph, "has_stack_traces", False):
        for node in graph.nodes:
            if source := node.meta.get("source"):
                node.stack_trace = source.as_stack_trace()
        vars(graph)["has_stack_traces"] = True
    return graph
