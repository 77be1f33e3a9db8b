"""Choose the inputs of a model that was given none: from its annotations, or from what its first layers demand."""

from __future__ import annotations

import inspect
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, product
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from shapetrace import dims
from shapetrace.capture.model.boundary import interface_of
from shapetrace.dims import Condition
from shapetrace.lint.batch import mixed
from shapetrace.lint.graph import LENGTHS_NAME, MASK_NAME, Graph, axes_of, operands
from shapetrace.meta import TraceError
from shapetrace.planning import jobs
from shapetrace.record.annotations import Annotation, choices_of, hints_of
from shapetrace.record.copying import walk
from shapetrace.record.recording import Assumption, Recording
from shapetrace.record.specs import BATCH_NAME, Spec, SpecError, spec

_MOST_TRACES, _MOST_ROUNDS = 48, 6
# The layers that ask for a rank, a width or a dtype of their input.
_DEMANDING = re.compile("linear|addmm|mm|matmul|einsum|embedding|conv|lstm|gru|rnn|.*multi_head|transformer_encoder")

Record = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Recording, Any]]  # traces on arguments and keywords


class InputsNeeded(SpecError):
    """Nothing tells the inputs. ``options`` is what to add to the command instead."""

    options = ""


class _Form(NamedTuple):
    """An input before its widths are known. ``{}`` in an axis stands for a prefix that keeps two inputs apart."""

    axes: str
    dtype: torch.dtype | None = None  # by default that of the model's weights


_FORMS = (
    _Form("batch {}features"),
    _Form("batch seq", torch.long),
    _Form("batch {}channels h w"),
    _Form("batch seq {}features"),
    _Form("batch {}channels length"),
    _Form("batch {}channels depth h w"),
    _Form("batch", torch.long),
    _Form("seq batch {}features"),
    _Form("seq batch", torch.long),
)


class Guess(NamedTuple):
    """Inputs for ``trace``, and the assumption that lists them."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    assumption: Assumption | None = None


class _Trial(NamedTuple):
    """One trace on guessed inputs."""

    specs: dict[str, Spec]
    graph: Graph
    layers: dict[str, int]  # for each input, how many layers that demand something it has passed


def guess_inputs(model: Any, kwargs: Mapping[str, Any] | None, record: Record) -> Guess:
    """Return a spec for each parameter of the model that has no default and is not in ``kwargs``."""
    given = dict(kwargs or {})
    job = jobs.with_usual_inputs(jobs.from_module(model, None)) if isinstance(model, nn.Module) else None
    if job is not None and job.inputs != () and not given:
        named = job.inputs if isinstance(job.inputs, dict) else {}
        args = () if named else job.inputs if type(job.inputs) is tuple else (job.inputs,)
        specs = {path: each for path, each in walk(named or {"input": args[0]}) if isinstance(each, Spec)}
        return Guess(args, named, _assumption(specs, "the model's config"))
    with suppress(SpecError):
        interface_of(model, (), given)
        return Guess((), given)  # it needs nothing more
    function = model.forward if isinstance(model, nn.Module) else model
    missing = [each for each in _required(function) if each.name not in given]
    if not missing:
        return Guess((), given)

    def arguments(specs: dict[str, Spec]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = [each.name for each in _required(function) if each.kind is not each.KEYWORD_ONLY]
        count = next((index for index, name in enumerate(names) if name not in specs), len(names))
        rest = {name: each for name, each in specs.items() if name not in names[:count]}
        return tuple(specs[name] for name in names[:count]), rest | given

    hints = hints_of(function)
    told = {each.name: found[0] for each in missing if each.name in hints and (found := choices_of(hints[each.name]))}
    search = _Search([each.name for each in missing], told, job.dtype if job else torch.get_default_dtype())
    specs = search.run(lambda specs: record(*arguments(specs))[0])
    basis = "the annotations" if len(told) == len(missing) else "what the first layers demand"
    return Guess(*arguments(specs), _assumption(specs, basis))


def _required(function: Any) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a builtin, or nothing to call, which the tracer refuses
        return []
    return [each for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]


def _assumption(specs: dict[str, Spec], basis: str) -> Assumption:
    text = ", ".join(f"{name} is {each.meta()}" for name, each in specs.items())
    axes = (pair for each in specs.values() for pair in zip(each.shape, each.examples))
    if examples := {f"{dim}={size}": None for dim, size in axes if size and not isinstance(dim, int)}:
        text += f" at {', '.join(examples)}"
    return Assumption(f"{text}, from {basis}", "guessed", None, kind="op")


class _Search:
    """Tries one form of input after another, and takes each width from the op that refuses another."""

    def __init__(self, names: list[str], told: dict[str, Annotation], dtype: torch.dtype) -> None:
        self._names, self._told, self._dtype, self._traces = names, told, dtype, 0
        # No layer demands anything of a mask or of lengths, so their names have to tell.
        self._marks = [x for x in names[1:] if x not in told and (MASK_NAME.search(x) or LENGTHS_NAME.search(x))]
        self._forms = {name: list(_forms_of(told[name], dtype)) if name in told else _FORMS for name in names}

    def run(self, record: Callable[[dict[str, Spec]], Recording]) -> dict[str, Spec]:
        """Return the first inputs that work. Failing that, those that got furthest, whose error is the model's own."""
        if self._marks and (specs := self._with_marks(record)):
            return specs
        self._traces = 0
        at, trials = dict.fromkeys(self._names, 0), list[_Trial]()
        together = False  # inputs that are misread together, as a query, a key and a value are, move on together
        while self._traces < _MOST_TRACES:
            trial = self._fitted({name: self._forms[name][at[name]] for name in at}, record)
            recording = trial.graph.recording
            if not _has_unbatched_convolution(trial.graph):
                trials.append(trial)
                if recording.error is None and not self._unknown(trial) and not _is_misread(trial):
                    return trial.specs
            last = next(iter(reversed(recording.graph.nodes)), None)
            behind = [name for name, reached in _reached(trial.graph, at).items() if last in reached]
            suspects = [name for name in behind or at if name in self._unknown(trial)] or behind or list(at)
            untried = [name for name in suspects if at[name] + 1 < len(self._forms[name])]
            if not untried:
                break
            together |= recording.error is None and not self._unknown(trial)
            moving = list(at) if together else untried[-1:] if behind else untried
            at |= {name: min(at[name] + 1, len(self._forms[name]) - 1) for name in moving}
        best = max(trials or [trial], key=lambda each: (-len(self._unknown(each)), sum(each.layers.values())))
        if self._unknown(best):
            raise self._refusal(best)
        return best.specs

    def _with_marks(self, record: Callable[[dict[str, Spec]], Recording]) -> dict[str, Spec] | None:
        """Return inputs whose masks and lengths follow the first input's positions, if those work at every size."""
        others = [name for name in self._names if name not in self._marks]
        for index, lead in enumerate(self._forms[others[0]]):
            forms = {name: self._forms[name][min(index, len(self._forms[name]) - 1)] for name in others}
            for mask, lengths in _marks_for(lead):
                forms |= {name: lengths if LENGTHS_NAME.search(name) else mask for name in self._marks}
                trial = self._fitted(forms, record)
                recording = trial.graph.recording
                works = recording.error is None and set(self._unknown(trial)) <= set(self._marks)
                is_free = not recording.pinned and all(
                    trial.specs[name].shape == spec(forms[name].axes).shape for name in self._marks
                )
                if works and is_free and not (_is_misread(trial) or _has_unbatched_convolution(trial.graph)):
                    return trial.specs
                if mask.dtype is torch.bool and not any(_reached(trial.graph, dict.fromkeys(self._marks)).values()):
                    break  # it failed before it came to them
        return None

    def _unknown(self, trial: _Trial) -> list[str]:
        return [name for name in self._names if name not in self._told and not trial.layers[name]]

    def _fitted(self, forms: dict[str, _Form], record: Callable[[dict[str, Spec]], Recording]) -> _Trial:
        """Trace on these forms, and again for as long as other sizes would get past the line that fails."""
        sizes: dict[str, int] = {}
        needs: list[bool | Condition] = []
        fixed: set[str] = set()
        tried: list[tuple[dict[str, Spec], Recording]] = []
        for _ in range(_MOST_ROUNDS):
            specs = {name: self._spec(name, form, sizes, fixed) for name, form in forms.items()}
            self._traces += 1
            try:
                tried = [(specs, record(specs))]
                break
            except TraceError as error:
                if not isinstance(error.partial, Recording):
                    raise
                tried.append((specs, recording := error.partial))
            # The last branch that the run took led to its failure, if any size did.
            given = {name for name, each in recording.symbols.items() if each.origin == "input"}
            guards = [each for each in recording.checks or recording.guards if each.condition.symbols <= given]
            if not guards or guards[-1].kind == "op":
                break
            needs.append(need := dims.negate(guards[-1].condition))
            held = [guard.condition for guard in guards if guard.kind == "op"]
            found, is_fixed = _solved(recording, need, [*held, *needs])
            if not found:
                break
            sizes |= found
            fixed.update(found if is_fixed else ())
        specs, recording = max(reversed(tried), key=lambda each: len(each[1].graph.nodes))
        graph = Graph(recording)
        reached = _reached(graph, specs)
        layers = [node for node, name in graph.names.items() if _DEMANDING.match(name) and _has_weight(graph, node)]
        return _Trial(specs, graph, {name: len(reached[name].intersection(layers)) for name in specs})

    def _spec(self, name: str, form: _Form, sizes: dict[str, int], fixed: set[str]) -> Spec:
        axes = form.axes.replace("{}", f"{name}_" * (len(self._names) > 1)).split()
        axes = [str(sizes[x]) if x in fixed else f"{x}={sizes[x]}" if x in sizes else x for x in axes]
        return spec(axes, form.dtype or self._dtype)

    def _refusal(self, trial: _Trial) -> InputsNeeded:
        unknown = self._unknown(trial)
        known = (" ".join(map(str, each.shape)) for name, each in trial.specs.items() if name not in unknown)
        specs, options, likely = [], [], next(known, "batch 3 h w")
        for name, each in trial.specs.items():
            axes = likely if name in unknown else " ".join(map(str, each.shape))
            dtype = "" if name in unknown or each.dtype.is_floating_point else str(each.dtype)
            if name in unknown and name in self._marks:
                axes, dtype = ("batch", "torch.int64") if LENGTHS_NAME.search(name) else ("batch seq", "torch.bool")
            specs.append(f'"{name}": spec("{axes}"{", " * bool(dtype)}{dtype})')
            options.append(f"{name}: {dtype.removeprefix('torch.')}[{axes}]" if dtype else f"{name}: {axes}")
        error = InputsNeeded(f"the model needs inputs, and nothing tells the shape of {' and '.join(unknown)}")
        error.details = [f"give a spec with the right axes for each, as in trace(model, {{{', '.join(specs)}}})"]
        error.options = " ".join(f"--input {shlex.quote(each)}" for each in options)
        return error


def _forms_of(annotation: Annotation, floats: torch.dtype) -> Iterator[_Form]:
    """Yield an annotation as a form. Where it allows any number of axes, yield one for each likely number."""
    dtypes = (
        floats,
        torch.float32,
        torch.long,
        torch.bool,
        *(x for x in vars(torch).values() if type(x) is torch.dtype),
    )
    dtype = next(filter(annotation.allows, dtypes), floats)
    axes = annotation.axes
    leads = ["batch", "batch seq", "batch channels h w", ""] if not axes or axes[0].is_variadic else ["", "seq", "h w"]
    for lead in leads[: None if any(axis.is_variadic for axis in axes) else 1]:
        words = []
        for index, axis in enumerate(axes):
            is_plain = axis.size and "{" not in axis.size
            words.append(lead if axis.is_variadic else axis.size if is_plain else f"{{}}axis{index}")
        yield _Form(" ".join(words), dtype)


def _marks_for(lead: _Form) -> Iterator[tuple[_Form, _Form]]:
    """Yield the forms that a mask and lengths may have beside an input of this form, the likeliest first."""
    names = [each for each in lead.axes.split() if each.isidentifier()]
    batch = next(filter(BATCH_NAME.fullmatch, names), None)
    positions = [each for each in names if each != batch]
    if batch is None or not positions:
        return
    shapes = ["{0} {1}", "{0} {1} {1}", "{0} 1 1 {1}", "{1} {1}", "{0} {1} 1"]
    if positions[-2:] == ["h", "w"]:
        shapes, positions = ["{0} 1 {1}", "{0} {1}"], [" ".join(positions)]
    for shape, dtype in product(shapes, (torch.bool, torch.long)):
        yield _Form(shape.format(batch, positions[0]), dtype), _Form(batch, torch.long)


def _solved(
    recording: Recording, need: bool | Condition, conditions: list[bool | Condition]
) -> tuple[dict[str, int], bool]:
    """Return the smallest sizes that meet the conditions, for one sample, with the sides of an image equal.

    Also say whether they are fixed: one value alone suits, or ``view(-1, n)`` asks for them.
    """
    inputs = {name: each for name, each in recording.symbols.items() if each.origin == "input"}
    batches = {name: 1 for name in dims.free_symbols(need) if BATCH_NAME.fullmatch(name)}
    names = [name for name in inputs if name in dims.free_symbols(need) and name not in batches]
    sides = [name for name in names if name in ("h", "w", "depth", "height", "width")]
    for chosen in filter(None, (sides, names[-1:], names[:1], names)):
        symbol = inputs[chosen[0]].formula
        held = {name: each.example or 1 for name, each in inputs.items()} | batches | dict.fromkeys(chosen, symbol)
        with suppress(dims.SearchTooLong):
            values = list(islice(dims.values_of(symbol, [dims.substitute(each, held) for each in conditions], 1), 3))
            if values := values[1:] if values[:1] == [1] and values[1:] else values:  # 1 may only broadcast
                return dict.fromkeys(chosen, values[0]), bool(batches) or len(values) == 1
    return {}, False


def _reached(graph: Graph, names: Mapping[str, Any]) -> dict[str, set[fx.Node]]:
    """Return the nodes that are computed from each input."""
    nodes = dict(zip(graph.recording.inputs, graph.recording.graph.find_nodes(op="placeholder")))
    return {name: set(graph.onward(nodes[name], lambda user: True)) for name in names}


def _has_weight(graph: Graph, node: fx.Node) -> bool:
    return any(each not in graph.fed for each, _ in operands(node))


def _has_unbatched_convolution(graph: Graph) -> bool:
    """Whether a convolution takes the batch for its channels, as it does where its input lacks an axis."""
    calls = (operands(node) for node, name in graph.names.items() if name.startswith("conv"))
    return any(len(given) > 1 and len(given[0][1]) < len(given[1][1]) for given in calls)


def _is_misread(trial: _Trial) -> bool:
    """Whether a layer takes the batch for its positions, or the positions for its channels."""
    graph, shape = trial.graph, next(iter(trial.specs.values())).shape
    along = (graph.named[each.node or ""] for each in mixed(graph))
    if any("softmax" not in graph.names[node] or len(axes_of(node, dims.symbol("batch"))) > 1 for node in along):
        return True
    if shape[:1] == (dims.symbol("seq"),):
        return not any(graph.batches.intersection(each.shape) for each in graph.recording.outputs)
    return str(shape[-1:]).endswith("features,)") and len(shape) == 3 and isinstance(shape[1], int)
