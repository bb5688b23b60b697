"""Primitives that make, convert or rearrange values without arithmetic."""

import math
from typing import Any

import numpy as np

from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    UNKNOWN,
    Accuracy,
    AxesAttr,
    AxisAttr,
    DTypeAttr,
    FloatAttr,
    Input,
    IntListAttr,
    Output,
    Shape,
    TensorMeta,
    fixed_dtype,
    product,
    register_op,
    require,
    sizes_agree,
)

from ..casekit import empty, hard, invalid, normal, ordinary, ragged

_ALL = FLOAT_DTYPES + COMPLEX_DTYPES


def _register(name: str, doc: str, **fields: Any) -> str:
    exact = Accuracy(lambda call: {"out": 0.0})
    defaults: dict[str, Any] = {"inputs": [Input("x")], "outputs": [Output("out")], "dtypes": _ALL}
    return register_op(name, doc=doc, accuracy=exact, **defaults | fields).name


def _infer_cast(x: TensorMeta, *, dtype: str) -> TensorMeta:
    require(
        x.dtype.kind != "c" or dtype in COMPLEX_DTYPES,
        f"{x.dtype} to {dtype} would lose the imaginary part.",
    )
    return TensorMeta(x.shape, dtype)


def _infer_reshape(x: TensorMeta, *, shape: Shape) -> Shape:
    require(shape.count(-1) <= 1, f"only one size can be -1, got {shape}.")
    rest = product([size for size in shape if size != -1])
    problem = f"{x.shape} does not fit {shape}."
    if -1 not in shape:
        require(sizes_agree(x.size, rest), problem)
        return shape
    require(rest and (x.size == UNKNOWN or x.size % rest == 0), problem)
    return tuple(x.size // rest if size == -1 else size for size in shape)


def _infer_transpose(x: TensorMeta, *, perm: Shape) -> Shape:
    require(len(perm) == x.ndim, f"perm {perm} must name each axis of x {x.shape}.")
    return tuple(x.shape[axis] for axis in perm)


def _infer_gather(x: TensorMeta, indices: TensorMeta, *, axis: int) -> Shape:
    return x.shape[:axis] + indices.shape + x.shape[axis + 1 :]


_ROUNDING = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 65520, 1e-7, -0.0, math.inf, math.nan]

# fmt: off
NAMES = (
    _register(
        "full_like",
        "A new tensor with x's dtype and place, filled with one value.",
        attrs=[
            FloatAttr("value", finite=False),
            IntListAttr("shape", "By default, that of x.", minimum=0, default=None),
        ],
        infer_shape=lambda x, value, shape: x.shape if shape is None else shape,
        cases=[
            ordinary("like_x", x=normal(4, 8), value=0.1),
            ragged("other_shape", x=normal(0), value=-3, shape=(3, 37)),
            ragged("scalar", x=normal(2), value=2, shape=()),
            hard("over_nan", x=[math.nan, math.inf], value=0),
            hard("nan", x=normal(3), value=math.nan),
            empty("no_elements", x=normal(2, 0), value=1),
            invalid("negative_size", "shape must be", x=normal(2), value=1, shape=(-1,)),
        ],
    ),
    _register(
        "cast",
        "A copy in another dtype, rounded to nearest.",
        attrs=[DTypeAttr("dtype", choices=_ALL)],
        infer_shape=_infer_cast,
        cases=[
            *(ragged(f"to_{dtype}", x=normal(3, 37), dtype=dtype).only(*FLOAT_DTYPES) for dtype in FLOAT_DTYPES),
            *(ragged(f"to_{dtype}", x=normal(3, 37), dtype=dtype) for dtype in COMPLEX_DTYPES),
            hard("rounding", x=_ROUNDING, dtype="float16").only("float32"),
            empty("no_elements", x=normal(0), dtype="float32").only(*FLOAT_DTYPES),
            invalid("to_integer", "dtype must be", x=normal(2), dtype="int32"),
            invalid("to_real", "imaginary", x=normal(2), dtype="float32").only(*COMPLEX_DTYPES),
        ],
    ),
    _register(
        "reshape",
        "The same elements in another shape. The only op that may return a view.",
        attrs=[IntListAttr("shape", "One size may be -1, to be worked out.", minimum=-1)],
        infer_shape=_infer_reshape,
        returns_view=True,
        cases=[
            ordinary("flatten", x=normal(2, 4, 8), shape=(2, -1)),
            ragged("to_scalar", x=normal(1, 1), shape=()),
            empty("no_elements", x=normal(2, 0), shape=(0, 5)),
            invalid("size", "does not fit", x=normal(2, 3), shape=(4, -1)),
            invalid("two_unknown", "only one", x=normal(2, 3), shape=(-1, -1)),
        ],
    ),
    _register(
        "transpose",
        "A copy whose axis k is axis perm[k] of x.",
        attrs=[AxesAttr("perm", of="x")],
        infer_shape=_infer_transpose,
        cases=[
            ordinary("matrix", x=normal(16, 32), perm=(1, 0)),
            ordinary("identity", x=normal(4, 8), perm=(0, 1)),
            ragged("rotation", x=normal(2, 3, 19, 5), perm=(0, -1, 1, 2)),
            ragged("keeps_last", x=normal(2, 3, 1, 37), perm=(2, 1, 0, 3)),
            empty("no_elements", x=normal(2, 0), perm=(1, 0)),
            invalid("repeated", "twice", x=normal(2, 3), perm=(1, -1)),
            invalid("short", "each axis", x=normal(2, 3), perm=(0,)),
        ],
    ),
    _register(
        "gather",
        "The slices of x at the given indices. One out of range is an error, so a device may wait.",
        inputs=[Input("x"), Input("indices", "From 0.", dtype=fixed_dtype("int64", "int32"))],
        attrs=[AxisAttr("axis", of="x", default=0)],
        dtypes=FLOAT_DTYPES,
        infer_shape=_infer_gather,
        cases=[
            ordinary("rows", x=normal(8, 32), indices=[[7, 0], [3, 3]]),
            ragged("middle_axis", x=normal(2, 5, 19), indices=np.array([4, 0, 1], np.int32), axis=1),
            ragged("one_element", x=normal(3, 5), indices=2, axis=-1),
            empty("no_indices", x=normal(3, 2), indices=[]),
            invalid("index_too_large", "out of range", x=normal(3, 2), indices=[0, 3]),
            invalid("index_negative", "out of range", x=normal(3, 0), indices=[-1]),
        ],
    ),
)
# fmt: on
