"""Checks a document against schema.json, so that the loader can trust its structure.

It knows the few keywords that this one schema uses, and saves the core a dependency.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

_Check = Callable[[Any], None]
_TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool, "null": type(None)}
_WORDS = {dict: "an object", list: "an array", str: "text", int: "an integer", bool: "a boolean", type(None): "null"}


class Mismatch(Exception):
    """A value that the schema does not allow. ``path`` grows on the way out, the innermost key first."""

    def __init__(self, fact: str) -> None:
        super().__init__(fact)
        self.path: list[str | int] = []

    def __str__(self) -> str:
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in reversed(self.path))
        return f"{place.removeprefix('.') or 'the file'} {self.args[0]}"


def conform(document: Any) -> None:
    _checker()(document)


def excerpt(value: Any) -> str:
    """Enough of a value from a file to find it there."""
    text = _WORDS[type(value)] if isinstance(value, (dict, list)) else json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."


@functools.cache
def _checker() -> _Check:
    schema = json.loads(Path(__file__).with_name("schema.json").read_text("utf-8"))
    return _Compiler(schema["$defs"]).check_of(schema)


class _Compiler:
    """Turns each schema into a table of checks by Python type. The options of an ``anyOf`` all differ in type."""

    def __init__(self, definitions: dict[str, Any]) -> None:
        self.definitions = definitions
        self.tables: dict[str, dict[type, _Check | None]] = {}

    def check_of(self, schema: dict[str, Any]) -> _Check:
        table = self.table_of(schema)

        def check(value: Any) -> None:
            if type(value) not in table:
                raise Mismatch(f"must be {' or '.join(_WORDS[kind] for kind in table)}, not {excerpt(value)}")
            if further := table[type(value)]:
                further(value)

        return check

    def table_of(self, schema: dict[str, Any]) -> dict[type, _Check | None]:
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            if name not in self.tables:
                self.tables[name] = {}  # in place first, since a definition may refer to itself
                self.tables[name].update(self.table_of(self.definitions[name]))
            return self.tables[name]
        if "anyOf" in schema:
            return {kind: check for option in schema["anyOf"] for kind, check in self.table_of(option).items()}
        if "type" not in schema:
            allowed = schema.get("enum") or [schema["const"]]
            return {type(allowed[0]): _rule(allowed.__contains__, f"be {' or '.join(map(json.dumps, allowed))}")}
        names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        return {_TYPES[name]: self.further(name, schema) for name in names}

    def further(self, name: str, schema: dict[str, Any]) -> _Check | None:
        if name == "object":
            return self.object_check(schema)
        if name == "array":
            return self.array_check(schema)
        if "pattern" in schema:
            return _rule(re.compile(schema["pattern"]).search, "be an integer's digits")
        if "minimum" in schema:
            low, high = schema["minimum"], schema.get("maximum", 2**53 - 1)
            return _rule(lambda number: low <= number <= high, f"be from {low} to {high}")
        return None

    def array_check(self, schema: dict[str, Any]) -> _Check:
        check_item, length = self.check_of(schema["items"]), schema.get("maxItems")

        def check(items: list[Any]) -> None:
            if length and len(items) != length:
                raise Mismatch(f"must have {length} items, not {len(items)}")
            for index, item in enumerate(items):
                try:
                    check_item(item)
                except Mismatch as mismatch:
                    mismatch.path.append(index)
                    raise

        return check

    def object_check(self, schema: dict[str, Any]) -> _Check:
        checks = {key: self.check_of(part) for key, part in schema.get("properties", {}).items()}
        other = self.check_of(schema["additionalProperties"]) if schema.get("additionalProperties") else None
        required, tagged = schema.get("required", ()), "maxProperties" in schema

        def check(entry: dict[str, Any]) -> None:
            for key in required:
                if key not in entry:
                    raise Mismatch(f'lacks the key "{key}"')
            if tagged and (len(entry) != 1 or not entry.keys() <= checks.keys()):
                raise Mismatch(f"must have one key of {', '.join(checks)}")
            for key, item in entry.items():
                try:
                    if check_item := checks.get(key, other):
                        check_item(item)
                except Mismatch as mismatch:
                    mismatch.path.append(key)
                    raise

        return check


def _rule(holds: Callable[[Any], Any], demand: str) -> _Check:
    def check(value: Any) -> None:
        if not holds(value):
            raise Mismatch(f"must {demand}, not {excerpt(value)}")

    return check
