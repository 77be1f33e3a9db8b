"""Our reading of bytecode equals that of ``dis``, on whichever Python runs the tests."""

import argparse
import asyncio.base_events
import dis
import inspect

import pytest
from torch import nn

from shapetrace.capture.source.syntax import codes_in
from shapetrace.compat.bytecode import Flow
from shapetrace.compat.code import global_names, instructions, loops, meaning

WITH_MEANING = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasjrel, *dis.hasjabs, *dis.hasconst}
MANY_NAMES = f"def many(x):\n    for x in x:\n        {' + '.join(f'name{at}.part{at}' for at in range(200))}"
SOURCES = {each.__name__: inspect.getsource(each) for each in (argparse, asyncio.base_events, nn.modules.module)}


@pytest.mark.parametrize("source", [*SOURCES.values(), MANY_NAMES], ids=[*SOURCES, "many names"])
def test_instructions_are_read_as_dis_reads_them(source):
    for code in codes_in(compile(source, "<test>", "exec")):
        theirs, ours, flow = list(dis.get_instructions(code)), instructions(code), Flow(code)
        assert [each[:2] for each in ours] == [(each.offset, each.opcode) for each in theirs]
        for wanted, instruction in zip(theirs, ours):
            if wanted.opcode in WITH_MEANING and wanted.opname != "KW_NAMES":
                assert meaning(code, instruction) == wanted.argval
        for lasti in range(0, len(code.co_code), 2):
            assert lasti in flow.span(flow.running(lasti))
        jumps = [each for each in theirs if each.opcode in dis.hasjrel + dis.hasjabs]
        assert [loop.start for loop in loops(code)] == [each.argval for each in jumps if each.argval <= each.offset]
        assert {each.argval for each in theirs if each.opname == "LOAD_GLOBAL"} <= set(global_names(code))
