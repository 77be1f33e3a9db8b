"""A branch that needs no guard, since its body does nothing where its test fails::

if batch != ids.shape[0]:
    ids = ids.expand(batch, -1)
"""

from __future__ import annotations

import ast
import linecache
import textwrap
from types import FrameType
from typing import Any

import torch


def expands_if_needed(frame: FrameType, size: Any) -> bool:
    """Whether the frame is testing ``size != 1`` only in order to expand an axis of 1 to that size."""
    lines = [linecache.getline(frame.f_code.co_filename, frame.f_lineno + step) for step in range(8)]
    if ".expand(" not in lines[1]:
        return False
    following = next((line for line in lines[2:] if line.strip() and not line.lstrip().startswith("#")), "")
    if _indent(following) > _indent(lines[0]) or following.lstrip().startswith(("else", "elif")):
        return False
    try:
        statement = ast.parse(textwrap.dedent("".join(lines[:2]))).body[0]
    except SyntaxError:
        return False
    match statement:
        case ast.If(
            test=ast.Compare(ops=[ast.NotEq()]),
            body=[
                ast.Assign(
                    targets=[ast.Name(id=name)], value=ast.Call(ast.Attribute(ast.Name(id=owner), "expand"), args, [])
                )
            ],
        ) if name == owner:
            tensor = frame.f_locals.get(name)
            sizes = [frame.f_locals.get(each.id) if isinstance(each, ast.Name) else ast.unparse(each) for each in args]
            if isinstance(tensor, torch.Tensor) and tensor.dim() == len(sizes):
                pairs = zip(sizes, tensor.shape)
                return all(new == "-1" or (new is size and type(old) is int and old == 1) for new, old in pairs)
    return False


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
