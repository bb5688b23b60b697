"""Ops that give masks. As in IEEE 754, only not_equal is true of NaN."""

import math
import operator
from collections.abc import Callable
from typing import Any

from placeops.program import Tensor
from placeops.registry import FLOAT_DTYPES, Output, fixed_dtype

from ..casekit import elementwise, empty, hard, normal, ordinary
from ..primitives.common import EXACT, ORDERED
from .common import UNARY, composed

_SPECIAL = [0, -0.0, 1, math.inf, -math.inf, math.nan]
_CASES = [
    ordinary("row_and_column", x=normal(9, 1), y=normal(32)),
    hard("special_values", x=[[each] for each in _SPECIAL], y=_SPECIAL).only(*FLOAT_DTYPES),
    hard("beyond_float64", x=[2**60, 2**60 + 1], y=[[2**60], [2**60 + 1]]).only("int64"),
    empty("no_elements", x=normal(2, 0), y=normal(2, 1)),
]
_MASK = Output("out", "True at each element for which that holds.", dtype=fixed_dtype("bool"))


def _unary_mask(
    name: str, doc: str, formula: Callable[..., Tensor], dtypes: Any, **fields: Any
) -> str:
    fields |= {"dtypes": dtypes, "outputs": [_MASK], "accuracy": EXACT}
    return composed(name, doc, formula, widen=False, **UNARY | fields)


def _binary_mask(name: str, doc: str, formula: Callable[..., Tensor], dtypes: Any = ORDERED) -> str:
    fields: dict[str, Any] = elementwise("x", "y") | {"dtypes": dtypes, "cases": _CASES}
    return _unary_mask(name, doc, formula, **fields)


NAMES = (
    _binary_mask("greater_than", "x > y.", operator.gt),
    _binary_mask("greater_equal", "x >= y.", operator.ge),
    _binary_mask("less_equal", "x <= y.", operator.le),
    _binary_mask("not_equal", "x != y.", operator.ne),
    _binary_mask("logical_and", "x and y.", operator.and_, ["bool"]),
    _binary_mask("logical_or", "x or y.", operator.or_, ["bool"]),
    _binary_mask("logical_xor", "x or y, but not both.", operator.ne, ["bool"]),
    _unary_mask("logical_not", "Not x.", operator.invert, ["bool"]),
    _unary_mask("isnan", "Is x NaN?", lambda x: x != x, FLOAT_DTYPES),
    _unary_mask("isinf", "Is x infinite?", lambda x: abs(x) == math.inf, FLOAT_DTYPES),
)
