"""conv2d_integer: the exact convolution of images and filters of codes."""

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
    require_shape,
)

from ..casekit import empty, hard, invalid, one_of, ordinary, ragged
from ..common import quantization
from ..common.quantization import EITHER_BYTE, codes, fixed_codes, from_middle
from ..images import conv2d
from ..primitives.common import EXACT

OPERANDS = [
    Input("input", "[N, C, H, W], or [N, H, W, C]."),
    Input("filter", "[filters, C / groups, height, width], in both.", dtype=EITHER_BYTE),
]
ZERO_POINTS = [
    Input("input_zero_point", "A scalar. The padding has this code.", optional=True),
    Input(
        "filter_zero_point",
        "In the filter's dtype. A scalar, or one for each filter.",
        optional=True,
        dtype=EITHER_BYTE,
    ),
]


def infer_shape(input: TensorMeta, filter: TensorMeta, *zero_points: Any, **attrs: Any) -> Shape:
    shape = conv2d.infer_shape(input, filter, **attrs)
    input_zero_point, filter_zero_point = zero_points
    if input_zero_point:
        require_shape("input_zero_point", input_zero_point, (), "a scalar")
    if filter_zero_point:
        quantization.require_scale("filter_zero_point", filter_zero_point, filter.shape, 0, 0)
        quantization.require_code_dtype("filter_zero_point", filter_zero_point, filter.dtype)
    return shape


PADDED: dict[str, Any] = {
    "input": codes(2, 3, 5, 8),
    "filter": codes(7, 3, 3, 3),
    "input_zero_point": from_middle(-9),
    "filter_zero_point": [-90, -3, 0, 8, 101, 5, 1],
    "paddings": (1, 1),
}
GROUPED: dict[str, Any] = {
    "input": codes(2, 7, 5, 6),
    "filter": fixed_codes("uint8", 6, 2, 2, 3),
    "filter_zero_point": fixed_codes("uint8"),
    "groups": 3,
    "strides": (2, 1),
    "dilations": (3, 2),
    "paddings": (0, 2, 3, 1),
    "data_format": "NHWC",
}
EXTREMES: dict[str, Any] = {
    "input": from_middle(np.full((1, 123, 3, 3), 127)),
    "filter": lambda rng, dtype: np.broadcast_to([[[[127]]], [[[-128]]]], (2, 123, 3, 3)),
    "input_zero_point": from_middle(-128),
}
# fmt: off
_CASES = [
    ordinary("padded", **PADDED),
    ragged("unsigned_groups_nhwc", **GROUPED),
    hard("extremes", **EXTREMES),
    empty("no_samples", input=codes(0, 2, 4, 4), filter=codes(3, 2, 3, 3)),
    empty("no_channels", input=codes(2, 0, 4, 4), filter=codes(3, 0, 3, 3)),
    invalid("zero_point_for_each_channel", "a scalar", input=codes(1, 2, 4, 4), filter=codes(3, 2, 3, 3), input_zero_point=codes(2)),
]
# fmt: on


def fuzz(rng: Any) -> dict[str, Any]:
    arguments = conv2d.fuzz(rng)
    input, filter = (arguments[x](rng, np.dtype(np.float32)).shape for x in ("input", "filter"))
    return arguments | {
        "input": codes(*input),
        "filter": codes(*filter),
        "input_zero_point": one_of(rng, None, codes()),
        "filter_zero_point": one_of(rng, None, codes(), codes(filter[0])),
    }


register_op(
    "conv2d_integer",
    traits=Trait.PURE,
    doc="conv2d of input - input_zero_point and filter - filter_zero_point, exactly. A sum of over "
    "33,025 terms may leave int32, and then wraps around.",
    inputs=[*OPERANDS, *ZERO_POINTS],
    attrs=conv2d.ATTRS,
    outputs=[Output("out", "With a channel for each filter.", dtype=fixed_dtype("int32"))],
    dtypes=quantization.BYTES,
    infer_shape=infer_shape,
    cases=_CASES,
    fuzz=fuzz,
    accuracy=EXACT,
)
