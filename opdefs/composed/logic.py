"""Ops that give masks. As in IEEE 754, only not_equal is true of NaN."""

import math

from placeops.program import Tensor

from ..casekit import elementwise, empty, hard, normal, ordinary
from ..common.shorthand import define
from ..primitives.common import EVERY_FLOAT, EXACT, MASK, ORDERED
from .common import UNARY

_SPECIAL = [0, -0.0, 1, math.inf, -math.inf, math.nan]
_CASES = [
    ordinary("row_and_column", x=normal(9, 1), y=normal(32)),
    hard("special_values", x=[[each] for each in _SPECIAL], y=_SPECIAL).only(*EVERY_FLOAT),
    hard("beyond_float64", x=[2**60, 2**60 + 1], y=[[2**60], [2**60 + 1]]).only("int64"),
    empty("no_elements", x=normal(2, 0), y=normal(2, 1)),
]
_PREDICATE = UNARY | {"outputs": [MASK], "accuracy": EXACT, "widen": False}
_COMPARISON = (
    _PREDICATE | elementwise("x", "y") | {"outputs": [MASK], "dtypes": ORDERED, "cases": _CASES}
)

# fmt: off
NAMES = (
    define("greater_than", "x > y.", lambda x, y: y < x, like=_COMPARISON),
    define("greater_equal", "x >= y.", lambda x, y: (y < x) | (x == y), like=_COMPARISON),
    define("less_equal", "x <= y.", lambda x, y: (x < y) | (x == y), like=_COMPARISON),
    define("not_equal", "x != y.", lambda x, y: ~(x == y), like=_COMPARISON),
    define("logical_and", "x and y.", Tensor.minimum, like=_COMPARISON, dtypes=["bool"]),
    define("logical_or", "x or y.", Tensor.maximum, like=_COMPARISON, dtypes=["bool"]),
    define("logical_xor", "x or y, but not both.", lambda x, y: x != y, like=_COMPARISON, dtypes=["bool"]),
    define("logical_not", "Not x.", lambda x: x == x.constant(False), like=_PREDICATE, dtypes=["bool"]),
    define("isnan", "Is x NaN?", lambda x: x != x, like=_PREDICATE),
    define("isinf", "Is x infinite?", lambda x: abs(x) == math.inf, like=_PREDICATE),
)
# fmt: on
