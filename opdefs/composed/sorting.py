"""argsort, which is topk of everything, and what the two share."""

import math
from typing import Any

from placeops.program import Tensor
from placeops.registry import (
    INT_DTYPES,
    UNKNOWN,
    Accuracy,
    AxisAttr,
    BoolAttr,
    DTypeAttr,
    Gradient,
    InvalidArgumentError,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    fixed_dtype,
    require,
    run_op,
)

from ..casekit import empty, hard, normal, ragged
from ..common.shorthand import define
from ..primitives.common import NUMBERS
from .manipulation import take_along_rule


def _infer(
    x: TensorMeta, *, axis: int, dtype: str, k: int | None = None, **_: Any
) -> tuple[Shape, TensorMeta]:
    size = x.shape[axis]
    require(size <= 2**29, "the axis may have at most 2^29 elements.")
    if k is not None and size != UNKNOWN and k > size:
        raise InvalidArgumentError(f"k is {k}, but axis {axis} has only {size} elements.")
    shape = (*x.shape[:axis], size if k is None else k, *x.shape[axis + 1 :])
    return shape, TensorMeta(shape, dtype)


def _split(x: TensorMeta, *, axis: int, **_: Any) -> Split:
    labels = [None if k == axis else k for k in range(x.ndim)]
    return Split({"x": labels, "out": labels, "indices": labels})


def _argsort(x: Tensor, *, axis: int, descending: bool, stable: bool, dtype: str) -> Any:
    return run_op("placeops::topk", x, k=x.shape[axis], axis=axis, largest=descending, dtype=dtype)


AXIS = AxisAttr("axis", "The axis to order.", of="x", default=-1)
DTYPE = DTypeAttr("dtype", "That of the indices.", choices=INT_DTYPES, default="int64")
TIES = [[math.nan, 1], [math.inf, 1], [0, -math.inf], [math.nan, 1], [-0.0, 0]]
SORTING: dict[str, Any] = {
    "outputs": [
        Output("out", "The elements, in order."),
        Output("indices", "Their positions along the axis.", dtype=fixed_dtype("int64", "int32")),
    ],
    "dtypes": NUMBERS,
    "infer_shape": _infer,
    "split": _split,
    "traits": Trait.ALONG_AXES,
    "accuracy": Accuracy(lambda call: {"out": 0.0, "indices": 0.0}, exact_specials=True),
    "widen": False,
    "gradient": Gradient(
        rule=lambda x_shape, indices, out_grad, axis: take_along_rule(
            x_shape, indices, out_grad, axis
        ),
        widen=False,
    ),
}

# fmt: off
NAMES = (
    define(
        "argsort",
        "x sorted along an axis, and the positions that its elements came from. Equal ones keep their order, and NaN counts as the largest.",
        _argsort,
        like=SORTING,
        attrs=[AXIS, BoolAttr("descending", "Put the largest first.", default=False), BoolAttr("stable", "The sort is stable in either case.", default=False), DTYPE],
        cases=[
            ragged("rows", x=normal(2, 3)),
            hard("ties", x=TIES, axis=0, descending=True).only("float32"),
            empty("no_elements", x=normal(2, 0)),
        ],
    ),
)
# fmt: on
