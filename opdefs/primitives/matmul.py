"""matmul: batched matrix products."""

import math
from types import SimpleNamespace

from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    Accuracy,
    Array,
    BoolAttr,
    Input,
    Output,
    Shape,
    Split,
    TensorMeta,
    broadcast_shapes,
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


NAMES = (
    register_op(
        "matmul",
        doc="The products of the matrices in the last two axes; the other axes broadcast.",
        inputs=[Input("x"), Input("y")],
        attrs=[
            BoolAttr("transpose_x", "Without conjugating.", default=False),
            BoolAttr("transpose_y", "Without conjugating.", default=False),
        ],
        outputs=[Output("out")],
        dtypes=FLOAT_DTYPES + COMPLEX_DTYPES,
        infer_shape=infer_shape,
        split=split,
        accuracy=Accuracy(_error_scale),
        cases=[
            ordinary("matrices", x=normal(16, 32), y=normal(32, 16)),
            ordinary("batch", x=normal(2, 8, 8), y=normal(2, 8, 8), transpose_y=True),
            ragged(
                "transposed", x=normal(19, 7), y=normal(37, 19), transpose_x=True, transpose_y=True
            ),
            ragged("broadcast", x=normal(2, 1, 7, 5), y=normal(3, 5, 17)),
            ragged("one_matrix_for_all", x=normal(3, 5, 7), y=normal(5, 2), transpose_x=True),
            hard("long_positive_sum", x=uniform(2, 4099, low=0), y=uniform(4099, 1, low=0)),
            hard("nan", x=planted(normal(4, 5), (1, 2), math.nan), y=normal(5, 3)),
            empty("no_terms", x=normal(2, 0), y=normal(0, 3)),
            empty("no_matrices", x=normal(0, 2, 3), y=normal(3, 2)),
            invalid("terms", "terms to a product", x=normal(2, 3), y=normal(2, 3)),
            invalid("vector", "rank 2", x=normal(2, 3), y=normal(3)),
        ],
    ).name,
)
