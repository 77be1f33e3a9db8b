"""Random formulas and conditions as Python text, so that Python's own integers are the reference."""

import os
import random

from shapetrace.dims import symbol

SYMBOLS = {"a": symbol("a"), "b": symbol("b"), "h": symbol("h"), "u": symbol("u", 0), "z": symbol("z", None)}

# SHAPETRACE_FUZZ=50 runs fifty times as many cases.
_SCALE = int(os.environ.get("SHAPETRACE_FUZZ", "1"))


def seeded(count):
    return (random.Random(seed) for seed in range(count * _SCALE))


def formula(rng, depth=3, names="abhuz"):
    if depth == 0 or rng.random() < 0.12:
        return rng.choice(names) if rng.random() < 0.8 else f"({rng.randint(-4, 9)})"
    x, y = formula(rng, depth - 1, names), formula(rng, depth - 1, names)
    n = rng.choice([2, 2, 2, 3, 4, 4, 6, 8, 16, -2, -3])
    k = rng.randint(-5, 7)
    common = [f"({x} + {y})", f"({x} - {y})", f"({x} + {k})", f"({x} // {n})", f"(({x} + {k}) // {n})", f"({n} * {x})"]
    rare = [f"({x} * {y})", f"({x} % {n})", f"({x} // {y})", f"({x} % {y})", f"min({x}, {y})", f"max({x}, {y})"]
    return rng.choice([*common, *common, *rare, *rare[:2], f"(-{x})", f"({x} ** 2)", f"min({x}, {k + 5})"])


def condition(rng, names="abhuz", depth=2):
    kind = rng.random()
    if kind < 0.1:
        return f"({condition(rng, names, 1)} {rng.choice(['and', 'or'])} {condition(rng, names, 1)})"
    if kind < 0.3:
        modulus = rng.choice([2, 2, 3, 4, 8])
        return (
            f"{formula(rng, rng.randint(0, 1), names)} % {modulus} {rng.choice(['==', '==', '!='])} {rng.randint(0, 1)}"
        )
    right = formula(rng, rng.randint(0, depth), names) if rng.random() < 0.6 else rng.randint(0, 12)
    return (
        f"{formula(rng, rng.randint(0, depth), names)} {rng.choice(['==', '==', '!=', '<', '<=', '>', '>='])} {right}"
    )


def point(rng):
    reach = rng.choice([2, 4, 8, 8, 20, 70, 5000])
    return {name: rng.randint(int(max(s.low, -reach)), reach) for name, s in SYMBOLS.items()}


def values(text, points):
    """Each point with Python's value of the text there, but for those where it divides by zero."""
    code = compile(text, "<formula>", "eval")
    for sizes in points:
        try:
            yield sizes, eval(code, {}, sizes)
        except ZeroDivisionError:
            continue
