"""Integer formulas in named sizes, conditions on them, and proofs. Nothing here needs torch.

`Expr` and `Condition` reach the modules above them through this package, at call time.
"""

from shapetrace.dims import division, parsing, printing  # noqa: F401
from shapetrace.dims.comparisons import eq, ge, gt, le, lt, ne
from shapetrace.dims.conditions import Condition, all_of, any_of, negate
from shapetrace.dims.division import ceil_div, floor_scaled
from shapetrace.dims.evaluation import evaluate, free_symbols, substitute
from shapetrace.dims.expr import Dim, Expr, product, symbol, total
from shapetrace.dims.extremes import maximum, minimum
from shapetrace.dims.facts import Facts
from shapetrace.dims.parsing import FormulaError, parse, parse_condition
from shapetrace.dims.prover import bounds
from shapetrace.dims.pruning import minimal
from shapetrace.dims.solving import nearest, pinned, solve

__all__ = [
    "Condition",
    "Dim",
    "Expr",
    "Facts",
    "FormulaError",
    "all_of",
    "any_of",
    "bounds",
    "ceil_div",
    "eq",
    "evaluate",
    "floor_scaled",
    "free_symbols",
    "ge",
    "gt",
    "le",
    "lt",
    "maximum",
    "minimal",
    "minimum",
    "ne",
    "nearest",
    "negate",
    "parse",
    "parse_condition",
    "pinned",
    "product",
    "solve",
    "substitute",
    "symbol",
    "total",
]
