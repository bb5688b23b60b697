"""Ops on the bits of integers. Sums and products wrap around, so bitwise_and gives all the rest."""

from placeops.program import Tensor
from placeops.registry import INT_DTYPES, BoolAttr, Input

from ..casekit import elementwise, empty, hard, normal, ordinary
from ..common.shorthand import define
from ..primitives.common import EXACT
from .common import UNARY, call


def bitwise_and(x: Tensor, y: Tensor | int) -> Tensor:
    return call("bitwise_and", x, y if isinstance(y, Tensor) else x.constant(y))


def _or(x: Tensor, y: Tensor) -> Tensor:
    return x + y - bitwise_and(x, y)


def xor(x: Tensor, y: Tensor) -> Tensor:
    return x + y - bitwise_and(x, y) * 2


def _width(x: Tensor) -> int:
    return 8 * x.dtype.itemsize


def _left_shift(x: Tensor, y: Tensor, *, is_arithmetic: bool = True) -> Tensor:
    return x * 2**y  # an integer power is 0 for a negative y, and wraps to 0 for a large one


def _right_shift(x: Tensor, y: Tensor, *, is_arithmetic: bool) -> Tensor:
    is_within = (y >= 0) & (y < _width(x) - 1)  # where 2^y is positive
    shifted = (x // 2**y).where(is_within, x.constant(-1).where(x < 0, 0))
    if is_arithmetic:
        return shifted
    # As unsigned, a negative x is 2^width more.
    is_out = (y < 0) | (y >= _width(x))
    return x.constant(0).where(is_out, shifted + (2 ** (_width(x) - y)).where(x < 0, 0))


_ENDS = [-(2**31), -5, -1, 0, 6, 2**31 - 1]
_COLUMN = [[each] for each in _ENDS]
_BITS = UNARY | {"dtypes": INT_DTYPES, "accuracy": EXACT}
_PAIR = _BITS | elementwise("x", "y") | {"dtypes": INT_DTYPES}
_PAIR["cases"] = [
    ordinary("row_and_column", x=normal(9, 1, std=1e6), y=normal(32, std=1e6)),
    hard("ends", x=_COLUMN, y=_ENDS),
    empty("no_elements", x=normal(2, 0), y=normal(2, 1)),
]
_SHIFT = _PAIR | {
    "inputs": [Input("x", "The bits to move."), Input("y", "How far. It broadcasts with x.")],
    "attrs": [BoolAttr("is_arithmetic", "A right shift copies the sign in.", default=True)],
    "cases": [
        ordinary("counts", x=normal(9, 1, std=100), y=[0, 1, 5, 20]),
        hard("ends", x=_COLUMN, y=[-1, 0, 1, 30, 31, 32, 63, 64], is_arithmetic=False),
        empty("no_elements", x=normal(2, 0), y=normal(2, 1)),
    ],
}

# fmt: off
NAMES = (
    define("bitwise_or", "The bits that are set in x or y.", _or, like=_PAIR),
    define("bitwise_xor", "The bits in which x and y differ.", xor, like=_PAIR),
    define("bitwise_not", "The bits that are not set in x.", lambda x: -1 - x, like=_BITS),
    define("bitwise_left_shift", "x << y. A y that is negative, or not below the width, shifts every bit out.", _left_shift, like=_SHIFT),
    define("bitwise_right_shift", "x >> y. A y that is negative, or not below the width, shifts every bit out.", _right_shift, like=_SHIFT),
)
# fmt: on
