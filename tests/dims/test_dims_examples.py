"""What formulas and conditions look like, and what must be provable for traces to stay free of needless guards."""

import copy
import gc
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from shapetrace import dims
from shapetrace.dims import Facts, expr, symbol

SYMBOLS = {name: symbol(name) for name in ["a", "b", "batch", "h", "n", "past", "seq", "side", "total", "w"]}
SYMBOLS |= {"u0": symbol("u0", 0), "u1": symbol("u1", 0), "z": symbol("z", None)}
h, w, seq, batch = (SYMBOLS[name] for name in ("h", "w", "seq", "batch"))


def formula(text):
    return dims.parse(text, SYMBOLS)


def conditions(text):
    return [dims.parse_condition(part, SYMBOLS) for part in text.split(";") if part]


def facts(text):
    known = Facts()
    for condition in conditions(text):
        known.add(condition)
    return known


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("(((((h-1)//2+1-1)//2+1-1)//2+1-1)//2+1-1)//2+1", "(h + 31)//32"),
        ("h - 16*(h//16)", "h % 16"),
        ("16*(h//16) + h % 16", "h"),
        ("(w//2)*64*(h//2)", "64*(h//2)*(w//2)"),
        ("(h-2)*(w-2)*batch*64", "64*batch*(h - 2)*(w - 2)"),
        ("((h-3)//2+1)*((w-3)//2+1) + 1", "((h - 1)//2)*((w - 1)//2) + 1"),
        ("(side-4)*(side-4)*3", "3*(side - 4)**2"),
        ("(past+seq)*seq*batch", "batch*seq*(past + seq)"),
        ("(7 - h % 7) % 7", "(-h) % 7"),
        ("h + (7 - h % 7) % 7", "7*((h + 6)//7)"),
        ("(batch*seq*64)//(batch*seq)", "64"),
        ("(batch*past + batch*seq)//(past + seq)", "batch"),
        ("(batch*(h-2)*(w-2)*8)//(16*(w-2))", "(batch*h)//2 - batch"),
        ("4*((n + 3)//4)//4", "(n + 3)//4"),
        ("(h % 3) % 5", "h % 3"),
        ("h // -2", "-((h + 1)//2)"),
        ("max(b, a, 1, a - 1)", "max(a, b)"),
        ("min(seq, past + seq, seq*batch)", "seq"),
        ("min(h, 2*(h//2))", "2*(h//2)"),
        ("min(512, seq)", "min(seq, 512)"),
        ("512 - seq", "512 - seq"),
    ],
)
def test_formulas_print_as_people_write_them(text, printed):
    assert str(formula(text)) == repr(formula(text)) == f"{formula(text)}" == printed


@pytest.mark.parametrize(
    ("text", "printed"),
    [
        ("(h + 31)//32 >= 2", "h >= 33"),
        ("h//8 == 2*(h//16)", "(h//8) % 2 == 0"),
        ("(h + 1)//2 == h//2", "h % 2 == 0"),
        ("(-h) % 7 > 0", "h % 7 != 0"),
        ("-((h + 7)//8) % 7 > 0", "((h + 7)//8) % 7 != 0"),
        ("(-a - b) % 4 == 0", "(a + b) % 4 == 0"),
        ("min(seq, 512) == seq", "seq <= 512"),
        ("513 > seq", "seq <= 512"),
        ("batch*seq >= u0", "u0 <= batch*seq"),
        ("a < b", "a < b"),
        ("batch != 1", "batch >= 2"),
        ("batch <= 1", "batch == 1"),
        ("batch*seq == 4*batch", "seq == 4"),
        ("side*side == 49", "side == 7"),
        ("side*side == 50", "False"),
        ("(h - 2)*(w - 2)*8 == 8*196", "(h - 2)*(w - 2) == 196"),
        ("h - h//2 == (h + 1)//2", "True"),
        ("h*w >= (h//2)*(w//2)", "True"),
        ("seq <= past + seq", "True"),
        ("a % b < b", "True"),
        ("z*z >= 0", "True"),
        ("2*h == 2*w + 1", "False"),
        ("h >= 5 and h <= 5", "h == 5"),
        ("h >= 5 or h < 5", "True"),
        ("not (a == b and h > 3)", "a != b or h <= 3"),
    ],
)
def test_conditions_print_as_people_write_them(text, printed):
    assert str(*conditions(text)) == printed


@pytest.mark.parametrize(
    ("known", "text", "simpler"),
    [
        ("h % 16 == 0", "16*(h//16)", "h"),
        ("h % 16 == 0", "2*(h//4)", "h//2"),
        ("h % 16 == 0", "(h + 7)//8", "h//8"),
        ("h % 16 == 0; w % 16 == 0", "4*(h//4)*(w//4)", "(h//2)*(w//2)"),
        ("h % 8 == 1", "8*((h + 7)//8) - 7", "h"),
        ("h % 4096 == 0", "2*(h//4)", "h//2"),
        ("(h//4) % 2 == 0", "2*(h//8)", "h//4"),
        ("(h//4) % 2 == 0", "(h//4 + 1)//2", "h//8"),
        ("(h//4) % 14 == 0", "7*(h//28)", "h//4"),
        ("(h//4) % 14 == 0", "(h//8) % 7", "0"),
        ("((h+7)//8) % 2 == 0; ((h+7)//16) % 2 == 0; (w//8) % 2 == 0", "((h+7)//8)*(w//8)//(((h+7)//32)*(w//16))", "8"),
        ("((h + 3)//4) % 8 == 0", "(h + 211)//224 - (h + 195)//224", "0"),
        ("(h*w) % 4 == 0", "batch*8*((h*w)//4)", "2*batch*h*w"),
        ("(past + seq) % 8 == 0", "(past + seq) % 4", "0"),
        ("a % b == 0", "b*(a//b)", "a"),
        ("seq <= 512", "min(seq, 512)", "seq"),
        ("seq <= 512", "(seq + 511)//512", "1"),
        ("batch == 2", "batch*seq", "2*seq"),
        ("a == b", "a - b", "0"),
        ("u0 == w", "u0 + w", "2*w"),
        ("total == past + seq", "total - seq", "past"),
        ("h*w == 196", "batch*h*w", "196*batch"),
        ("(h + 31)//32 == 7", "2*((h + 31)//32)", "14"),
        ("a < b", "a % b", "a"),
    ],
)
def test_guards_feed_back(known, text, simpler):
    assert str(facts(known).simplify(formula(text))) == simpler


@pytest.mark.parametrize(
    ("known", "text", "answer"),
    [
        ("", "h >= 2", None),
        ("h % 16 == 0", "h >= 16", True),
        ("h % 16 == 0", "h % 32 == 0", None),
        ("h % 16 == 0", "h % 4 == 1", False),
        ("h % 2 == 0; h % 3 == 0", "h % 6 == 0", True),
        ("u0 <= batch*seq", "2*u0 <= 2*batch*seq + 1", True),
        ("u0 <= batch*seq; u1 <= u0", "u1*h <= batch*seq*h", True),
        ("u0 <= batch*seq; seq <= 512", "u0 > 512*batch", False),
        ("u0 <= batch*seq", "u0 <= batch", None),
        ("u0 != 0", "u0*batch >= 1", True),
        ("h >= 3; w >= 3", "(h - 2)*(w - 2)*batch >= 1", True),
        ("h >= 32; w >= 32", "(h//32)*(w//32) == 0", False),
        ("a == b; b == 3", "a == 3", True),
        ("a <= b; b <= a", "a == b", True),
        ("a == 1 or a == b; a >= 2", "a == b", True),
        ("a <= n; b <= n", "max(a, b) <= n", True),
        ("past + seq <= 1024", "seq < 1024", True),
        ("batch*seq <= 100", "seq <= 100", True),
        ("batch*seq >= 2", "batch*seq*h >= 2", True),
    ],
)
def test_proofs(known, text, answer):
    assert facts(known).prove(*conditions(text)) is answer


def test_facts_copy_version_and_bounds():
    first = facts("seq <= 512")
    second, version = first.copy(), first.version
    second.add(dims.eq(seq % 100, 0))
    assert first.version == version != second.version
    assert (first.bounds(2 * seq), second.bounds(2 * seq)) == ((2, 1024), (200, 1000))
    assert (dims.bounds(h % 16), dims.bounds(3 - h), dims.bounds(4)) == ((0, 15), (-math.inf, 2), (4, 4))


UNET = "h//16 >= 1; 2*(h//16) == h//8; 2*(h//8) == h//4; 2*(h//4) == h//2; 2*(h//2) == h; h >= 2"


@pytest.mark.parametrize(
    ("known", "few"),
    [
        (UNET, {"h % 16 == 0": 1}),
        (
            "2*((h+15)//16) == (h+7)//8; 2*((h+7)//8) == (h+3)//4; 2*((h+3)//4) == (h+1)//2; h % 2 == 0",
            {"h % 16 == 0": 0},
        ),
        ("h >= 2; h >= 8; h >= 4; h <= 64 and w >= 3", {"h >= 8": 1, "h <= 64": 3, "w >= 3": 3}),
        ("seq >= 5; batch >= 2; seq <= 5; seq <= batch + 9", {"batch >= 2": 1, "seq == 5": 2}),
        (
            "batch*h*w >= 2; batch*((h+1)//2)*((w+1)//2) >= 2; batch*((h+31)//32)*((w+31)//32) >= 2",
            {"batch*((h + 31)//32)*((w + 31)//32) >= 2": 2},
        ),
        ("(h+1)//4 == (h+3)//4; (h+1)//8 == (h+5)//8; (h+1)//16 == (h+9)//16; h >= 15", {"((h + 1)//2) % 8 == 0": 2}),
        ("a <= b; b <= n; a <= n", {"a <= b": 0, "b <= n": 1}),
    ],
)
def test_minimal(known, few):
    assert {str(condition): index for condition, index in dims.minimal(conditions(known)).items()} == few


def test_minimal_of_hundreds():
    counts = [symbol(f"u{index}", 0) for index in range(100)]
    needed = [dims.le(count, batch * seq) for count in counts]
    implied = [dims.le(count, 2 * batch * seq) for count in counts] + [dims.ge(seq, n) for n in range(2, 100)]
    assert set(dims.minimal(implied + needed)) == {*needed, dims.ge(seq, 99)}


@pytest.mark.parametrize(
    ("known", "sizes", "expected"),
    [
        (UNET, {"h": 100}, (96, 112)),
        (UNET, {"h": 5}, (None, 16)),
        ("h <= 512", {"h": 10**12}, (512, None)),
        ("h + past <= 512", {"h": 1000}, (511, None)),
        ("h + past <= 512", {"h": 1000, "past": 12}, (500, None)),
        ("h <= 4 or h >= 1000000", {"h": 9000}, (4, 1000000)),
        ("1024 % h == 0", {"h": 100}, (64, 128)),
        ("(h - 2)*(w - 2) == 196", {"h": 99999, "w": 16}, (16, None)),
        ("h % 2 == 0; w % 2 == 0", {"h": 5, "w": 5}, (None, None)),
    ],
)
def test_nearest(known, sizes, expected):
    assert dims.nearest(conditions(known), sizes, "h") == expected


def test_a_guard_that_divides_by_zero_is_broken():
    (guard,) = conditions("w % (h//8) == 0")
    assert dims.evaluate(guard, {"h": 3, "w": 4}) is dims.substitute(guard, {"h": 3}) is False
    assert dims.nearest([guard], {"h": 3, "w": 4}, "h") == (None, 8)


def test_pinned():
    known = conditions("a*b == 1; h % 16 == 0; h < 32; w//2 == 3; seq == 2*h; n >= 4")
    assert dims.pinned(known) == {"a": 1, "b": 1, "h": 16, "seq": 32}


def test_solve():
    axes = [formula(text) for text in ("past + seq", "seq", "2*n", "side*side", "3", "a + b", "a - b")]
    assert dims.solve(axes, [10, 3, 8, 49, 3, 9, 1]) == {"past": 7, "seq": 3, "n": 4, "side": 7, "a": 5, "b": 4}


@pytest.mark.parametrize(
    ("axes", "values", "message"),
    [
        ("h; h", [2, 3], "h is both 2 and 3"),
        ("h", [0], "h must be at least 1, got 0"),
        ("3", [4], "expected a size of 3, got 4"),
        ("2*n", [7], r"2\*n cannot be 7"),
        ("seq; past + seq", [4, 4], r"past \+ seq cannot be 4 at seq=4"),
        ("h; 2*h", [4, 9], r"2\*h is 8 at h=4, got 9"),
        ("past + seq", [9], r"cannot tell past and seq from past \+ seq = 9"),
        ("h", [1, 2], "expected 1 sizes, got 2"),
    ],
)
def test_solve_says_what_is_wrong(axes, values, message):
    with pytest.raises(ValueError, match=message):
        dims.solve([formula(text) for text in axes.split(";")], values)


def test_floor_scaled():
    assert [dims.floor_scaled(h, factor) for factor in (0.5, 2.0, 0.6, 1 / 3)] == ["h//2", "2*h", "3*h//5", "h//3"]
    assert [dims.floor_scaled(h, factor) for factor in (0.29, math.pi, math.inf, math.nan)] == [None] * 4
    assert dims.floor_scaled(100, 0.29) == 28


def test_a_formula_equals_its_text():
    assert (batch, 1000) == ("batch", 1000)
    assert SYMBOLS["u0"] * 2 + h == " h+u0 *2"
    assert h != "w" and h != "h +" and h != 1 and h != None  # noqa: E711
    assert dims.eq(h % 16, 0) == "0 == h%16"
    assert dims.eq(h % 16, 0).equality == (h % 16, 0) and dims.le(h, 5).equality is None
    assert (h.name, (h + 1).name, (h // 2).name) == ("h", None, None)


@pytest.mark.parametrize(
    "use", [int, float, range, lambda x: bool(x - 1), lambda x: x < 5, lambda x: bool(dims.eq(x, 2))]
)
def test_a_formula_is_not_a_number(use):
    with pytest.raises(TypeError, match=r"\.at\(h=\.\.\.\)"):
        use(h)


def test_operators():
    assert h > 0 and h + w >= 2 and not h < 1 and h
    assert abs(-h) is h and abs(SYMBOLS["z"]) == "max(z, -z)" and h**0 == 1 and h + True == "h + 1"
    assert (7 // h, 7 % h, 7 - h) == ("7//h", "7 % h", "7 - h")
    assert h.__add__(1.5) is h.__mul__("x") is h.__lt__(None) is NotImplemented
    assert copy.deepcopy(h // 2) is copy.copy(h // 2) is h // 2
    with pytest.raises(ZeroDivisionError):
        h % 0
    with pytest.raises(AttributeError, match="immutable"):
        h.name = "w"
    with pytest.raises(ValueError, match="cannot name a size"):
        symbol("min")


def test_evaluate_only_indexes_the_sizes():
    class Defaults(dict):
        def __missing__(self, name):
            return 10

    assert dims.evaluate(h * w // 3, Defaults(h=2)) == 6


def test_formulas_stay_small_through_strided_layers():
    size = h
    for _ in range(50):
        size = (size + 2 - 3) // 2 + 1
    assert str(size) == f"(h + {2**50 - 1})//{2**50}"


def test_padding_to_even_and_halving_stays_one_division():
    size = h // 4
    for _ in range(3):
        size = (size + size % 2) // 2
    assert str(size) == "(h + 28)//32"


def test_long_sums_and_maxima():
    terms = [(h + index) // 3001 * batch for index in range(3000)]
    for dim, expected in ((dims.total(terms), 3000 * 2), (dims.maximum(*terms), 2)):
        assert dims.evaluate(dim, {"h": 3001, "batch": 2}) == expected
        assert dims.parse(str(dim)) is dim


def test_threads_reach_the_same_object():
    def build(_):
        return [(symbol("threaded") * index + 1) // 7 for index in range(1, 300)]

    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(build, range(4))
    assert all(other == first for other in others)


def test_unused_formulas_are_freed():
    def churn(start):
        for index in range(start, start + 2 * expr.CACHE_SIZE):
            h + index
        gc.collect()
        return len(expr._interned)

    assert churn(10**6) + 10 >= churn(10**7)
