"""Tell which node a use of a tensor reads, after a call has returned that very tensor.

``y = x.float()`` makes a node, but ``y is x``, as in PyTorch, so the tensor cannot say whether ``x`` or ``y`` is being
used. The model's code can. Each operand is followed back through the variables, arguments and results of the Python
functions that ran, until it meets such a call. If it meets none, it reads the node that made the tensor.

The nodes of such calls are the tensor's "further nodes". The choice is only ever among the nodes of one tensor, so no
shape, branch or value depends on it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx

from shapetrace.capture import frames
from shapetrace.capture.cursor import SCOPE, Cursor
from shapetrace.capture.frames import ENTRY, OURS, USER, owners
from shapetrace.capture.tensors.standin import StandIn, stand_ins
from shapetrace.compat.bytecode import Flow, Operation, Origin, Origins, flow_of

Keys = tuple[Any, ...]  # the keys that lead to the tensor inside a value; where they are unknown, any part may be it

_HANDLE = torch.overrides.handle_torch_function.__code__
_MODULE_CALLS = inspect.getfile(torch.nn.Module)
_RECEIVERS = ("self", "cls", "ctx")
_CALLS = ("call", "star call")
_DEEPEST = 4  # keys of a path


class _Call:
    """One call of a Python function or of a module. Those that led to a tensor's further nodes form a tree.

    Its root is the innermost module that holds them all, so that most trees are small, and end with that module.
    A call without ``flow`` only hands its arguments on: a module's, the model's, or torch's to the tracer.
    """

    __slots__ = "at", "code", "count", "flow", "index", "inherits", "latest", "made", "node", "parent", "place", "site"

    def __init__(self, code: CodeType | None, parent: _Call | None, flow: Flow | None = None) -> None:
        self.code, self.parent, self.flow = code, parent, flow
        self.at: int = 0  # the offset of the instruction that was last seen running
        self.count: int = 0
        self.site: int = parent.at if parent else 0  # the offset of the instruction that made this call
        self.index: int = parent.count if parent else 0  # how many calls the parent had listed before
        self.inherits: bool = bool(parent and (parent.inherits or parent.count))  # an argument may be a further node
        self.made: dict[int, list[_Call]] = {}  # by site
        self.latest: _Call | None = None  # of those, the one that may still be running
        self.node: fx.Node | None = None  # what it returned, where that is known
        # Equal for the calls at the same position in the trees of two tensors.
        self.place: Hashable = (parent and parent.place, id(code), self.site, self.index)

    def keep(self) -> None:
        """List this call, and those around it, in the tree."""
        call = self
        while (parent := call.parent) is not None and parent.latest is not call:
            parent.made.setdefault(call.site, []).append(call)
            parent.latest, parent.count, call = call, parent.count + 1, parent

    def take(self, ended: _Call) -> None:
        """List a call that has ended, as made by the instruction that is running."""
        ended.parent, ended.site, ended.index = self, self.at, self.count
        ended.keep()
        self.latest = None

    def looping_over(self, at: int) -> _Call | None:
        """Find the innermost call with a loop that can have led back to ``at`` in this one."""
        call = self
        while call.parent is not None:
            if call.flow is not None and any(at in loop and call.at in loop for loop in call.flow.loops):
                return call
            call, at = call.parent, call.site
        return None

    def before(self, site: int, index: int) -> _Call | None:
        """Return the last call at a site among the first ``index``."""
        for call in reversed(self.made.get(site, ())):
            if call.index < index:
                return call
        return None


_Lead = tuple[_Call, Origins, Keys, int]  # values to follow back: in a call, when it had listed so many calls


class Aliases:
    """Keeps the further nodes of each tensor. A write in place gives the tensor a new node, which ends them."""

    def __init__(self, cursor: Cursor, order: dict[fx.Node, int]) -> None:
        self._cursor, self._order = cursor, order
        self.trees: dict[fx.Node, _Call] = {}  # by the node that made the tensor
        self.further: dict[fx.Node, list[fx.Node]] = {}
        self._open: dict[int, dict[fx.Node, _Call]] = {}  # the calls of running modules, by the id of their frame
        self._flows: dict[int, tuple[CodeType, Flow | None]] = {id(each): (each, None) for each in (SCOPE, _HANDLE)}
        # A model repeats its blocks, so many tensors have trees with the same history, which give the same answers.
        self._history_of: dict[fx.Node, int] = {}
        self._histories: dict[Hashable, int] = {}  # the number of each history, by the one before and the change
        self._answers: dict[Hashable, int] = {}
        self._ranks: dict[fx.Node, int] = {}  # the position of each further node among its tensor's, from 1

    def add(self, first: fx.Node, node: fx.Node) -> None:
        """Note that the running call has returned the tensor of ``first``, as ``node``."""
        self._cursor.on_return[:] = [self._module_returns]
        self.further.setdefault(first, []).append(node)
        self._ranks[node] = len(self.further[first])
        call = _Call(None, None)
        call.node = node
        self._running(first, frames.outer(0), keep=True).take(call)
        self._note_change(first, "added")

    def in_call(self, args: Any, kwargs: dict[str, Any], frame: FrameType | None = None) -> tuple[Any, dict[str, Any]]:
        """Choose the nodes among the arguments of the call that is running, or that ``frame`` is making."""
        frame = frame or frames.outer(1)  # its own frame would make a cycle, and keep the model's tensors alive

        def choose(first: fx.Node, path: Keys) -> fx.Node:
            call, key = self._running(first, frame), path[0]
            position, keyword = (key - len(args), None) if type(key) is int else (None, key)
            if len(args) == 2 and isinstance(args[1], (int, float)):
                position = None  # the code may have them the other way round, as in ``1 - x``
            return self._operand(first, call, position, keyword, path[1:])

        return self._each(args, (), choose), kwargs and self._each(kwargs, (), choose)

    def in_method(self, first: fx.Node) -> fx.Node:
        """Choose the node of the tensor whose method is running."""
        if first not in self.trees:
            return first
        return self._operand(first, self._running(first, frames.outer(0)), None, None, ())

    def in_result(self, value: Any, path: Keys = ()) -> Any:
        """Choose the nodes in what the model has returned, or in the part of that at ``path``."""
        return self._each(value, path, lambda first, path: self._follow(first, _returned(self.trees[first], path)))

    def _each(self, value: Any, path: Keys, choose: Callable[[fx.Node, Keys], fx.Node]) -> Any:
        if isinstance(value, fx.Node):
            return choose(value, path) if value in self.trees else value
        if isinstance(value, dict):
            return {key: self._each(item, (*path, key), choose) for key, item in value.items()}
        if type(value) in (tuple, list):
            return type(value)([self._each(item, (*path, at), choose) for at, item in enumerate(value)])
        return value

    def _operand(self, first: fx.Node, call: _Call, position: int | None, keyword: str | None, path: Keys) -> fx.Node:
        """Choose the node for one operand of the instruction that ``call`` is running."""
        leads = _passed(call, call.at, call.count, position, keyword, path)
        return self._follow_once(first, leads, (call.place, call.at, position, keyword, path))

    def _follow_once(self, first: fx.Node, leads: Iterable[_Lead | fx.Node], query: Hashable) -> fx.Node:
        """Follow the leads, unless the same query has been answered for a tree with the same history."""
        key = (self._history_of[first], self._cursor.sources.count_met(), query)
        if (rank := self._answers.get(key)) is None:
            found = self._follow(first, leads)
            rank = self._answers[key] = 0 if found is first else self._ranks[found]
        return self.further[first][rank - 1] if rank else first

    def _note_change(self, first: fx.Node, *change: Hashable) -> None:
        """Add to the history of a tensor's tree. Every change that ``_follow`` can see must be noted."""
        key = (self._history_of.get(first), change)
        self._history_of[first] = self._histories.setdefault(key, len(self._histories))

    def _running(self, first: fx.Node, innermost: FrameType, keep: bool = False) -> _Call:
        """Find the model's innermost call in a tensor's tree. Without ``keep``, what is new of it is not listed."""
        root, stack, frame = self.trees.get(first), [], innermost
        while frame is not None and (owner := owners[(code := frame.f_code).co_filename]) != ENTRY:
            if code is SCOPE and (root is None or self._open.get(id(frame), {}).get(first) is root):
                if root is None:
                    root = self._open.setdefault(id(frame), {})[first] = _Call(SCOPE, None)
                break
            if code is SCOPE or (owner < OURS and code.co_filename != _MODULE_CALLS):
                stack.append((code, frame.f_lasti, id(frame)))
            frame = frame.f_back  # type: ignore[assignment]
        call = self.trees[first] = root or _Call(None, None)
        for code, lasti, address in reversed(stack):
            parent, latest = call, call.latest
            if latest and latest.code is code and latest.site == parent.at:
                call = latest
            else:
                known = self._flows.get(id(code)) or self._flows.setdefault(id(code), (code, flow_of(code)))
                call = _Call(code, parent, known[1])
            if (flow := call.flow) is not None:
                at = flow.running(lasti)
                is_back = at < call.at or (at == call.at and call.latest is None and at in call.made)
                if is_back and (looping := call.looping_over(at)) is not call and looping is not None:
                    looping.latest = None  # it has called the same functions again
                    return self._running(first, innermost, keep)
                call.at = at
            elif keep and code is SCOPE:
                self._open.setdefault(address, {})[first] = call
            if call is not latest:
                parent.latest = None
        if keep:
            call.keep()
            self._note_change(first, call.place, call.at)
        return call

    def _module_returns(self, result: Any) -> None:
        """Update the trees when a module returns. Only its result shows whether it really returns the tensor."""
        frame = frames.outer(1)
        if type(result) is StandIn and result._node not in self.trees and id(frame) not in self._open:
            return
        is_tensor = isinstance(result, torch.Tensor)
        is_known = is_tensor or result is None or isinstance(result, (tuple, list, dict))
        given = [node for each in stand_ins(result) if (node := each._node) is not None and node in self.trees]
        for first in given:
            if first not in self._open.get(id(frame), ()):
                self._running(first, frame, keep=True)
        for first, call in self._open.pop(id(frame), {}).items():
            is_returned = first in given or not is_known
            if is_returned and is_tensor:
                call.node = self._follow_once(first, _returned(call, ()), call.place)
            self._note_change(first, call.place, is_returned, call.node and self._ranks.get(call.node, 0))
            if call.parent is not None:
                call.parent.latest = None
                if not is_returned:
                    call.parent.made[call.site].remove(call)
                continue
            del self.trees[first]
            if is_returned and frame.f_back is not None:
                self._running(first, frame.f_back, keep=True).take(call)

    def _follow(self, first: fx.Node, start: Iterable[_Lead | fx.Node]) -> fx.Node:
        """Return the latest of a tensor's nodes that these leads can come from."""
        found, pending, seen = first, list(start), set()
        while pending:
            lead = pending.pop()
            if isinstance(lead, fx.Node):
                found = lead if self._order[lead] > self._order[found] else found
            elif lead[1] and lead not in seen and (lead[0].inherits or lead[3]):
                seen.add(lead)
                pending += self._sources(*lead)
        return found

    def _sources(self, call: _Call, origins: Origins, path: Keys, index: int) -> Iterator[_Lead | fx.Node]:
        """Follow values one step back."""
        assert call.flow is not None and call.code is not None
        flow, values, has_met = call.flow, call.flow.values, partial(self._cursor.sources.has_met, call.code)

        def is_unseen_call(origin: Origin) -> bool:
            if isinstance(origin, str) or values.operations[at := _site(origin)].kind not in _CALLS:
                return False
            return not has_met(values.block(at))

        # Where nothing shows which of several calls ran, as for two ways to wrap a result, any of them may have.
        any_may_have_run = len(origins) == 1 or all(map(is_unseen_call, origins))
        for origin in origins:
            if isinstance(origin, str):
                yield from _parameter(call, origin, path)
                continue
            site, inner = _site(origin), path if isinstance(origin, int) else (origin[1], *path)
            operation = values.operations[site]
            if (made := call.before(site, index)) is not None:
                yield from _returned(made, inner)
            elif has_met(flow.span(site)) or (operation.kind in _CALLS and owners[call.code.co_filename] != USER):
                pass  # a tensor that an op or a module gave here is a new one
            elif any_may_have_run or has_met(values.block(site)):
                yield from _operands(call, operation, inner, index)  # plain Python, as ``skips.pop()`` is
            elif operation.kind not in _CALLS:
                # This may lie on a branch that was not taken, where no call has shown what it does.
                for _, each, keys, _ in _operands(call, operation, inner, index):
                    calls = {at for at in each if isinstance(at, int) and values.operations[at].kind in _CALLS}
                    yield call, each - {at for at in calls if at not in call.made}, keys, index


class Receivers(set[fx.Node]):
    """A set of the nodes whose methods the model has called. For ``x.contiguous().stride()`` that is not ``x``."""

    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases

    def add(self, node: fx.Node) -> None:
        super().add(self._aliases.in_method(node))


def _site(origin: int | tuple[int, int]) -> int:
    return origin if isinstance(origin, int) else origin[0]


def _operands(call: _Call, operation: Operation, path: Keys, index: int) -> Iterator[_Lead]:
    """Lead into the operands of an instruction that hands values on."""
    operands = operation.operands
    if operation.kind == "item":
        operands, path = operands[:1], path if len(operands) == 1 else (operation.key, *path)
    elif operation.kind == "pack" and path and type(path[0]) is int and -len(operands) <= path[0] < len(operands):
        operands, path = (operands[path[0]],), path[1:]
    else:
        path = ()
    for each in operands:
        yield call, each, path if len(path) <= _DEEPEST else (), index


def _returned(call: _Call, path: Keys) -> Iterator[_Lead | fx.Node]:
    if call.node is not None:
        yield call.node
    elif call.flow is not None:
        yield call, call.flow.values.returned, path, call.count
    elif call.made.get(0):
        for inner in call.made[0]:
            yield from _returned(inner, path)
    else:
        yield from _passed(call, 0, 0, None, None, ())


def _parameter(call: _Call, name: str, path: Keys) -> Iterator[_Lead | fx.Node]:
    """Lead from a function's parameter to the caller's argument, or from a closure's variable to its owner."""
    code, parent = call.code, call.parent
    assert code is not None and parent is not None
    if name in code.co_freevars:
        while call.parent is not None:
            call, index = call.parent, call.index
            if call.code is not None and call.flow is not None and name in call.code.co_cellvars:
                yield call, call.flow.values.variables.get(name, frozenset()), path, index
                break
    elif (at := code.co_varnames.index(name)) >= code.co_argcount + code.co_kwonlyargcount:
        is_item = name == _varargs(code) and path and type(path[0]) is int and path[0] >= 0
        position = _named_count(code) + path[0] if is_item else None
        yield from _passed(parent, call.site, call.index, position, None, path[1:] if is_item else ())
    elif at or name not in _RECEIVERS:
        position = at - (code.co_varnames[0] in _RECEIVERS) if at < code.co_argcount else None
        yield from _passed(parent, call.site, call.index, position, name, path)


def _passed(
    call: _Call, site: int, index: int, position: int | None, keyword: str | None, path: Keys
) -> Iterator[_Lead | fx.Node]:
    """Lead to one argument of what ``call`` calls at ``site``, or to all where it cannot be told from the others.

    A position does not count ``self``. One below 0 counts from the last positional argument, and may reach ``self``.
    """
    shift = 0
    if not (call.inherits or index):
        return
    if call.flow is None or call.code is None:
        for earlier in call.made.get(0, ()):  # as a hook or the loss gets what ``forward`` has returned
            if earlier.index < index:
                yield from _returned(earlier, path)
        shift = 2 * (call.code is _HANDLE)
    elif (operation := call.flow.values.operations.get(site)) is None:
        return
    elif operation.kind == "star call" and any(_varargs(call.code) in each for each in operation.operands):
        shift = _named_count(call.code)
    else:
        chosen = _argument(operation, position, keyword)
        for each in operation.operands if chosen is None else (chosen,):
            yield call, each, () if chosen is None else path, index
        return
    if call.parent is not None:
        position = position + shift if position is not None and position >= 0 else position
        yield from _passed(call.parent, call.site, call.index, position, keyword, path)


def _argument(operation: Operation, position: int | None, keyword: str | None) -> Origins | None:
    operands, keywords = operation.operands, operation.keywords
    count = len(operands) - len(keywords)
    if keyword in keywords:
        return operands[count + keywords.index(keyword)]
    if position is None or operation.kind == "star call" or not -count <= position < count - 1:
        return None
    return operands[count + position if position < 0 else position + 1]


def _varargs(code: CodeType) -> str | None:
    return code.co_varnames[code.co_argcount + code.co_kwonlyargcount] if code.co_flags & inspect.CO_VARARGS else None


def _named_count(code: CodeType) -> int:
    return code.co_argcount - bool(code.co_argcount and code.co_varnames[0] in _RECEIVERS)
