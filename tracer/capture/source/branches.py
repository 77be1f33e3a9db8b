"""Inspect the ``if`` or ``while`` around the model's running line, to see what a tested value decides."""

from __future__ import annotations

import ast
from types import FrameType
from typing import Any

from torch.nn.modules import container

from shapetrace.capture.source.idioms import in_a_loop, only_reports
from shapetrace.capture.source.syntax import Syntax, syntax_of
from shapetrace.compat.code import may_loop


def only_makes_contiguous(frame: FrameType) -> bool:
    """Return whether the frame asks about a tensor's layout only to decide on calling its ``contiguous()``."""
    syntax = syntax_of(frame.f_code) if "contiguous" in frame.f_code.co_names else None
    if syntax is None:
        return False
    calls = [each for each in syntax.running(frame, ast.Call) if _method(each) in ("is_contiguous", "stride")]
    return bool(calls) and all(_sides_agree(syntax, call) for call in calls)


def _method(call: ast.Call) -> str | None:
    return call.func.attr if isinstance(call.func, ast.Attribute) else None


def _sides_agree(syntax: Syntax, call: Any) -> bool:
    branch = _tested_by(syntax, call)
    if not isinstance(branch, (ast.If, ast.IfExp)):
        return False
    tensor = ast.unparse(call.func.value)
    sides: list[Any] = [branch.body, branch.orelse]
    if isinstance(branch, ast.IfExp):
        sides = [[each] for each in sides]
    elif not branch.orelse and isinstance(branch.body[-1], ast.Return):
        block = getattr(syntax.parents[branch], "body", [])
        sides[1] = block[block.index(branch) + 1 :] if branch in block else []
    texts = [[ast.unparse(each).replace(f"{tensor}.contiguous()", tensor) for each in side] for side in sides]
    first, second = ([text for text in side if text != f"{tensor} = {tensor}"] for side in texts)
    return first == second


def _tested_by(syntax: Syntax, node: Any) -> ast.AST | None:
    """Find the statement or expression whose test is, or holds, this node."""
    while isinstance(node, ast.expr):
        parent = syntax.parents[node]
        if getattr(parent, "test", None) is node:
            return parent
        node = None if isinstance(parent, ast.NamedExpr) else parent
    return None


def ends_a_loop(frame: FrameType) -> bool:
    """Return whether the frame is testing if a ``while`` loop goes on. Without source, any loop may be one."""
    if not may_loop(frame.f_code):
        return False
    syntax = syntax_of(frame.f_code)
    if syntax is None:
        return in_a_loop(frame)
    loops = [each for each in syntax.parents if isinstance(each, ast.While)]
    tests = [loop.test for loop in loops]
    for branch in (each for loop in loops for each in ast.walk(loop) if isinstance(each, ast.If)):
        if any(isinstance(each, (ast.Break, ast.Return)) for each in (*branch.body, *branch.orelse)):
            tests.append(branch.test)
    return any(test.lineno <= frame.f_lineno <= (test.end_lineno or 0) for test in tests)


def looks_up(frame: FrameType) -> bool:
    """Return whether the frame uses a number as an index or a key, and not as a count."""
    if frame.f_code.co_filename == container.__file__:
        return True
    syntax = syntax_of(frame.f_code)
    nodes = (
        syntax.running(frame, ast.Subscript, ast.Call, ast.BinOp, ast.JoinedStr, ast.FormattedValue) if syntax else []
    )
    return syntax is not None and bool(nodes) and all(_is_key(syntax, each) for each in nodes)


def _is_key(syntax: Syntax, node: ast.AST) -> bool:
    match node:
        case ast.Subscript(slice=index):
            return not any(isinstance(each, ast.Slice) for each in ast.walk(index))
        case ast.JoinedStr() | ast.FormattedValue():
            return True
        case ast.Call(ast.Name("int" | "str")):
            return getattr(syntax.parents[node], "slice", None) is node
    return False


def steers(frame: FrameType) -> bool:
    """Return whether the number that the frame is reading goes on to a test or a count in its function."""
    syntax = syntax_of(frame.f_code)
    reads = syntax.running(frame, ast.Call, ast.If, ast.While, ast.IfExp) if syntax else []
    if syntax is None or not reads or (function := syntax.function_around(reads[-1])) is None:
        return False
    nodes, names = list(ast.walk(function)), set[str]()

    def holds_it(part: ast.AST) -> bool:
        inside = list(ast.walk(part))
        return any(
            each in reads or (isinstance(each, (ast.Name, ast.Attribute)) and ast.unparse(each) in names)
            for each in inside
        )

    assignments: list[Any] = [each for each in nodes if isinstance(each, (ast.Assign, ast.AugAssign, ast.NamedExpr))]
    for each in sorted(assignments, key=lambda each: each.lineno):
        if holds_it(each.value):
            names.update(map(ast.unparse, getattr(each, "targets", None) or [each.target]))
    for node in nodes:
        match node:
            case ast.If(test, body, orelse) if all(only_reports(frame, each) for each in (*body, *orelse)):
                continue
            case ast.If(test) | ast.While(test) | ast.IfExp(test) if node in reads[-1:] or holds_it(test):
                return True
            case ast.Call(ast.Name("int" | "round"), [number]) if holds_it(number):
                return True
    return False


def decides_state(frame: FrameType) -> bool:
    """Return whether the test that an optimizer's frame is making decides what it keeps, or how long it goes on."""
    syntax = syntax_of(frame.f_code)
    if syntax is None:
        return True
    for branch in (each for each in syntax.parents if isinstance(each, (ast.If, ast.While))):
        if branch.test.lineno <= frame.f_lineno <= (branch.test.end_lineno or 0):
            return isinstance(branch, ast.While) or any(map(_keeps_or_leaves, ast.walk(branch)))
    return False


def _keeps_or_leaves(node: ast.AST) -> bool:
    match node:
        case ast.Return() | ast.Break() | ast.Continue() | ast.Call(ast.Attribute(attr="append" | "setdefault")):
            return True
        case ast.Assign([ast.Subscript(), *_], value):
            return any(isinstance(each, ast.Call) for each in ast.walk(value))
    return False
