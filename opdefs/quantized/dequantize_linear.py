"""dequantize_linear: codes to real numbers."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    ANY,
    STORAGE_DTYPES,
    Accuracy,
    Array,
    Input,
    Output,
    TensorMeta,
    Trait,
    register_op,
)

from ..casekit import empty, hard, invalid, ordinary, ragged, uniform
from ..common import quantization
from ..common.quantization import codes, from_middle, repeated
from ..primitives.common import every_code
from .quantize_linear import random_granularity


def infer_shape(
    x: TensorMeta,
    scale: TensorMeta,
    zero_point: TensorMeta | None,
    *,
    quant_axis: int,
    block_size: int,
) -> TensorMeta:
    quantization.require_scale("scale", scale, x.shape, quant_axis, block_size)
    quantization.require_zero_point("zero_point", zero_point, scale)
    return TensorMeta(x.shape, scale.dtype)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    """That of x * scale - zero_point * scale."""
    scale, zero_point = (
        repeated(x, call.x.shape, call.quant_axis, call.block_size)
        for x in (call.scale, call.zero_point)
    )
    return {"y": np.abs(call.x * scale) + np.abs(zero_point * scale)}


# fmt: off
_CASES = [
    ordinary("by_axis", x=codes(5, 32), scale=uniform(5, low=0.01), zero_point=from_middle([-90, -3, 0, 8, 101])),
    ragged("blocks_with_a_tail", x=codes(3, 37, 2), scale=uniform(3, 3, 2), zero_point=codes(3, 3, 2), quant_axis=1, block_size=16),
    hard("scalar", x=codes(), scale=0.3),
    hard("every_code", x=every_code, scale=0.3, zero_point=from_middle(-96)).only(*STORAGE_DTYPES),
    hard("to_float16", x=codes(37), scale=np.array(0.3, np.float16), zero_point=codes()).only("int8", "int16"),
    hard("difference_beyond_int32", x=[2**31 - 1, -(2**31)], scale=0.3, zero_point=-7).only("int32"),
    empty("no_elements", x=codes(0, 3), scale=uniform(3), quant_axis=1),
    invalid("zero_point_shape", "that of the scale", x=codes(2, 3), scale=uniform(2), zero_point=codes(3)),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    shape, arguments = random_granularity(rng)
    return {"x": codes(*shape), **arguments}


register_op(
    "dequantize_linear",
    traits=Trait.PURE,
    doc="y = (x - zero_point) * scale. It is never folded into a constant.",
    inputs=[
        Input("x", "The codes, in any shape.", aliases=["X"]),
        Input(
            "scale",
            quantization.SCALE_DOC,
            dtype=quantization.any_of("float32", "float16", "bfloat16", "float64"),
            aliases=["Scale"],
        ),
        Input(
            "zero_point",
            "The code of 0: like scale, or a scalar.",
            optional=True,
            aliases=["ZeroPoint"],
        ),
    ],
    attrs=quantization.GRANULARITY,
    outputs=[Output("y", "In x's shape and the scale's dtype.", dtype=ANY, aliases=["Y"])],
    dtypes=(*STORAGE_DTYPES, "int32", "float32", "float64"),
    infer_shape=infer_shape,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale),
)
