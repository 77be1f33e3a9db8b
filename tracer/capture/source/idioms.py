"""Recognize idioms in the model's code that need no guard, such as a size that is only printed.

Each must be proved from the syntax tree and from what each callee really is. Otherwise the guard is recorded.
"""

from __future__ import annotations

import ast
import dis
import logging
import pprint
import sys
import warnings
from functools import lru_cache
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch

from shapetrace.capture.frames import OURS, USER, caller, is_torchs, operation_of, owners, running, users_frames
from shapetrace.capture.source.syntax import NameLookup, Syntax, resolve, scope_of, scope_within, syntax_of
from shapetrace.compat import internals
from shapetrace.compat.code import loops

_PRINTERS = (print, pprint.pprint, warnings.warn, internals.traceable_assert)
_PRINTERS += (logging.debug, logging.info, logging.warning, logging.error, logging.critical, logging.log)  # type: ignore[assignment]
_TEXT_FUNCTIONS = (str, repr, format, list, tuple, map)
_TEXT_CONTAINERS = (ast.JoinedStr, ast.FormattedValue, ast.BinOp, ast.Tuple, ast.List, ast.Dict, ast.Starred)
_MAKES_TEXT = (ast.JoinedStr, ast.FormattedValue, ast.Call, ast.BinOp)
_FOLLOWED = 4  # names and calls that a text is followed through
_LOGGERS = frozenset(
    "logging json csv tqdm rich loguru yaml wandb mlflow comet_ml neptune clearml aim dvclive swanlab trackio".split()  # noqa: SIM905
)


def expands_if_needed(size: Any, frame: FrameType) -> bool:
    """Return whether the frame tests ``size != 1`` only in order to expand an axis of 1 to that size.

    The body of ``if batch != ids.shape[0]: ids = ids.expand(batch, -1)`` would do nothing where the test fails.
    """
    syntax = syntax_of(frame.f_code) if "expand" in frame.f_code.co_names else None
    tests = syntax.running(frame, ast.Compare) if syntax else []
    if syntax is None or len(tests) != 1 or operation_of(frame) != "COMPARE_OP":
        return False
    match syntax.parents[tests[0]]:
        case ast.If(
            test=ast.Compare(ops=[ast.NotEq()]),
            body=[ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name(owner), "expand"), args, []))],
            orelse=[],
        ) if name == owner:
            scope = scope_of(frame)
            tensor = scope(name)
            sizes = [-1 if ast.unparse(each) == "-1" else resolve(each, scope) for each in args]
            if getattr(type(tensor), "expand", None) is torch.Tensor.expand and tensor.dim() == len(sizes):
                pairs = zip(sizes, tensor.shape)
                return all(_is(new, -1) or (new is size and _is(old, 1)) for new, old in pairs)
    return False


def _is(value: Any, number: int) -> bool:
    return type(value) is int and value == number


def called_by_einops(frame: FrameType) -> bool:
    return frame.f_globals is getattr(sys.modules.get("einops.einops"), "__dict__", None)


def in_a_logger() -> bool:
    """Return whether the code that is running belongs to a library for logs, metrics or progress bars."""
    for frame in running():
        if (
            str(frame.f_globals.get("__name__")).partition(".")[0] in _LOGGERS
            or "tensorboard" in frame.f_code.co_filename
        ):
            return True
        if owners[frame.f_code.co_filename] == USER:
            return False
    return False


def is_for_people(frame: FrameType) -> bool:
    """Return whether the text that this frame is formatting can only end up in a message."""
    while (owner := owners[frame.f_code.co_filename]) != USER:
        if owner >= OURS or is_torchs(frame) or frame.f_globals is vars(logging) or frame.f_back is None:
            return True
        frame = frame.f_back
    syntax = syntax_of(frame.f_code)
    if syntax is None:
        return False
    flow = _TextFlow(syntax, scope_of(frame), leaves_model=len(users_frames(2)) == 1)
    nodes = syntax.running(frame, *_MAKES_TEXT)
    return bool(nodes) and all(flow.prints(node) or flow.is_only_printed(node) for node in nodes)


def only_reports(frame: FrameType, statement: ast.stmt) -> bool:
    """Return whether a statement of the frame's function only raises, or shows something to a person."""
    syntax = syntax_of(frame.f_code)
    if syntax is not None and isinstance(statement, ast.Expr):
        return _TextFlow(syntax, scope_of(frame)).prints(statement.value)
    return isinstance(statement, (ast.Raise, ast.Pass))


class _TextFlow:
    """Follows a piece of text through one function's syntax tree."""

    def __init__(self, syntax: Syntax, scope: NameLookup, leaves_model: bool = False, depth: int = _FOLLOWED) -> None:
        self._syntax, self._scope, self._leaves_model, self._depth = syntax, scope, leaves_model, depth
        self._followed: set[str] = set()

    def prints(self, call: ast.AST) -> bool:
        """Return whether this is a call that only shows its arguments to a person."""
        if not isinstance(call, ast.Call):
            return False
        if isinstance(self._syntax.parents[call], ast.Raise):
            kind = resolve(call.func, self._scope)
            return isinstance(kind, type) and issubclass(kind, BaseException)
        callee, terminal = resolve(call.func, self._scope), (sys.stdout, sys.stderr)
        if type(callee) in (MethodType, BuiltinMethodType):
            if issubclass(type(callee.__self__), (logging.Logger, logging.LoggerAdapter)):
                return isinstance(self._syntax.parents[call], ast.Expr)
            if _among(callee.__self__, terminal):
                return True
        files = [each.value for each in call.keywords if each.arg in ("file", "stream", None)]
        return _among(callee, _PRINTERS) and all(_among(resolve(each, self._scope), terminal) for each in files)

    def is_only_printed(self, node: ast.AST) -> bool:
        """Return whether the value of an expression can reach nothing but a message."""
        parent = self._syntax.parents[node]
        if isinstance(parent, _TEXT_CONTAINERS):
            return self.is_only_printed(parent)
        match parent:
            case ast.keyword():
                return self._is_printed_by(self._syntax.parents[parent], parent)
            case ast.Call(callee) if callee is not node:
                return self._is_printed_by(parent, node)
            case ast.IfExp(test) if test is not node:
                return self.is_only_printed(parent)
            case ast.ListComp(element) | ast.GeneratorExp(element) if element is node:
                return self.is_only_printed(parent)
            case ast.Assert(_, message):
                return message is node
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.AugAssign(ast.Name(name)):
                return self._name_is_only_printed(name, self._syntax.function_around(parent))
            case ast.Return():
                return self._leaves_model and self._syntax.function_around(parent) is self._syntax.definition()
        return False

    def _is_printed_by(self, call: Any, argument: ast.AST) -> bool:
        if not isinstance(call, ast.Call) or self.prints(call):
            return isinstance(call, ast.Call)
        callee = resolve(call.func, self._scope)
        carries = _among(callee, _TEXT_FUNCTIONS) or (
            type(callee) is BuiltinMethodType and type(callee.__self__) is str
        )
        if callee is map:
            carries = _among(resolve(call.args[0], self._scope), _TEXT_FUNCTIONS)
        if carries:
            return self.is_only_printed(call)
        function: Any = callee.__func__ if type(callee) is MethodType else callee
        syntax = syntax_of(function.__code__) if type(function) is FunctionType and self._depth else None
        definition = syntax.definition() if syntax else None
        if syntax is None or definition is None or any(isinstance(each, ast.Starred) for each in call.args):
            return False
        wanted = definition.args
        names = [each.arg for each in (*wanted.posonlyargs, *wanted.args)][function is not callee :]
        if isinstance(argument, ast.keyword):
            name = argument.arg if argument.arg in (*names, *(each.arg for each in wanted.kwonlyargs)) else None
        else:
            index = call.args.index(argument)  # type: ignore[arg-type]
            name = names[index] if index < len(names) else wanted.vararg.arg if wanted.vararg else None
        inner = _TextFlow(syntax, scope_within(function), depth=self._depth - 1)
        return isinstance(name, str) and inner._name_is_only_printed(name, definition)

    def _name_is_only_printed(self, name: str, function: ast.AST | None) -> bool:
        if function is None or name in self._followed:
            return function is not None
        self._followed.add(name)
        for node in ast.walk(function):
            match node:
                case ast.Global(names) | ast.Nonlocal(names) if name in names:
                    return False
                case ast.Name("locals" | "vars" | "eval" | "exec"):
                    return False
                case ast.Name(used, ast.Load()) if used == name and not self.is_only_printed(node):
                    return False
        return True


def _among(value: Any, others: tuple[Any, ...]) -> bool:
    return any(value is other for other in others)


def in_a_loop(frame: FrameType) -> bool:
    """Return whether the frame's code jumps back over the instruction that is running."""
    return any(frame.f_lasti in loop for loop in loops(frame.f_code))


def side_that_survives() -> bool | None:
    """Return the outcome of the running test that does not raise, if the other can only raise, as in ``assert``."""
    frame = caller()
    return _surviving_side(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _surviving_side(code: CodeType, offset: int) -> bool | None:
    program = list(dis.get_instructions(code))
    position = {instruction.offset: index for index, instruction in enumerate(program)}
    index = max(index for at, index in position.items() if at <= offset)
    # Since Python 3.13 a comparison takes the truth of its own result.
    index += program[index].opname == "COMPARE_OP" and program[index].argrepr.startswith("bool(")
    while program[index].opname in ("TO_BOOL", "EXTENDED_ARG"):
        index += 1
    test = program[index]
    if not (test.opname.startswith("POP_JUMP") and test.opname.endswith(("TRUE", "FALSE"))):
        return None

    def raises(index: int) -> bool:
        for instruction in program[index:]:
            if instruction.opname == "RAISE_VARARGS":
                return True
            if instruction.opname.startswith(("RETURN", "JUMP", "POP_JUMP", "FOR_ITER")):
                break
        return False

    jumps_when = test.opname.endswith("TRUE")
    if raises(index + 1):
        return jumps_when
    if raises(position[test.argval]):
        return not jumps_when
    # In ``if a or b: raise`` and ``assert a or b``, only the last test falls into the raise.
    return None
