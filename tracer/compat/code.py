"""What a function's bytecode says."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from itertools import compress
from types import CellType, CodeType
from typing import Any

JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_BACKWARD = frozenset(each for each in dis.hasjrel if "BACKWARD" in dis.opname[each] or "END_" in dis.opname[each])
_MAY_JUMP_BACK = _BACKWARD.union(dis.hasjabs)
_FLAG_BITS = {  # below the index of a name
    "LOAD_GLOBAL": int(sys.version_info >= (3, 11)),
    "LOAD_ATTR": int(sys.version_info >= (3, 12)),
    "LOAD_SUPER_ATTR": 2,
    "IMPORT_NAME": 2 * (sys.version_info >= (3, 15)),
}
_LOADS = frozenset(dis.opmap[name] for name in ("LOAD_GLOBAL", "LOAD_NAME"))
_STORES = frozenset(dis.opmap[f"{verb}_{what}"] for verb in ("STORE", "DELETE") for what in ("GLOBAL", "DEREF", "ATTR"))
_OF_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_OF_TWO_VARIABLES = frozenset(each for each in dis.haslocal if dis.opname[each].count("_FAST") == 2)
_OF_NAMES, _OF_CONSTANTS = frozenset(dis.hasname), frozenset(dis.hasconst)

Instruction = tuple[int, int, int, int]  # its offset, opcode and argument, and the offset of the next


def instructions(code: CodeType) -> list[Instruction]:
    """Read the bytecode. ``dis`` does too, but would take a fifth of a small model's first trace."""
    raw, high = code.co_code, 0
    offsets = list(compress(range(0, len(raw), 2), raw[::2]))  # a cache is zeros
    found = []
    for offset, end in zip(offsets, [*offsets[1:], len(raw)]):
        opcode, argument = raw[offset], raw[offset + 1] | high
        high = argument << 8 if opcode == dis.EXTENDED_ARG else 0
        found.append((offset, opcode, argument, end))
    return found


def meaning(code: CodeType, instruction: Instruction) -> Any:
    """Give what an instruction's argument stands for: a name, a constant, the target of a jump, or else itself."""
    _, opcode, argument, end = instruction
    if opcode in _OF_NAMES:
        return code.co_names[argument >> _FLAG_BITS.get(dis.opname[opcode], 0)]
    if opcode in _OF_VARIABLES:
        names = code.co_varnames
        if sys.version_info < (3, 11):
            names = names if opcode in dis.haslocal else code.co_cellvars + code.co_freevars
        elif argument >= len(names):
            names = (*dict.fromkeys(names + code.co_cellvars), *code.co_freevars)
        return (names[argument >> 4], names[argument & 15]) if opcode in _OF_TWO_VARIABLES else names[argument]
    if opcode in JUMPS:
        return 2 * argument if opcode in dis.hasjabs else end + (-2 if opcode in _BACKWARD else 2) * argument
    return code.co_consts[argument] if opcode in _OF_CONSTANTS else argument


def may_loop(code: CodeType) -> bool:
    """Return False if the code has no jump backward."""
    return not _MAY_JUMP_BACK.isdisjoint(code.co_code[::2])


def loops(code: CodeType) -> list[range]:
    """List the offsets that each jump backward leads over, with its own."""
    jumps = [each for each in instructions(code) if each[1] in JUMPS] if may_loop(code) else []
    return [range(start, each[3]) for each in jumps if (start := meaning(code, each)) <= each[0]]


def _named_by(opcodes: frozenset[int], code: CodeType) -> list[str]:
    names = [meaning(code, each) for each in instructions(code) if each[1] in opcodes]
    return names + [name for each in code.co_consts if type(each) is CodeType for name in _named_by(opcodes, each)]


@lru_cache(maxsize=1024)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals that the code reads. ``co_names`` has the names of attributes too."""
    return tuple(dict.fromkeys(_named_by(_LOADS, code)))


@lru_cache(maxsize=1024)
def assigned_names(code: CodeType) -> frozenset[str]:
    """The globals, variables of enclosing functions and attributes that the code sets or deletes."""
    return frozenset(_named_by(_STORES, code))


@lru_cache(maxsize=1024)
def all_names(code: CodeType) -> frozenset[str]:
    """The names of globals and of attributes."""
    return frozenset(code.co_names).union(*(all_names(each) for each in code.co_consts if type(each) is CodeType))


def cell_contents(cell: CellType) -> Any:
    """None for a variable that has no value yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def has_contents(cell: CellType) -> bool:
    return cell != CellType()  # an empty cell compares without looking at the other's contents
