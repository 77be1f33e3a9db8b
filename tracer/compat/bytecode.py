"""Read from a function's bytecode where each operand of each instruction can come from.

Only the instructions that move a value have cases here. Any other takes its operands off the stack and leaves one
result, so an instruction of a later Python costs precision at most.
"""

from __future__ import annotations

import dis
import inspect
from bisect import bisect_right
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from types import CodeType
from typing import Any, Literal

from shapetrace.compat.code import JUMPS, Instruction, instructions, loops, meaning

# The name of an argument or of a closure's variable; the offset of the instruction that made the value; or the offset
# of an unpacking with the position in it.
Origin = str | int | tuple[int, int]
Origins = frozenset[Origin]
Kind = Literal["call", "star call", "pack", "item", "other"]

NOWHERE: Origins = frozenset()
_PREFIXES = frozenset(dis.opmap[name] for name in ("EXTENDED_ARG", "PRECALL", "KW_NAMES") if name in dis.opmap)
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_LAST = frozenset(dis.opmap[name] for name in (*_ENDS, *_GOTOS) if name in dis.opmap)  # the next does not follow
_ADDS_TO_A_DISPLAY = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "SET_UPDATE", "MAP_ADD", "DICT_MERGE", "DICT_UPDATE")
_ADDS_TO_A_CONTAINER = ("append", "appendleft", "extend", "insert", "update", "setdefault")
_LEAVES_NO_RESULT = (
    *("POP_", "STORE_", "DELETE_", "JUMP", "END_", "NOP", "NOT_TAKEN", "RESUME", "MAKE_CELL", "COPY_FREE_VARS"),
    *("SETUP_FINALLY", "GEN_START", "GET_ITER", "LIST_TO_TUPLE", "CALL_INTRINSIC_1", "RETURN_", "RAISE_", "RERAISE"),
)
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_ON_VARIABLES = {
    opcode: [word for word in name.split("_") if word in ("LOAD", "STORE")]
    for name, opcode in dis.opmap.items()
    if name.startswith(("LOAD_FAST", "STORE_FAST", "LOAD_DEREF", "STORE_DEREF"))
}
# From Python 3.14 on, taking an item is one of the binary operators.
_SUBSCRIPT = next((at for at, (_, sign) in enumerate(getattr(dis, "_nb_ops", ())) if sign == "[]"), None)
_exception_table = getattr(dis, "_parse_exception_table", lambda code: ())


@dataclass(slots=True)
class Operation:
    """An instruction with operands. Those of a call are its callee and its arguments, with the keywords last."""

    kind: Kind
    operands: tuple[Origins, ...]
    keywords: tuple[str, ...] = ()
    key: Any = None  # of an item, where it is a constant


@dataclass(slots=True)
class _Value:
    origins: Origins = NOWHERE
    variable: str | None = None  # that it was loaded from; an attribute counts as a variable named ``.name``
    constant: Any = None
    owner: str | None = None  # of an attribute, the variable that its object was loaded from


_UNKNOWN = _Value()
_Stack = list[_Value]
_Variables = dict[str, Origins]


class Flow:
    """The layout of one function's instructions. ``values`` takes far longer, and is read only when asked for."""

    def __init__(self, code: CodeType) -> None:
        self._code, self._opcodes = code, code.co_code[::2]
        self.running = cache(self._instruction_at)

    def span(self, offset: int) -> range:
        """Give the values of ``f_lasti`` while an instruction runs: its own, its prefixes' and its caches'."""
        opcodes, start, stop = self._opcodes, offset // 2, offset // 2 + 1
        for at in range(start - 1, -1, -1):
            if opcodes[at] in _PREFIXES:
                start = at
            elif opcodes[at]:  # a cache is zeros
                break
        while stop < len(opcodes) and not opcodes[stop]:
            stop += 1
        return range(2 * start, 2 * stop, 2)

    def _instruction_at(self, lasti: int) -> int:
        """Give the offset of the instruction whose ``span`` holds this ``f_lasti``."""
        opcodes, at = self._opcodes, max(lasti, 0) // 2
        while at and not opcodes[at]:
            at -= 1
        while opcodes[at] in _PREFIXES or not opcodes[at]:
            at += 1
        return 2 * at

    @cached_property
    def loops(self) -> list[range]:
        return loops(self._code)

    @cached_property
    def values(self) -> Values:
        return Values(self._code)


class Values:
    """The data flow within one function, over all the ways through it."""

    def __init__(self, code: CodeType) -> None:
        self.operations: dict[int, Operation] = {}
        self.returned = NOWHERE
        self.variables: _Variables = {}  # all that each is ever assigned
        self._code = code
        self._keywords: tuple[str, ...] = ()
        self._states: dict[int, tuple[_Stack, _Variables]] = {}
        self._pending: set[int] = set()
        self._read(instructions(code))

    def _read(self, listed: list[Instruction]) -> None:
        code = self._code
        index_of = {each[0]: index for index, each in enumerate(listed)}
        handlers = {each.start: each for each in _exception_table(code)}
        jumps = {each: meaning(code, each) for each in listed if each[1] in JUMPS}
        targets = set(jumps.values())
        names = (*code.co_varnames[: _parameter_count(code)], *code.co_freevars)
        self.variables = {name: frozenset([name]) for name in names}
        bounds = {0, len(code.co_code), *targets, *(each.target for each in handlers.values())}
        self._bounds = sorted(bounds.union([end for _, _, _, end in jumps]))
        self._reach(0, [], self.variables)
        while self._pending:
            self._pending.remove(first := min(self._pending))
            stack, variables = list(self._states[first][0]), dict(self._states[first][1])
            for each in listed[index_of[first] :]:
                offset, opcode, arg, _ = each
                if offset in targets and offset != first:
                    self._reach(offset, stack, variables)
                    break
                if handler := handlers.get(offset):
                    self._reach(handler.target, stack[: handler.depth] + [_UNKNOWN] * (1 + handler.lasti), variables)
                if opcode in JUMPS:
                    effect = dis.stack_effect(opcode, arg, jump=True)
                    self._reach(jumps[each], (stack + [_UNKNOWN] * effect)[: len(stack) + effect], variables)
                self._step(each, stack, variables)
                if opcode in _LAST:
                    break

    def block(self, offset: int) -> range:
        """Give the offsets around an instruction that run whenever it does."""
        at = bisect_right(self._bounds, offset)
        return range(self._bounds[at - 1], self._bounds[at], 2)

    def _reach(self, offset: int, stack: _Stack, variables: _Variables) -> None:
        """Add one more way to reach an instruction, and read on from there again if that is news."""
        known = self._states.get(offset)
        if known is None:
            self._states[offset] = (list(stack), dict(variables))
            self._pending.add(offset)
            return
        stack = [one if one == new else _Value(one.origins | new.origins) for one, new in zip(known[0], stack)]
        old = known[1]
        news = {name: old.get(name, each) | each for name, each in variables.items() if old.get(name) != each}
        if stack != known[0] or not news.items() <= old.items():
            self._states[offset] = (stack, old | news)
            self._pending.add(offset)

    def _step(self, instruction: Instruction, stack: _Stack, variables: _Variables) -> None:
        at, opcode, arg, _ = instruction
        name, code = dis.opname[opcode], self._code
        if opcode in _PREFIXES:
            self._keywords = code.co_consts[arg] if name == "KW_NAMES" else self._keywords
            return
        if actions := _ON_VARIABLES.get(opcode):
            named = meaning(code, instruction)
            for action, variable in zip(actions, named) if len(actions) > 1 else ((actions[0], named),):
                if action == "LOAD":
                    stack.append(_Value(variables.get(variable, NOWHERE), variable))
                else:
                    self._assign(variables, variable, stack.pop().origins)
            return
        arg = arg if opcode >= dis.HAVE_ARGUMENT else 0
        # Python 3.11 books a call's arguments to the PRECALL before it.
        effect = -arg - 1 if name == "CALL" else _stack_effect(opcode, arg)
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            owner, variable = stack.pop(), f".{meaning(code, instruction)}"
            origins = self._result("other", at, [owner]).origins if owner.origins else NOWHERE
            stack += [_Value(origins | variables.get(variable, NOWHERE), variable, None, owner.variable)]
            stack += [_UNKNOWN] * effect
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_Value(constant=meaning(code, instruction)))
        elif effect > 0 and name.startswith(("LOAD_", "PUSH_", "SETUP_WITH", "BEFORE_WITH")):
            stack += [_UNKNOWN] * effect
        elif name.startswith("CALL") and not name.startswith("CALL_INTRINSIC"):
            stack.append(self._call(instruction, _pop(stack, 1 - effect), variables))
        elif name in ("COPY", "DUP_TOP", "DUP_TOP_TWO"):
            stack += stack[-(arg or effect) :][:effect]
        elif name == "SWAP":
            stack[-1], stack[-arg] = stack[-arg], stack[-1]
        elif name in _ROTATIONS:
            stack.insert(1 - _ROTATIONS[name], stack.pop())
        elif name in _ADDS_TO_A_DISPLAY:
            added = [value.origins for value in _pop(stack, -effect)]
            stack[-arg] = _Value(stack[-arg].origins.union(*added))
        elif name == "FOR_ITER":
            stack.append(self._result("other", at, stack[-1:]))
        elif name.startswith("UNPACK_"):
            whole = self._result("item", at, [stack.pop()])
            items = [_Value(frozenset([(at, place)])) for place in range(effect, -1, -1)]
            stack += items if name == "UNPACK_SEQUENCE" else [whole] * len(items)
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            value, container, *index = _pop(stack, -effect)
            place = _Value(NOWHERE.union(*(part.origins for part in index)))
            self._assign(variables, container.variable, self._result("other", at, [container, place, value]).origins)
        elif name == "BINARY_SLICE":
            stack.append(self._result("other", at, [_pop(stack, 3)[0], _UNKNOWN]))
        elif name == "STORE_ATTR":
            value, owner = _pop(stack, 2)
            self._result("other", at, [owner, value])
            self._assign(variables, f".{meaning(code, instruction)}", value.origins)
        elif name.startswith(_LEAVES_NO_RESULT):
            self.returned |= stack[-1].origins if name == "RETURN_VALUE" else NOWHERE
            _pop(stack, -effect)
            stack += stack[-1:] * effect if stack else [_UNKNOWN] * effect
        else:
            operands = _pop(stack, 1 - effect)
            if name == "YIELD_VALUE":
                self.returned |= operands[0].origins
            is_item = name == "BINARY_SUBSCR" or (name == "BINARY_OP" and arg == _SUBSCRIPT)
            kind: Kind = "pack" if name in ("BUILD_TUPLE", "BUILD_LIST") else "item" if is_item else "other"
            key = operands[-1].constant if is_item else None
            stack += [self._result(kind, at, operands, key=key)] * max(effect, 1)

    def _call(self, instruction: Instruction, taken: _Stack, variables: _Variables) -> _Value:
        at, opcode, count, _ = instruction
        keywords, self._keywords = self._keywords, ()
        if dis.opname[opcode].endswith("_KW"):
            keywords = taken.pop().constant or ()
        if dis.opname[opcode] == "CALL_FUNCTION_EX":
            return self._result("star call", at, taken)
        split = len(taken) - count
        callee = max(taken[:split], key=lambda value: bool(value.origins or value.variable))  # the other slot is empty
        result = self._result("call", at, [callee, *taken[split:]], keywords)
        if callee.variable and callee.variable[1:] in _ADDS_TO_A_CONTAINER:
            self._assign(variables, callee.owner, self._result("other", at, [callee, *taken[split:]]).origins)
        return result

    def _result(self, kind: Kind, at: int, operands: _Stack, keywords: tuple[str, ...] = (), key: Any = None) -> _Value:
        origins = tuple([value.origins for value in operands])
        self.operations[at] = Operation(kind, origins, keywords, key)
        return _Value(frozenset((at,)))

    def _assign(self, variables: _Variables, name: str | None, origins: Origins) -> None:
        if name is not None:
            variables[name] = origins
            self.variables[name] = self.variables.get(name, NOWHERE) | origins


def _pop(stack: _Stack, count: int) -> _Stack:
    taken = stack[-count:] if count > 0 else []
    del stack[len(stack) - len(taken) :]
    return [_UNKNOWN] * (count - len(taken)) + taken


@lru_cache(maxsize=1024)
def _stack_effect(opcode: int, arg: int) -> int:
    """Give the change in the stack's height where the instruction does not jump."""
    return dis.stack_effect(opcode, arg if opcode >= dis.HAVE_ARGUMENT else None, jump=False)


def _parameter_count(code: CodeType) -> int:
    """Count a function's parameters, with ``*args`` and ``**kwargs``."""
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_argcount + code.co_kwonlyargcount + stars


flow_of = lru_cache(maxsize=1024)(Flow)
