"""Every rewrite, bound and proof, held against Python's integers."""

import itertools
import math
import pickle

from shapetrace.dims import (
    Condition,
    Expr,
    Facts,
    FormulaError,
    bounds,
    ceil_div,
    evaluate,
    floor_scaled,
    minimal,
    nearest,
    negate,
    parse,
    parse_condition,
    pinned,
    substitute,
)
from support.random_formulas import SYMBOLS, condition, formula, point, seeded, values


def read(text, parser=parse):
    try:
        return parser(text, SYMBOLS)
    except FormulaError as error:
        assert "division by zero" in str(error) or "too large" in str(error), text
        return None


def same(a, b):
    return a is b or (type(a) is type(b) is int and a == b)


def test_formulas_keep_their_values_bounds_and_text():
    for rng in seeded(800):
        text = formula(rng, rng.randint(1, 4))
        dim = read(text)
        if dim is None:
            continue
        assert type(dim) in (int, Expr)
        low, high = bounds(dim)
        printed = compile(str(dim), "<printed>", "eval")
        for sizes, expected in values(text, [point(rng) for _ in range(12)]):
            assert evaluate(dim, sizes) == eval(printed, {}, sizes) == expected, (text, dim, sizes)
            assert low <= expected <= high, (text, dim, sizes)
        assert same(parse(str(dim), SYMBOLS), dim), (text, dim)
        assert same(pickle.loads(pickle.dumps(dim)), dim)


def test_substitution_composes():
    for rng in seeded(300):
        outer, inner = formula(rng), f"({formula(rng, 2, 'bu')})"
        dim, value = read(outer), read(inner)
        if dim is None or value is None:
            continue
        for sizes, expected in values(outer.replace("z", inner), [point(rng) for _ in range(6)]):
            assert evaluate(substitute(dim, {"z": value}), sizes) == expected, (outer, inner, sizes)
            assert substitute(substitute(dim, {"z": value, "a": sizes["a"]}), sizes) == expected


def test_conditions_keep_their_truth_and_text():
    for rng in seeded(1000):
        text = condition(rng, rng.choice(["abhuz", "h", "hu", "ab", "z"]), rng.randint(1, 3))
        made = read(text, parse_condition)
        if made is None:
            continue
        opposite = negate(made)
        sides = made.equality if isinstance(made, Condition) else None
        for sizes, expected in values(text, [point(rng) for _ in range(15)]):
            assert evaluate(made, sizes) is expected, (text, made, sizes)
            assert all(printed is expected for _, printed in values(str(made), [sizes])), (text, made, sizes)
            assert evaluate(opposite, sizes) is not expected, (text, opposite, sizes)
            assert sides is None or (evaluate(sides[0], sizes) == evaluate(sides[1], sizes)) is expected
        assert parse_condition(str(made), SYMBOLS) is made, (text, made)
        assert pickle.loads(pickle.dumps(made)) is made


def guards(rng, names, grid):
    """Conditions that one point satisfies, as a trace's do, and all the points of the grid that satisfy them."""
    example = rng.choice(grid)
    found = []
    for _ in range(rng.randint(1, 5)):
        text = condition(rng, names)
        if rng.random() < 0.25:
            left, right = formula(rng, 2, names), formula(rng, 1, names)
            text = next((f"{left} == {right} + {gap}" for _, gap in values(f"{left} - {right}", [example])), text)
        made = read(text, parse_condition)
        truth = list(values(text, grid))
        if isinstance(made, Condition) and len(truth) == len(grid):
            holds = next(value for sizes, value in truth if sizes is example)
            made = made if holds else negate(made)
            found += [made] if isinstance(made, Condition) else []
    return found, [sizes for sizes in grid if all(evaluate(guard, sizes) for guard in found)]


def grids():
    reach = {"h": 130, "ab": 18, "hu": 18, "az": 10, "abu": 7}
    return [
        (names, [dict(zip(names, sizes)) for sizes in itertools.product(*[span(name, top) for name in names])])
        for names, top in reach.items()
    ]


def span(name, top):
    return range(int(max(SYMBOLS[name].low, -top)), top + 1)


GRIDS = grids()


def test_facts_prove_simplify_and_bound_soundly():
    proofs = rewrites = 0
    for rng in seeded(200):
        names, grid = rng.choice(GRIDS)
        known, points = guards(rng, names, grid)
        points = rng.sample(points, min(len(points), 40))
        facts = Facts()
        for guard in known:
            facts.add(guard)
        assert all(facts.prove(guard) for guard in known)
        for _ in range(4):
            text = condition(rng, names)
            question = read(text, parse_condition)
            answer = facts.prove(question) if isinstance(question, Condition) else None
            proofs += answer is not None
            for sizes, expected in values(text, points):
                assert answer in (None, expected), (known, text, sizes)
            text = formula(rng, 3, names)
            dim = read(text)
            if dim is not None:
                simpler, (low, high) = facts.simplify(dim), facts.bounds(dim)
                rewrites += simpler != dim
                for sizes, expected in values(text, points):
                    assert evaluate(simpler, sizes) == expected, (known, dim, simpler, sizes)
                    assert low <= expected <= high, (known, dim, sizes)
    assert proofs > 80 and rewrites > 80


def test_minimal_pinned_and_nearest_agree_with_a_search():
    for rng in seeded(200):
        names, grid = rng.choice(GRIDS)
        known, points = guards(rng, names, grid)
        few = minimal(known)
        assert all(0 <= index < len(known) for index in few.values())
        assert [sizes for sizes in grid if all(evaluate(guard, sizes) for guard in few)] == points, (known, few)
        for name, value in pinned(known).items():
            assert {sizes[name] for sizes in points} == {value}, (known, name)
        sizes, name = rng.choice(grid), rng.choice(names)
        if not any(name in guard.symbols for guard in known):
            continue
        line = [other[name] for other in points if {**other, name: sizes[name]} == sizes]
        below, above = nearest(known, sizes, name)
        for found, expected in (
            (below, max((value for value in line if value < sizes[name]), default=None)),
            (above, min((value for value in line if value > sizes[name]), default=None)),
        ):
            assert expected in (None, found), (known, sizes, name)
            assert found is None or all(evaluate(guard, {**sizes, name: found}) for guard in known)


def test_ceil_div_rounds_up():
    for rng in seeded(200):
        top, bottom = formula(rng, 2), formula(rng, 1)
        x, y = read(top), read(bottom)
        if x is not None and y not in (None, 0):
            for sizes, expected in values(f"-(-{top} // {bottom})", [point(rng) for _ in range(8)]):
                assert evaluate(ceil_div(x, y), sizes) == expected, (top, bottom, sizes)


def test_floor_scaled_is_what_doubles_give():
    exact = 0
    for rng in seeded(400):
        top, bottom = rng.randint(-20, 200), rng.choice([1, 2, 3, 7, 10, 14, 49, 100, 1000])
        scaled = floor_scaled(SYMBOLS["u"], top / bottom)
        if scaled is not None:
            exact += 1
            multiples = [bottom * rng.randrange(2 ** rng.randint(1, 31) // bottom + 1) for _ in range(60)]
            for size in [*range(40), *multiples, *[rng.randrange(2**31) for _ in range(20)]]:
                assert evaluate(scaled, {"u": size}) == math.floor(size * (top / bottom)), (top, bottom, size)
    assert exact > 250
