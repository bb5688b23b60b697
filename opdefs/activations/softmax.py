"""softmax: exponentials that sum to 1 along an axis."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    AxisAttr,
    Gradient,
    Input,
    Output,
    Split,
    TensorMeta,
    Trait,
    register_op,
)

from ..casekit import (
    empty,
    full,
    hard,
    invalid,
    normal,
    one_of,
    ordinary,
    planted,
    ragged,
    random_shape,
    sum_error_scale,
    sum_growth,
    toward_limit,
    uniform,
)


def split(x: TensorMeta, *, axis: int) -> Split:
    others = [None if each == axis else each for each in range(x.ndim)]
    return Split({"x": others, "out": others})


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    # Rounding x - max changes its exponential in proportion to its size, about -log(out).
    distance = -np.log(np.where(call.out > 0, call.out, 1))
    growth = sum_growth(call.out / call.out.max(call.axis, keepdims=True, initial=0), call.axis)
    return {"out": call.out * (1 + distance + growth)}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    mean = sum_error_scale(call.out * call.out_grad, call.axis, keepdims=True)
    shares = np.abs(call.out)
    # A share may be subnormal, and a device that reads it as 0 loses all of it.
    for limits in (np.finfo(np.float32), np.finfo(np.float64)):
        subnormal = (np.abs(call.out) < limits.tiny) & (call.out == call.out.astype(limits.dtype))
        shares = np.where(subnormal, np.abs(call.out) / limits.eps, shares)
    return {"x_grad": shares * (np.abs(call.out_grad) + mean)}


def _causal(rng: Any, dtype: Any) -> Array:
    return np.where(np.tri(19, dtype=bool), rng.standard_normal((19, 19)), -np.inf)


_SPECIAL = [[-math.inf] * 3, [1, math.inf, 2], [1, 2, math.nan], [-math.inf, 0, -math.inf]]

# fmt: off
_CASES = [
    ordinary("rows", x=normal(8, 64)),
    ordinary("channels", x=normal(2, 8, 4, 8), axis=1),
    ragged("vector", x=normal(37, std=3)),
    ragged("many_short_rows", x=normal(131, 3)),
    ragged("long", x=normal(2, 4099)),
    ragged("first_axis", x=normal(7, 531), axis=0),
    ragged("long_columns", x=normal(2, 1031, 3), axis=-2),
    hard("one_choice", x=normal(5, 1, 2), axis=1),
    hard("exponentials_overflow", x=normal(4, 21, mean=1000, std=3)),
    hard("exponentials_vanish", x=normal(4, 21, mean=-1000, std=3)),
    hard("offset_columns", x=lambda rng, dtype: rng.standard_normal((9, 5)) + np.arange(-400, 600, 200), axis=0),
    hard("wide_spread", x=normal(6, 50, std=60)),
    hard("differences_overflow", x=toward_limit(uniform(4, 21), 1)),
    hard("hugely_negative", x=toward_limit(full(2, 5, value=-1), 1)),
    hard("rising", x=lambda rng, dtype: np.linspace(0, 8, 3001)),
    hard("equal_terms", x=planted(full(2, 3000, value=-0.3), (slice(None), 0), 0)),
    hard("masked", x=_causal),
    hard("masked_columns", x=_causal, axis=0),
    hard("not_finite", x=_SPECIAL),
    hard("not_finite_columns", x=list(zip(*_SPECIAL, strict=True)), axis=0),
    empty("no_rows", x=normal(0, 3)),
    empty("no_choices", x=normal(2, 0, 3), axis=1),
    invalid("axis", "names axis 2", x=normal(2, 3), axis=2),
    invalid("scalar", "names axis -1", x=normal()),
]

_GRAD_CASES = [
    hard("cotangent_with_offset", x=normal(4, 300), out_grad=normal(4, 300, mean=50)),
    hard("nan_cotangent", x=normal(3, 9), out_grad=planted(normal(3, 9), (0, 8), np.nan)),
    invalid("out_grad_shape", "out_grad must have shape", x=normal(2, 3), out_grad=normal(3)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    shape = random_shape(rng, rng.integers(1, 5), 20_000)
    x = normal(*shape, mean=one_of(rng, 0, -200), std=one_of(rng, 1, 0.1, 30))
    return {"x": x, "axis": one_of(rng, -1, rng.integers(len(shape)))}


register_op(
    "softmax",
    traits=Trait.PURE | Trait.ALONG_AXES,
    doc="out = exp(x) / sum(exp(x)) along an axis.",
    inputs=[Input("x", "Rank 1 or more; -inf masks an element out.", aliases=["X"])],
    attrs=[AxisAttr("axis", "The axis that sums to 1.", of="x", default=-1)],
    outputs=[Output("out", "Like x, within [0, 1].", aliases=["Out"])],
    dtypes=FLOAT_DTYPES,
    infer_shape=lambda x, axis: x.shape,
    split=split,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale, bounds={"out": (0, 1)}),
    gradient=Gradient(
        doc="x_grad = out * (out_grad - sum(out_grad * out)).",
        of=["out"],
        wrt=["x"],
        reads=["out"],
        shaped_like={"x": "out"},
        cases=_GRAD_CASES,
        accuracy=Accuracy(_grad_error_scale),
    ),
)
