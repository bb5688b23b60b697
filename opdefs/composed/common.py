"""What the composed ops' definitions share."""

import math
from collections.abc import Callable
from typing import Any

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    AxesAttr,
    Gradient,
    Input,
    Output,
    Shape,
    Trait,
    is_integer,
    register_composite,
    register_op,
    run_op,
)

from ..casekit import elementwise, empty, hard, normal, ordinary, ragged


def moved(name: str, doc: str, composite: Callable[..., Any], **fields: Any) -> str:
    """Registers an op whose `composite(ctx, ...)` only moves values, so needs no wider dtype."""
    defaults: dict[str, Any] = {
        "inputs": [Input("x", "Any shape.")],
        "outputs": [Output("out", "Like x.")],
    }
    fields["traits"] = Trait.PURE | fields.get("traits", Trait.NONE)
    op = register_op(name, doc=doc, opset=2, **defaults | fields)
    register_composite(op, widen=False)(composite)
    return name


def composed(
    name: str,
    doc: str,
    composite: Callable[..., Any],
    rule: Callable[..., Any] | None = None,
    *,
    widen: bool = True,
    **fields: Any,
) -> str:
    """Registers an op on floats, from `composite(*inputs, **attrs)` and its gradient's rule.

    One that only moves or compares values need not `widen` 16-bit input.
    """
    defaults: dict[str, Any] = {
        "inputs": [Input("x", "Any shape.")],
        "outputs": [Output("out", "Like x.")],
        "dtypes": FLOAT_DTYPES,
        "gradient": rule and Gradient(rule=rule, widen=widen),
    }
    fields["traits"] = Trait.PURE | fields.get("traits", Trait.NONE)
    op = register_op(name, doc=doc, opset=2, **defaults | fields)
    register_composite(op, widen=widen)(lambda ctx, *inputs, **attrs: composite(*inputs, **attrs))
    return name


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


def unary(name: str, doc: str, *formulas: Any, other: Any = None, **fields: Any) -> str:
    """Registers an elementwise op of one input. `other` holds attributes for one more case."""
    more = [ragged("attributes", x=normal(3, 37, std=4), **other)] if other else []
    fields["cases"] = [*fields.get("cases", UNARY_CASES), *more]
    return composed(name, doc, *formulas, **UNARY | fields)
