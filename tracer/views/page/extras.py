"""Build the viewer's data: the dump, and under "page" what only Python can work out from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from rich.style import Style
from rich.text import Text

from shapetrace.analysis.allocator import NOTE, Loop
from shapetrace.analysis.cost import Cost
from shapetrace.analysis.fitting import Fit
from shapetrace.meta import TraceError
from shapetrace.meta.amounts import bytes_in
from shapetrace.meta.gpus import Gpu
from shapetrace.record.recording import Recording
from shapetrace.views.arguments import argument_names
from shapetrace.views.dump.document import Json, formula, to_document
from shapetrace.views.excerpts import Places, excerpts_of
from shapetrace.views.names import assumption_words, portable
from shapetrace.views.page.doubts import ShownPath, as_text, doubts_of
from shapetrace.views.runs import runs_of
from shapetrace.views.terminal.listing import highlighted


def page_document(
    paths: Sequence[ShownPath],
    unexplored: str | None,
    chosen: ShownPath,
    sizes: Mapping[str, int],
    fit: Fit | None = None,
) -> Json:
    """Make the document of a page that opens on the ``chosen`` path, with its sliders at ``sizes``."""
    start = _opening_sizes(paths[0], chosen, sizes)
    points = {path: path.example for path in paths}  # the sizes that each path's cost is worked out for
    costs = {path: path.cost for path in paths}
    with suppress(TraceError):
        if start:
            costs[chosen], points[chosen] = chosen.cost_for(start), start
    first, *others = ((path.recording, costs[path]) for path in paths)
    document = to_document(*first, others, unexplored)
    for path, entry in zip(paths, (document, *document.get("paths", ()))):
        entry["page"] = _extras(path.recording, costs[path], entry) | {"doubts": doubts_of(path, points[path])}
    document["page"] |= {"path": paths.index(chosen), "start": as_text(start), "fit": _limit(first[0].gpu, fit)}
    return document


def _opening_sizes(first: ShownPath, chosen: ShownPath, sizes: Mapping[str, int]) -> dict[str, int]:
    """Fill in the input sizes that were not given: from the first example, unless that leaves the chosen path."""
    symbols = chosen.recording.symbols
    given = {name: size for name, size in sizes.items() if name in symbols and symbols[name].origin != "sizes"}
    if not given:
        return {}
    usual, own = ({**path.example, **given} for path in (first, chosen))
    return own if chosen.admits(own) and not chosen.admits(usual) else usual


def _limit(gpu: Gpu | None, fit: Fit | None) -> Json | None:
    """Describe the memory that the sliders' marks are for: the amount of ``--fit``, or else the card."""
    answer = {"name": fit.name, "value": str(fit.value), "open": fit.is_open} if fit else {}
    if fit and fit.memory:
        return answer | {"limit": f"in {fit.memory}", "memory": str(bytes_in(fit.memory))}
    return answer | {"limit": "on the card", "memory": None} if gpu else None


def _extras(recording: Recording, cost: Cost | None, document: Json) -> Json:
    places = Places(excerpts_of(recording))
    nodes = [*document["nodes"], *(document["backward"]["nodes"] if document["backward"] else ())]
    calls = {(node["target"], len(node["args"])) for node in nodes if "args" in node and node["op"] != "output"}
    index = {node: at for at, node in enumerate(recording.graph.nodes)}
    return {
        "arguments": {f"{target} {count}": argument_names(target, count) for target, count in sorted(calls)},
        "outcomes": [
            assumption_words(portable(each.text), each.source.text if each.source else "")[1]
            for each in recording.assumptions
        ],
        "colours": [
            list(map(_colours, highlighted(each._replace(lines=tuple(entry["lines"])))))
            for each, entry in zip(places.excerpts, document["excerpts"])
        ],
        # The excerpt, the line, the first and the last node, and the nodes that are its results.
        "runs": [
            [place, run.source.line, index[run.ops[0]], index[run.ops[-1]], [index[node] for node in run.results]]
            for run in runs_of(recording, places)
            if (place := places.find(run.source)) is not None
        ],
        "loop": cost and recording.gpu and _loop(cost, recording.gpu),
    }


def _loop(cost: Cost, gpu: Gpu) -> Json:
    """The allocator's requests, for the page to replay at any sizes. Each names its size by an index."""
    loop = Loop(cost, gpu)
    distinct = {size: index for index, size in enumerate(dict.fromkeys([*loop.sizes, *dict(loop.growth).values()]))}
    return {
        "formulas": list(map(formula, distinct)),
        "sizes": [distinct[size] for size in loop.sizes],
        "resident": loop.resident,
        "growth": [[index, distinct[added]] for index, added in loop.growth],
        "workspaces": list(loop.workspaces.items()),
        "first": loop.first,
        "later": loop.later,
        "passing": loop.passing,
        "heirs": list(loop.heirs.items()),
        "context": gpu.context_bytes,
        "note": NOTE,
    }


def _colours(line: Text) -> list[tuple[int, int, str]]:
    """The start, end and colour of each piece that has one."""
    styles = [(span, span.style) for span in line.spans if isinstance(span.style, Style)]
    return [
        (span.start, span.end, style.color.name if style.color else "dim")
        for span, style in styles
        if (style.color or style.dim) and line.plain[span.start : span.end].strip()
    ]
