"""Batched matrix products, with the result in the operands' dtype or in that of the sums."""

import math
from types import SimpleNamespace
from typing import Any

from placeops.program import Tensor
from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    Accuracy,
    Array,
    BoolAttr,
    DType,
    DTypeRule,
    Gradient,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    always_equal,
    as_dtype,
    broadcast_shapes,
    compute_dtype,
    register_composite,
    register_op,
    require,
    require_rank,
    sizes_agree,
)

from ..casekit import (
    empty,
    hard,
    invalid,
    normal,
    ordinary,
    planted,
    product_error_scale,
    ragged,
    uniform,
)
from .common import only_for


def infer_shape(x: TensorMeta, y: TensorMeta, *, transpose_x: bool, transpose_y: bool) -> Shape:
    require_rank("x", x, at_least=2)
    require_rank("y", y, at_least=2)
    rows, x_terms = x.shape[-2:][:: -1 if transpose_x else 1]
    y_terms, columns = y.shape[-2:][:: -1 if transpose_y else 1]
    require(
        sizes_agree(x_terms, y_terms),
        f"x {x.shape} has {x_terms} terms to a product, but y {y.shape} has {y_terms}.",
    )
    return (*broadcast_shapes(x.shape[:-2], y.shape[:-2]), rows, columns)


def split(x: TensorMeta, y: TensorMeta, *, transpose_x: bool, transpose_y: bool) -> Split:
    axes = {
        "x": [*range(2 - x.ndim, 0), *("km" if transpose_x else "mk")],
        "y": [*range(2 - y.ndim, 0), *("nk" if transpose_y else "kn")],
        "out": [*range(2 - max(x.ndim, y.ndim), 0), *"mn"],
    }
    return Split(axes, sums=["out"])


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    x, y = call.x.mT if call.transpose_x else call.x, call.y.mT if call.transpose_y else call.y
    return {"out": product_error_scale(x, y)}


def _rule(
    x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool
) -> tuple[Tensor, Tensor]:
    x, y, g = x.conj(), y.conj(), out_grad
    if transpose_x:
        x_grad = y.matmul(g, transpose_x=transpose_y, transpose_y=True)
    else:
        x_grad = g.matmul(y, transpose_y=not transpose_y)
        if y.ndim == 2:  # one product sums over the batch, with no matrix for each
            x, g = (each.reshape(math.prod(each.shape[:-1]), each.shape[-1]) for each in (x, g))
    if transpose_y:
        return x_grad, g.matmul(x, transpose_x=True, transpose_y=transpose_x)
    return x_grad, x.matmul(g, transpose_x=not transpose_x)


def _gradient(
    x: Tensor, y: Tensor, out_grad: Tensor, transpose_x: bool, transpose_y: bool
) -> tuple[Tensor, Tensor]:
    """matmul's gradient. 16-bit operands are widened only if a sum over the batch follows."""
    narrow = _rule(x, y, out_grad, transpose_x, transpose_y)
    x32, y32, g32 = (each.astype(compute_dtype(each.dtype)) for each in (x, y, out_grad))
    wide = _rule(x32, y32, g32, transpose_x, transpose_y)
    return (
        narrow[0] if always_equal(narrow[0].size, x.size) else wide[0],
        narrow[1] if always_equal(narrow[1].size, y.size) else wide[1],
    )


def _sum_dtype(key: DType) -> tuple[DType]:
    return (as_dtype("int32") if key == "int8" else compute_dtype(key),)


_PRODUCT: dict[str, Any] = {
    "inputs": [Input("x", "[..., M, K]."), Input("y", "[..., K, N].")],
    "attrs": [
        BoolAttr("transpose_x", "x is [..., K, M]; it is not conjugated.", default=False),
        BoolAttr("transpose_y", "y is [..., N, K]; it is not conjugated.", default=False),
    ],
    "infer_shape": infer_shape,
    "split": split,
    "accuracy": Accuracy(_error_scale),
    "traits": Trait.PURE | Trait.PRODUCT,
}
_CASES = [
    ordinary("matrices", x=normal(16, 32), y=normal(32, 16)),
    ordinary("batch", x=normal(2, 8, 8), y=normal(2, 8, 8), transpose_y=True),
    ragged("transposed", x=normal(19, 7), y=normal(37, 19), transpose_x=True, transpose_y=True),
    ragged("one_row", x=normal(1, 131), y=normal(19, 131), transpose_y=True),
    ragged("broadcast", x=normal(2, 1, 7, 5), y=normal(3, 5, 17)),
    ragged("one_matrix_for_all", x=normal(3, 5, 7), y=normal(5, 2), transpose_x=True),
    empty("no_terms", x=normal(2, 0), y=normal(0, 3)),
    empty("no_matrices", x=normal(0, 2, 3), y=normal(3, 2)),
    invalid("terms", "terms to a product", x=normal(2, 3), y=normal(2, 3)),
    invalid("vector", "rank 2", x=normal(2, 3), y=normal(3)),
]
_FLOAT_CASES = [
    hard("long_positive_sum", x=uniform(2, 4099, low=0), y=uniform(4099, 1, low=0)),
    hard("nan", x=planted(normal(4, 5), (1, 2), math.nan), y=normal(5, 3)),
]

NAMES = (
    register_op(
        "matmul",
        doc="The products of the matrices in the last two axes; the other axes broadcast.",
        outputs=[Output("out", "[..., M, N].")],
        dtypes=FLOAT_DTYPES + COMPLEX_DTYPES,
        gradient=Gradient(rule=_gradient, widen=False),
        cases=_CASES + _FLOAT_CASES,
        **_PRODUCT,
    ).name,
    register_op(
        "widening_matmul",
        doc="matmul as a matrix unit computes it: the sums are not rounded to the operands' dtype.",
        outputs=[
            Output(
                "out",
                "[..., M, N].",
                dtype=DTypeRule("int32 for int8, and float32 for 16 bits", _sum_dtype),
            )
        ],
        dtypes=(*FLOAT_DTYPES, "int8"),
        gradient=Gradient(rule=_rule),
        cases=[
            *_CASES,
            *only_for(FLOAT_DTYPES, *_FLOAT_CASES),
            hard("beyond_float16", x=[[300, 300, 1]], y=[[300], [300], [1]]).only(*FLOAT_DTYPES),
            hard("extremes", x=[[-128] * 1100 + [1]], y=[[-128]] * 1100 + [[1]]).only("int8"),
        ],
        **_PRODUCT,
    ).name,
)


@register_composite("placeops::widening_matmul", dtypes=FLOAT_DTYPES)
def _widened_first(ctx: Any, x: Tensor, y: Tensor, **transposes: bool) -> Tensor:
    return x.matmul(y, **transposes)
