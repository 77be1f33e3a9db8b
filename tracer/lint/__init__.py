"""Likely bugs that raise no error. Each pass reads a finished ``Recording`` and yields findings."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from shapetrace.lint import batch, broadcasts, claims, reshapes, weights
from shapetrace.lint.graph import Graph
from shapetrace.lint.silence import is_silenced
from shapetrace.record.program import Program
from shapetrace.record.recording import Finding, Probed, Recording

_PASSES = (
    lambda graph: graph.recording.observed,
    broadcasts.crossed,
    broadcasts.indexed,
    reshapes.scrambled,
    batch.resized,
    batch.squeezed,
    batch.mixed,
    batch.lost,
    batch.coincidences,
    claims.untrue,
    weights.unregistered,
    weights.from_outside,
    weights.made_anew,
    weights.without_gradient,
)


def findings_of(recording: Recording) -> list[Finding]:
    """Return all that has been found, with the probe's findings if it has run."""
    whole = recording.whole or recording
    return [*without_probe(whole), *(whole.probed.findings if whole.probed else ())]


def without_probe(recording: Recording) -> list[Finding]:
    """In the order of execution. After ``at`` they are still those of the formulas, as numbers hide these bugs."""
    whole = recording.whole or recording
    if whole.findings is None:
        graph = Graph(whole)
        whole.findings = _sifted(graph, (finding for find in _PASSES for finding in find(graph)))
    return whole.findings


def run_probe(recording: Recording, program: Program | None) -> list[str]:
    """Probe a trace once, and return a sentence for each part of the probe that did not run."""
    whole = recording.whole or recording
    if whole.probed is None:
        from shapetrace.lint.probe import probe

        graph = Graph(whole)
        found, notes = probe(graph, program)
        # One mistake often fails several questions, and the shapes alone may have shown it.
        lines = {each.source for each in without_probe(whole) if each.code not in weights.CODES}
        firsts = {each.source: each for each in reversed(found) if each.source not in lines}
        whole.probed = Probed(_sifted(graph, firsts.values()), notes)
    return whole.probed.notes


def _sifted(graph: Graph, findings: Iterable[Finding]) -> list[Finding]:
    alike: dict[object, list[Finding]] = {}
    for finding in findings:
        node = graph.named.get(finding.node or "")
        if not is_silenced(finding.code, (finding.source, *(node.meta.get("callers", ()) if node else ()))):
            # A line that runs in every block is one mistake, but one line may name several weights.
            subject = finding.message if finding.code in weights.CODES else None
            alike.setdefault((finding.code, finding.source, subject), []).append(finding)
    order = {name: index for index, name in enumerate(graph.named if alike else ())}
    return sorted(map(_merged, alike.values()), key=lambda finding: order.get(finding.node or "", len(order)))


def _merged(findings: list[Finding]) -> Finding:
    first = findings[0]
    nodes = dict.fromkeys(each.node for each in findings)
    return replace(first, repeats=tuple(node for node in nodes if node and node != first.node))
