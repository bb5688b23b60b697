"""mul: a matrix product of two tensors, each flattened to a matrix."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    Gradient,
    Input,
    IntAttr,
    Output,
    Shape,
    Split,
    TensorMeta,
    Trait,
    product,
    register_op,
    require,
    sizes_agree,
)

from ..casekit import (
    empty,
    full,
    hard,
    invalid,
    normal,
    ordinary,
    planted,
    product_error_scale,
    ragged,
    random_shape,
    uniform,
)
from ..common.rows import matrix_shape


def infer_shape(x: TensorMeta, y: TensorMeta, *, x_num_col_dims: int, y_num_col_dims: int) -> Shape:
    for name, tensor, split in (("x", x, x_num_col_dims), ("y", y, y_num_col_dims)):
        require(
            split < tensor.ndim,
            f"{name}_num_col_dims={split} must be below the rank of {name} {tensor.shape}.",
        )
    columns, rows = product(x.shape[x_num_col_dims:]), product(y.shape[:y_num_col_dims])
    require(
        sizes_agree(columns, rows),
        f"x {x.shape} flattens to {columns} columns (x_num_col_dims={x_num_col_dims}), "
        f"but y {y.shape} to {rows} rows (y_num_col_dims={y_num_col_dims}).",
    )
    return x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:]


def _split(x: TensorMeta, y: TensorMeta, *, x_num_col_dims: int, y_num_col_dims: int) -> Split:
    m = [f"m{axis}" for axis in range(x_num_col_dims)]
    n = [f"n{axis}" for axis in range(y.ndim - y_num_col_dims)]
    # x and y may factor K differently. Their axes hold the same terms only until the sizes differ.
    x_terms, y_terms = x.shape[x_num_col_dims:], y.shape[:y_num_col_dims]
    k = [f"k{a}" if x_terms[: a + 1] == y_terms[: a + 1] else None for a in range(len(y_terms))]
    return Split({"x": [*m, *k][: x.ndim], "y": [*k, *n], "out": m + n}, sums=["out"])


def _matrix(tensor: Array, split: int) -> Array:
    return tensor.reshape(matrix_shape(tensor, split))


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    x, y = _matrix(call.x, call.x_num_col_dims), _matrix(call.y, call.y_num_col_dims)
    return {"out": product_error_scale(x, y).reshape(call.out.shape)}


def _grad_error_scale(call: SimpleNamespace) -> dict[str, Array]:
    x, y = _matrix(call.x, call.x_num_col_dims), _matrix(call.y, call.y_num_col_dims)
    out_grad = _matrix(call.out_grad, call.x_num_col_dims)
    return {
        "x_grad": product_error_scale(out_grad, y.T).reshape(call.x.shape),
        "y_grad": product_error_scale(x.T, out_grad).reshape(call.y.shape),
    }


# fmt: off
_CASES = [
    ordinary("matrices", x=normal(16, 32), y=normal(32, 8)),
    ordinary("square", x=normal(8, 8), y=normal(8, 8)),
    ordinary("flatten_x", x=normal(2, 4, 2, 8), y=normal(16, 4), x_num_col_dims=2),
    ordinary("flatten_both", x=normal(2, 3, 4, 5), y=normal(4, 5, 6, 2), x_num_col_dims=2, y_num_col_dims=2),
    ragged("odd", x=normal(37, 67), y=normal(67, 19)),
    ragged("dot", x=normal(1, 301), y=normal(301, 1)),
    ragged("outer", x=normal(5, 1), y=normal(1, 7)),
    ragged("regrouped", x=normal(3, 4), y=normal(2, 2, 3), y_num_col_dims=2),
    hard("long_positive_sum", x=uniform(3, 4099, low=0), y=uniform(4099, 2, low=0)),
    hard("long_positive_dot", x=uniform(1, 4099, low=0), y=uniform(4099, 1, low=0)),
    hard("equal_terms", x=full(2, 4096, value=0.1), y=full(4096, 2, value=1)),
    hard("terms_overflow_float16", x=[[300, -300, 1]], y=[[300], [300], [1]]),
    hard("nan", x=planted(normal(4, 5), (1, 2), np.nan), y=normal(5, 3)),
    empty("no_rows", x=normal(0, 3), y=normal(3, 2)),
    empty("no_terms", x=normal(2, 0), y=normal(0, 3)),
    empty("no_columns", x=normal(2, 3), y=normal(3, 2, 0)),
    invalid("inner_sizes", "flattens to", x=normal(2, 3), y=normal(4, 2)),
    invalid("vector", "below the rank", x=normal(2, 3), y=normal(3)),
    invalid("split_zero", "x_num_col_dims must be", x=normal(2, 3), y=normal(3, 2), x_num_col_dims=0),
    invalid("split_at_rank", "below the rank", x=normal(2, 3), y=normal(3, 2), x_num_col_dims=2),
]

_GRAD_CASES = [
    invalid("out_grad_shape", "out_grad must have shape", x=normal(2, 3), y=normal(3, 4), out_grad=normal(4, 2)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    rows, terms, columns = (random_shape(rng, rng.integers(1, 3), 150) for _ in range(3))
    splits = {"x_num_col_dims": len(rows), "y_num_col_dims": len(terms)}
    return {"x": normal(*rows, *terms), "y": normal(*terms, *columns), **splits}


register_op(
    "mul",
    traits=Trait.PURE | Trait.PRODUCT,
    aliases=["matmul_with_flatten"],
    doc="The matrix product of x flattened to [M, K] and y flattened to [K, N].",
    inputs=[
        Input("x", "Rank 2 or more.", aliases=["X"]),
        Input("y", "Rank 2 or more.", aliases=["Y"]),
    ],
    attrs=[
        IntAttr("x_num_col_dims", "How many leading axes of x form M.", default=1, minimum=1),
        IntAttr("y_num_col_dims", "How many leading axes of y form K.", default=1, minimum=1),
    ],
    outputs=[Output("out", "The axes of M, then the axes of N.", aliases=["Out"])],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    split=_split,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale),
    gradient=Gradient(
        doc="x_grad = out_grad yᵀ and y_grad = xᵀ out_grad, on the flattened matrices.",
        of=["out"],
        wrt=["x", "y"],
        reads=["x", "y"],
        cases=_GRAD_CASES,
        accuracy=Accuracy(_grad_error_scale),
    ),
)
