"""What the composed ops' definitions share."""

import math
from typing import Any

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    AxesAttr,
    Case,
    Shape,
    Trait,
    is_integer,
    run_op,
)

from ..casekit import elementwise, empty, hard, normal, ordinary, ragged


def call(op: str, /, *inputs: Any, **attrs: Any) -> Tensor:
    """Runs the built-in op, even if a user's op has taken its name."""
    result: Tensor = run_op(f"placeops::{op}", *inputs, **attrs)
    return result


class Axes(AxesAttr):
    """Paddle's `axis`: one axis, a list of them, or None for the empty list."""

    @property
    def allowed(self) -> str:
        return f"an axis of {self.of}, or a list of them"

    def convert(self, value: Any) -> Shape | None:
        return super().convert([] if value is None else [value] if is_integer(value) else value)


EXTREMES = [0, -0.0, 1e-6, -1e-6, 30, -30, 80, -80, 1e4, -1e4, math.inf, -math.inf, math.nan]
UNARY_CASES = [
    ordinary("matrix", x=normal(4, 32, std=4)),
    hard("extremes", x=EXTREMES).only(*FLOAT_DTYPES),
    empty("no_elements", x=normal(2, 0)),
]
UNARY: dict[str, Any] = elementwise("x") | {"cases": UNARY_CASES, "traits": Trait.ELEMENTWISE}


def cases_with(**attrs: Any) -> list[Case]:
    """UNARY's cases, and one with these attributes."""
    return [*UNARY_CASES, ragged("attributes", x=normal(3, 37, std=4), **attrs)]
