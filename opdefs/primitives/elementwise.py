"""Primitives that work element by element, with NumPy's broadcasting. NaN propagates."""

import functools
import math
from typing import Any

import numpy as np

from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    Accuracy,
    Array,
    Case,
    DType,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    broadcast_shapes,
    fixed_dtype,
    float_info,
    register_op,
)

from ..casekit import empty, hard, invalid, normal, ordinary, ragged, toward_limit, uniform

_MASK = fixed_dtype("bool")
_RELATIVE = Accuracy(lambda call: {"out": np.abs(call.out)}, exact_specials=True)
_SPECIAL = [0, -0.0, 1, -2, math.inf, -math.inf, math.nan]


def _broadcast(*inputs: TensorMeta) -> Shape:
    return broadcast_shapes(*(each.shape for each in inputs))


def _split(names: list[str], *inputs: TensorMeta) -> Split:
    """Axes are numbered from the last, as broadcasting aligns them."""
    axes = {name: range(-each.ndim, 0) for name, each in zip(names, inputs, strict=True)}
    return Split(axes | {"out": max(axes.values(), key=len)})


def _around_one(rng: Any, dtype: DType) -> Array:
    return 1 + float(float_info(dtype).eps) * np.array([-1, 0, 1])


def _register(name: str, doc: str, inputs: list[Input], cases: list[Case], **changes: Any) -> str:
    fields: dict[str, Any] = {
        "outputs": [Output("out")],
        "dtypes": FLOAT_DTYPES,
        "accuracy": _RELATIVE,
        "split": functools.partial(_split, [slot.name for slot in inputs]),
    }
    return register_op(
        name, doc=doc, inputs=inputs, infer_shape=_broadcast, cases=cases, **fields | changes
    ).name


def _unary(name: str, doc: str, **changes: Any) -> str:
    cases = [
        ordinary("matrix", x=uniform(4, 32, low=0.1, high=4)),
        ragged("odd", x=normal(3, 7, 101, std=3)),
        ragged("scalar", x=uniform(low=0.5)),
        hard("special_values", x=_SPECIAL),
        hard("near_zero", x=normal(19, std=1e-4)),
        hard("large", x=toward_limit(normal(19), 0.5)),
        empty("no_elements", x=normal(2, 0)),
        invalid("integers", "dtype int32", x=np.ones(2, np.int32)),
    ]
    return _register(name, doc, [Input("x")], cases, **changes)


def _binary(name: str, doc: str, **changes: Any) -> str:
    cases = [
        ordinary("same_shape", x=normal(4, 32), y=normal(4, 32)),
        ordinary("row_and_column", x=normal(4, 1), y=normal(32)),
        ragged("long", x=normal(2, 4133), y=normal(2, 1)),
        ragged("interleaved", x=normal(2, 1, 5, 1, 3), y=normal(3, 1, 7, 3)),
        ragged("scalar", x=normal(), y=normal(37)),
        ragged("scalars", x=normal(), y=normal()),
        hard("special_values", x=[[value] for value in _SPECIAL], y=_SPECIAL).only(*FLOAT_DTYPES),
        hard("large", x=toward_limit(uniform(19), 0.45), y=toward_limit(uniform(19), 0.45)),
        hard("huge", x=toward_limit(uniform(19), 0.9), y=toward_limit(uniform(19), 0.9)).only(
            *FLOAT_DTYPES
        ),
        hard(
            "tiny",
            x=toward_limit(uniform(19, low=0.5), -0.9),
            y=toward_limit(uniform(19, low=0.5), -0.9),
        ),
        hard("neighbours", x=[1, 1, 1], y=_around_one),
        empty("no_elements", x=normal(2, 0), y=normal(2, 1)),
        invalid("shapes", "broadcast", x=normal(2, 3), y=normal(2)),
    ]
    return _register(name, doc, [Input("x"), Input("y")], cases, **changes)


_ALTERNATING = np.arange(37) % 3 == 0
_WHERE_CASES = [
    ordinary("same_shape", condition=_ALTERNATING, x=normal(37), y=normal(37)),
    ragged("broadcast", condition=_ALTERNATING[:, None], x=normal(2, 1, 19), y=normal()),
    hard("hides_nan", condition=np.array([True, False]), x=[1, math.nan], y=[math.inf, 2]),
    empty("no_elements", condition=_ALTERNATING[:0], x=normal(1), y=normal(0)),
    invalid("float_condition", "must be bool", condition=np.ones(2), x=normal(2), y=normal(2)),
]

NAMES = (
    _binary("add", "x + y."),
    _binary("subtract", "x - y."),
    _binary("multiply", "x * y.", dtypes=FLOAT_DTYPES + COMPLEX_DTYPES),
    _binary("divide", "x / y."),
    _binary("div_no_nan", "x / y, and 0 where y is 0."),
    _binary("maximum", "The larger of x and y, or NaN if either is."),
    _binary("minimum", "The smaller of x and y, or NaN if either is."),
    _binary("equal", "x == y.", outputs=[Output("out", dtype=_MASK)], accuracy=None),
    _unary("abs", "|x|."),
    _unary("sqrt", "The square root."),
    _unary("exp", "e to the power x."),
    _unary("erf", "The error function."),
    _unary("tanh", "The hyperbolic tangent."),
    _unary("conj", "The complex conjugate.", dtypes=COMPLEX_DTYPES),
    _register(
        "where",
        "x where the condition holds, and y elsewhere.",
        [Input("condition", dtype=_MASK), Input("x"), Input("y")],
        _WHERE_CASES,
        key="x",
    ),
)
