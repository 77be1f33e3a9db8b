"""Trace whole model libraries, and check each trace at a second size against a run of the model itself.

python tests/sweeps/libraries.py                    # everything; a second run goes on where the first stopped
python tests/sweeps/libraries.py timm --only 'vit*' --fresh
"""

import argparse
import copy
import json
import multiprocessing
import sys
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
from catalog import LIBRARIES, Case, specs, tensor
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shapetrace import GuardError, Trace, TraceError, spec, trace
from shapetrace.capture.model.boundary import split_inputs
from shapetrace.meta import metas_in
from shapetrace.record.copying import walk

sys.path.append(str(Path(__file__).parents[1]))
from support.wiring import AsProxies, from_paths_alone, module_edges, output_nodes

SECONDS_PER_MODEL = 300
MOST_ELEMENTS = 1 << 28  # of one weight, in a run with values
MOST_BYTES = 2 << 30  # of the other tensors that are alive at once in such a run


class IntegersAreReal(TorchDispatchMode):
    """Runs on ``meta``, but keeps masks and positions on the CPU, since models read them."""

    def __init__(self, seen: set[Any]) -> None:
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(each.is_meta for each in tensors):
            indices = args[1:2] if "index" in str(op) and isinstance(args[1], list) else ()
            args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
            args = (args[0], *indices, *args[1 + len(indices) :])
            kwargs |= {"device": "meta"} if kwargs.get("device") else {}
        elif kwargs.get("device") == torch.device("meta"):
            kwargs["device"] = torch.device("cpu")
        if "_grouped_mm" in str(op):  # its meta kernel knows only what CUDA accepts
            return note(self.seen, op(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype))
        return note(self.seen, op(*args, **kwargs))


class NoteResults(TorchFunctionMode):
    def __init__(self, seen: set[Any]) -> None:
        self.seen = seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.device.__get__:
            return torch.device("cpu")  # as the trace says: models choose their path by it
        return note(self.seen, func(*args, **(kwargs or {})))


def note(seen: set[Any], result: Any) -> Any:
    with torch._C.DisableTorchFunction():
        seen.update((tuple(each.shape), each.dtype) for each in tree_leaves(result) if isinstance(each, torch.Tensor))
    return result


def run_for_real(case: Case, sizes: dict[str, int]) -> tuple[list[torch.Tensor], set[Any]] | Exception:
    """The model's outputs, and the shape and dtype of every tensor on the way."""
    args, kwargs = split_inputs(case.inputs(partial(tensor, case, sizes)), None)
    seen: set[Any] = set()
    try:
        model = copy.deepcopy(case.model)  # a model may keep a table from one run to the next
        with IntegersAreReal(seen), NoteResults(seen):
            output = model(*args, **kwargs)
    except Exception as error:
        return error
    return [each for _, each in walk(output) if isinstance(each, torch.Tensor)], seen


def disagreement(traced: Trace, outputs: list[torch.Tensor], seen: set[Any], inner: bool) -> str | None:
    if len(outputs) != len(traced.outputs):
        return f"{len(traced.outputs)} outputs, really {len(outputs)}"
    for meta, real in zip(traced.outputs, outputs):
        fits = meta.ndim == real.dim() and all(a == b or not isinstance(a, int) for a, b in zip(meta.shape, real.shape))
        if not fits or meta.dtype != real.dtype:
            return f"output {meta}, really {real.dtype} {list(real.shape)}"
    for node in traced.graph.nodes if inner else ():
        for meta in metas_in(node.meta.get("tensor_meta")) if "call" in node.meta else ():
            if meta.shape and all(isinstance(size, int) for size in meta.shape) and meta[:2] not in seen:
                return f"{node.name} at {node.meta['source']} is {meta}, which the real run never makes"
    return None


def second_size(case: Case, traced: Trace) -> tuple[str, str]:
    """Whether the trace "holds", is "guarded" against sizes that the model takes, is "unchecked", or "wrong"."""
    refusal = ""
    for sizes in (*case.others, {**case.example, "batch": 3}):
        last = sizes not in case.others
        if last and (
            "batch" not in sizes or (refusal and not isinstance(run_for_real(case, case.others[-1]), Exception))
        ):
            break
        try:
            narrow = traced.at({name: size for name, size in sizes.items() if name in traced.symbols})
        except GuardError as error:
            refusal = refusal or str(error)
            continue
        real = run_for_real(case, sizes)
        if isinstance(real, Exception):
            if isinstance(run_for_real(case, case.example), Exception):
                return "unchecked", f"the model cannot run without data: {real}"
            return "wrong", f"accepts {sizes}, where the model raises {real!r}"
        # Where data decides the path, other data may take another.
        problem = disagreement(narrow, *real, inner=not case.real)
        return ("wrong", f"at {sizes}: {problem}") if problem else ("holds", "batch alone" if last else "")
    return "guarded", refusal


def with_explore(case: Case) -> tuple[str, str]:
    """Whether an explored trace "answers" as the model does at a second size, at batch 1 and at length 1."""
    traced = trace(case.model, specs(case), explore=True)
    ones = [names for names in (["batch"], ["seq", "target"], ["batch", "seq", "target"]) if names[0] in case.example]
    points = [
        *case.others[:2],
        *({name: 1 if name in names else size for name, size in case.example.items()} for names in ones),
    ]
    for sizes in {tuple(point.items()): point for point in points}.values():
        real = run_for_real(case, sizes)
        try:
            narrow = traced.at({name: size for name, size in sizes.items() if name in traced.symbols})
        except TraceError as error:
            if isinstance(real, Exception):
                continue
            return "wrong" if isinstance(error, GuardError) else "refuses", f"at {sizes}: {error}"
        if isinstance(real, Exception):
            return "wrong", f"accepts {sizes}, where the model raises {real!r}"
        if problem := disagreement(narrow, *real, inner=not case.real):
            return "wrong", f"at {sizes}: {problem}"
    return "answers", f"{len(traced.paths)} paths"


def with_values(model: Any) -> Any:
    """A copy on the CPU, whose weights all lie in one stretch of random numbers."""
    weights = [*model.parameters(), *model.buffers()]
    if (longest := max(each.numel() for each in weights)) > MOST_ELEMENTS:
        raise MemoryError(f"a weight has {longest} elements")
    numbers, memo = torch.randn(longest).mul_(0.02), {}
    for each in weights:
        values = numbers[: each.numel()].view(each.shape)
        if isinstance(each, torch.nn.Parameter):
            memo[id(each)] = torch.nn.Parameter((values + 1 if each.dim() == 1 else values).to(each.dtype), False)
        else:
            memo[id(each)] = (values.abs() + 1).to(each.dtype) if each.is_meta else each
    return copy.deepcopy(model, memo)


def wiring(case: Case, traced: Trace) -> tuple[str, str]:
    """Whether the graph's edges are "right", "wrong" or "unchecked", by the two oracles."""
    args, kwargs = split_inputs(case.inputs(partial(tensor, case, case.example)), None)
    try:
        with IntegersAreReal(set()), NoteResults(set()):
            given = [each for _, each in walk((args, kwargs)) if isinstance(each, torch.Tensor)]
            reference = AsProxies(copy.deepcopy(case.model), given)
            wanted = reference.edges_of(*args, **kwargs)
    except Exception as error:
        return "unchecked", repr(error)
    if (got := module_edges(traced.graph, case.model)) != wanted:
        return "wrong", f"extra edges {sorted(got - wanted)[:4]}, missing {sorted(wanted - got)[:4]}"
    if not reference.writes:
        return "right", "nothing is written in place"
    cost = traced.at({name: size for name, size in case.example.items() if name in traced.symbols}).cost
    if (needed := cost.peak_bytes - cost.peak_by_kind.get("parameter", 0)) > MOST_BYTES:
        return "unchecked", f"a run with values needs {needed} bytes beside its weights"

    def real_input(axes: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return tensor(replace(case, real=dtype.is_floating_point), case.example, axes, dtype)

    try:
        model = case.model if case.real else with_values(case.model)
        args, kwargs = split_inputs(case.inputs(real_input), None)
        with torch.no_grad():
            real = [each for _, each in walk(model(*args, **kwargs)) if isinstance(each, torch.Tensor)]
    except Exception as error:
        return "unchecked", f"the model does not run on invented weights: {error!r}"
    args, kwargs = split_inputs(case.inputs(real_input), None)
    again = trace(model, args, kwargs)
    given = [each for _, each in walk((args, kwargs)) if isinstance(each, torch.Tensor)]
    for node, value, expected in zip(nodes := output_nodes(again.graph), from_paths_alone(again, nodes, given), real):
        if value.shape != expected.shape or not torch.allclose(value, expected, rtol=1e-3, atol=1e-4, equal_nan=True):
            return "wrong", f"a node that matters to {node.name} has no path there"
    return "right", "values compared"


def shortened(case: Case) -> tuple[Case, Trace] | None:
    """A language model without the repeats at the end of its layer lists, which real runs would take minutes over."""
    if not any("input_ids" in path for path, _ in walk(specs(case))):
        return None
    memo: dict[int, Any] = {}
    for layers in case.model.modules():
        if type(layers) is torch.nn.ModuleList and len(layers) > 4 and "expert" not in type(layers[0]).__name__.lower():
            kinds = [tuple(type(each) for each in layer.modules()) for layer in layers]
            if len(kinds[0]) >= 8:
                memo[id(layers)] = layers[: max(2, *(kinds.index(kind) + 1 for kind in kinds))]
    short = replace(case, model=copy.deepcopy(case.model, memo))
    return short, trace(short.model, specs(short))


def examine(build: Any, backward: bool = True) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    try:
        case = build()
    except Exception as error:
        return {"status": "unbuilt", "detail": repr(error)}
    try:
        traced = trace(case.model, specs(case))
    except TraceError as error:
        real = run_for_real(case, case.example)
        # A default config that the model itself cannot run is no fault of the tracer's.
        broken = isinstance(real, Exception) and "meta" not in str(real).lower()
        return {"status": "unrunnable" if broken else "error", "detail": f"{error}\nThe model: {real!r:.200}"}
    ways = Counter(node.meta["rule"].way for node in traced.graph.nodes if "rule" in node.meta)
    rules = (node.meta.get("rule") for node in traced.graph.nodes)
    result = {"ways": ways, "unpatched": sorted({rule.name for rule in rules if rule and rule.way != "patch"})}
    with suppress(TraceError):
        case, traced = shortened(case) or (case, traced)
    result["status"], result["detail"] = second_size(case, traced)
    for index in range(len(case.others) - 2) if result["status"] == "guarded" else ():
        # Many models branch on being at their training size. Then any other size that they take is the general case.
        moved = replace(case, example=case.others[index], others=case.others[index + 1 :])
        with suppress(TraceError):
            status, detail = second_size(moved, trace(case.model, specs(moved)))
            result |= {"status": status, "detail": detail} if status != "guarded" else {}
            break
    if result["status"] != "unchecked":
        result["explored"], result["explored detail"] = with_explore(case)
    result["wiring"], result["wiring detail"] = wiring(case, traced)
    if backward and not case.real:
        try:
            pins = trace(case.model, specs(case), backward=True)._recording.pinned
            extra = [f"{guard!r} by {guard.op}" for name, guard in pins.items() if name not in traced._recording.pinned]
            result["backward"] = f"pins {extra}" if extra else "ok"
        except TraceError as error:
            result["backward"] = str(error)
    return result


def examine_apart(build: Any) -> dict[str, Any]:
    """In a process of its own, which a crash or a hang cannot take the sweep down with."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(examine(build)))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS_PER_MODEL) else {"status": "error", "detail": "timed out"}
    except EOFError:
        return {"status": "error", "detail": "crashed"}
    finally:
        process.kill()
        process.join()


def summary(results: dict[str, dict[str, Any]]) -> Table:
    columns = "library models trace hold guarded unchecked wrong explored wired backward patched"
    table = Table(*columns.split(), box=None, padding=(0, 1, 0, 0))
    for library, rows in results.items():
        count = Counter(row["status"] for row in rows.values())
        models = len(rows) - count["unbuilt"] - count["unrunnable"]
        ways = sum((Counter(row.get("ways")) for row in rows.values()), Counter())
        backward = [row["backward"] == "ok" for row in rows.values() if "backward" in row]
        explored = [row["explored"] == "answers" for row in rows.values() if "explored" in row]
        wired = [row["wiring"] == "right" for row in rows.values() if "wiring" in row]
        classes = [count[each] for each in ("holds", "guarded", "unchecked", "wrong")]
        patched = (ways["patch"] + ways["aten"]) / max(ways.total(), 1)
        cells = [
            models,
            models - count["error"],
            *classes,
            f"{sum(explored)}/{len(explored)}",
            f"{sum(wired)}/{len(wired)}",
            f"{sum(backward)}/{len(backward)}",
            f"{patched:.3%}",
        ]
        table.add_row(library, *map(str, cells))
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("libraries", nargs="*", help=", ".join(LIBRARIES))
    parser.add_argument("--only", default="*", help="a glob over model names")
    parser.add_argument("--fresh", action="store_true", help="examine models again that have a result")
    parser.add_argument("--retry", action="store_true", help="examine models again that did not fully pass")
    parser.add_argument("--results", type=Path, default=Path("sweep-results"))
    options = parser.parse_args()
    options.results.mkdir(exist_ok=True)
    # Meta kernels and transformers import these on first use: once here is quicker than once a model.
    import torch._dynamo

    trace(torch.special.airy_ai, spec("n"))
    torch.ones(2, device="meta").softmax(0)

    results = {}
    for library in options.libraries or LIBRARIES:
        path = options.results / f"{library}.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        rows = results[library] = {row["name"]: row for row in map(json.loads, lines)}
        entries = list(LIBRARIES[library]())
        for name, build in track(entries, description=library, auto_refresh=False):
            row = rows.get(name)
            passed = row and row["status"] in ("holds", "unbuilt", "unrunnable") and row.get("backward", "ok") == "ok"
            passed = passed and row.get("explored", "answers") == "answers" and row.get("wiring") != "wrong"
            if fnmatch(name, options.only) and (row is None or options.fresh or (options.retry and not passed)):
                rows[name] = {"name": name, **examine_apart(build)}
                with path.open("a") as file:
                    print(json.dumps(rows[name]), file=file)
    Console().print(summary(results))
    verdicts = ("status", "explored", "wiring")
    return any("wrong" in map(row.get, verdicts) for rows in results.values() for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
