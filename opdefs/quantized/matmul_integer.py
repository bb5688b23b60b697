"""matmul_integer: the exact product of two matrices of codes."""

from typing import Any

import numpy as np

from placeops.registry import (
    Input,
    Output,
    Shape,
    TensorMeta,
    Trait,
    fixed_dtype,
    register_op,
    require,
    sizes_agree,
)

from ..casekit import empty, hard, invalid, one_of, ordinary, ragged, random_size
from ..common import quantization
from ..common.quantization import EITHER_BYTE, codes, fixed_codes, from_middle
from ..primitives import matmul
from ..primitives.common import EXACT

OPERANDS = [Input("x", "[..., M, K]."), Input("y", "[..., K, N].", dtype=EITHER_BYTE)]
ZERO_POINTS = [
    Input("x_zero_point", "A scalar, or one for each row: [..., M, 1].", optional=True),
    Input(
        "y_zero_point",
        "In y's dtype. A scalar, or one for each column: [N] or [..., 1, N].",
        optional=True,
        dtype=EITHER_BYTE,
    ),
]


def infer_shape(x: TensorMeta, y: TensorMeta, *zero_points: TensorMeta | None) -> Shape:
    shape = matmul.infer_shape(x, y, transpose_x=False, transpose_y=False)
    lines = {"x": (*x.shape[:-1], 1), "y": (*y.shape[:-2], 1, y.shape[-1])}
    for (name, line), operand, given in zip(lines.items(), (x, y), zero_points, strict=True):
        quantization.require_code_dtype(f"{name}_zero_point", given, operand.dtype)
        if given:
            pairs = zip(reversed(given.shape), reversed(line), strict=False)
            require(
                given.ndim <= len(line) and all(sizes_agree(a, b) or a == 1 for a, b in pairs),
                f"{name}_zero_point must broadcast to {line}, got shape {given.shape}.",
            )
    return shape


# The largest codes overflow a sum of two products in 16 bits, and 1101 of them one in float32.
EXTREMES: dict[str, Any] = {
    "x": from_middle(np.full((1, 1101), 127)),
    "y": [[127, -128]] * 1101,
    "x_zero_point": from_middle(-128),
}
# fmt: off
_CASES = [
    ordinary("matrices", x=codes(5, 32), y=codes(32, 7), x_zero_point=from_middle(-9), y_zero_point=[-90, -3, 0, 8, 101, 5, 1]),
    ragged("unsigned_batch", x=codes(2, 1, 3, 19), y=fixed_codes("uint8", 3, 19, 5), x_zero_point=codes(2, 1, 3, 1)),
    hard("extremes", **EXTREMES),
    hard("unsigned_zero_point", x=codes(2, 3), y=fixed_codes("uint8", 3, 2), y_zero_point=fixed_codes("uint8")),
    empty("no_terms", x=codes(2, 0), y=codes(0, 3), x_zero_point=codes()),
    empty("no_rows", x=codes(0, 3), y=codes(3, 2)),
    invalid("zero_point_along_the_sum", "must broadcast to (2, 1)", x=codes(2, 3), y=codes(3, 2), x_zero_point=codes(3)),
    invalid("zero_point_dtype", "dtype of the codes", x=codes(2, 3), y=codes(3, 2), y_zero_point=fixed_codes("uint8")),
]
# fmt: on


def fuzz(rng: Any) -> dict[str, Any]:
    rows, terms, columns = (random_size(rng, 70) for _ in range(3))
    return {
        "x": codes(*one_of(rng, (), (2,)), rows, terms),
        "y": codes(terms, columns),
        "x_zero_point": one_of(rng, None, codes(), codes(rows, 1)),
        "y_zero_point": one_of(rng, None, codes(), codes(columns)),
    }


register_op(
    "matmul_integer",
    traits=Trait.PURE,
    doc="out = (x - x_zero_point) (y - y_zero_point), exactly. Leading axes broadcast. A sum of "
    "over 33,025 terms may leave int32, and then wraps around.",
    inputs=[*OPERANDS, *ZERO_POINTS],
    outputs=[Output("out", "[..., M, N].", dtype=fixed_dtype("int32"))],
    dtypes=quantization.BYTES,
    infer_shape=infer_shape,
    cases=_CASES,
    fuzz=fuzz,
    accuracy=EXACT,
)
