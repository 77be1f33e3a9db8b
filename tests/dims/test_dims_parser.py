"""The parser names what is wrong, and no text gets past it with another kind of error."""

import contextlib
import pickle

import pytest

from shapetrace.dims import FormulaError, parse, parse_condition, symbol
from support.random_formulas import SYMBOLS, condition, formula, seeded


@pytest.mark.parametrize(
    ("text", "position", "message"),
    [
        ("", 0, "found the end"),
        ("h +", 3, "found the end"),
        ("h / 2", 2, "divide with //"),
        ("2h", 1, "expected an operator"),
        ("1.5", 1, "expected an operator"),
        ("(h", 2, r"expected '\)'"),
        ("h // (w - w)", 5, "division by zero"),
        ("h > 2", 0, "found a condition"),
        ("min(h)", 0, "at least two"),
        ("h ** w", 5, "an exponent must be"),
        ("__import__('os')", 10, "expected an operator"),
        ("lambda", 0, "cannot name a size"),
        ("h + \x1b[2J", 4, r"\\x1b"),
    ],
)
def test_errors_give_the_position(text, position, message):
    with pytest.raises(FormulaError, match=message) as caught:
        parse(text)
    assert caught.value.position == position
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_names_come_from_the_given_symbols():
    assert parse("u", SYMBOLS) is symbol("u", 0) is not parse("u")
    with pytest.raises(FormulaError, match=r"unknown size 'w' \(known: a, b, h, u, z\)"):
        parse("h*w", SYMBOLS)


def test_precedence_is_pythons():
    for text in ["-7//2", "-2**2", "7 - 2 - 1", "2*7//4*3", "7 % -3", "- -3", "2*-3", "-7 % 4*2"]:
        assert parse(text) == eval(text)
    assert parse_condition("1 < h < 9 or not w > 1 and h > 20") == "(h >= 2 and h <= 8) or (w == 1 and h >= 21)"


HOSTILE = {
    "long": "h+" * 200_000 + "h",
    "brackets": "(" * 5000 + "h" + ")" * 5000,
    "calls": "max(h," * 5000 + "1" + ")" * 5000,
    "digits": "9" * 5000,
    "exponent": "h**99999999",
    "tower": "(" * 20 + "9" + "**16)" * 20,
    "degree": "(" * 20 + "h" + "**16//3)" * 20,
    "expansion": "*".join(f"(a{index} + b{index})" for index in range(30)),
    "power": "(a+b+c+d+e+f+g+h)**16",
    "divisions": "h" + "*5//3" * 5000,
    "remainders": "h" + "".join(f"*2 % {n}" for n in range(9001, 1001, -2)),
    "comparisons": " and ".join(f"(h + {n})//1021 == h//1021" for n in range(1, 1000)),
    "maxima": "+".join(f"max(a*b - {n}*h//3, b*h - a//5, h*a - b//7, a % 9, b % 11)" for n in range(2000)),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_text_meets_a_limit(name):
    with pytest.raises(FormulaError, match=r"longer|nests|digits|exponent|bits|too large") as caught:
        parse_condition(HOSTILE[name])
    assert len(str(caught.value)) < 200


def test_the_deepest_formula_allowed_prints_and_parses():
    deep = parse("h" + "*5//3" * 31)
    assert parse(str(deep)) is deep
    assert parse("(" * 64 + "h" + ")" * 64) == "h"


def test_damaged_text_parses_or_is_refused():
    pieces = [*"()+-*/%,<>=! 0129ahu_.'\n\0é²٣", "**", "//", "min", "max(", " and ", " or ", "not ", "True"]
    accepted = 0
    for rng in seeded(2000):
        text = list(rng.choice([formula, condition])(rng))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.randint(0, 2)] = rng.choices(pieces, k=rng.randint(0, 2))
        for read in (parse, parse_condition):
            result = None
            with contextlib.suppress(FormulaError):
                result = read("".join(text))
            if result is not None:
                accepted += 1
                assert read(str(result)) == result, "".join(text)
    assert accepted > 100
