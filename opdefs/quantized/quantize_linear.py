"""quantize_linear: real numbers to codes."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    ANY,
    FLOAT8_DTYPES,
    FLOAT_DTYPES,
    SAME_OR_WIDENED,
    STORAGE_DTYPES,
    Accuracy,
    Array,
    DTypeAttr,
    Input,
    IntAttr,
    Output,
    TensorMeta,
    Trait,
    as_dtype,
    register_op,
    require,
)

from ..casekit import empty, hard, invalid, normal, one_of, ordinary, ragged, random_shape, uniform
from ..common import quantization
from ..common.quantization import code_range, codes, fixed_codes, repeated


def bounds(dtype: str, qmin: int | None, qmax: int | None) -> tuple[float, float]:
    low, high = code_range(as_dtype(dtype))
    return low if qmin is None else qmin, high if qmax is None else qmax


def infer_shape(
    x: TensorMeta,
    scale: TensorMeta,
    zero_point: TensorMeta | None,
    *,
    quant_axis: int,
    block_size: int,
    dtype: str,
    **ends: int | None,
) -> TensorMeta:
    quantization.require_scale("scale", scale, x.shape, quant_axis, block_size)
    quantization.require_zero_point("zero_point", zero_point, scale)
    quantization.require_code_dtype("zero_point", zero_point, as_dtype(dtype))
    (least, most), (low, high) = code_range(as_dtype(dtype)), bounds(dtype, **ends)
    require(
        least <= low <= high <= most,
        f"qmin and qmax must be in order, and from {least:g} to {most:g} for {dtype}; "
        f"got {low:g} and {high:g}.",
    )
    return TensorMeta(x.shape, dtype)


def _interval(call: SimpleNamespace, error: float) -> list[Array]:
    """The codes of x, when the quotient and the zero point are off by `error` of themselves."""
    attrs = {x: getattr(call, x) for x in ("quant_axis", "block_size", "dtype", "qmin", "qmax")}
    scale, zero_point = (
        repeated(x, call.x.shape, call.quant_axis, call.block_size)
        for x in (call.scale, call.zero_point)
    )
    terms = np.nan_to_num(np.abs(call.x) + np.abs(zero_point * scale), posinf=0)
    slack = error * terms * ~quantization.is_power_of_two(scale)
    ends = (np.asarray(call.x + each) for each in (-slack, slack))
    return [
        quantization.on_cpu("quantize_linear", x, call.scale, call.zero_point, **attrs)
        for x in ends
    ]


def _scales(*shape: int) -> Any:
    return uniform(*shape, low=0.01, high=0.05)


_HALVES = np.arange(-130, 130) + 0.5
_SPECIAL = [0, -0.0, 1e-6, 127.4, 128, -129, 300, 6e4, -6e4, math.inf, -math.inf, math.nan]
_FLOAT8_TIES = [17, 18, 19, 22, -17, -19, 2**-10, 3 * 2**-10, 464, 480]
# fmt: off
_CASES = [
    ordinary("by_axis", x=normal(5, 32), scale=_scales(5), zero_point=[-90, -3, 0, 8, 101]),
    ragged("by_tensor", x=normal(3, 7, 11), scale=0.013, zero_point=np.array(131, np.uint8), dtype="uint8"),
    ragged("four_bit_blocks_with_a_tail", x=normal(3, 37, 2, std=0.2), scale=_scales(3, 3, 2), quant_axis=1, block_size=16, qmin=-8, qmax=7),
    hard("scalar", x=0.7, scale=0.013),
    hard("ties_go_to_even", x=(_HALVES / 4).tolist(), scale=0.25, zero_point=3),
    hard("next_to_ties", x=np.outer([0.3, 0.299997, 0.300003], _HALVES).tolist(), scale=0.3, zero_point=3),
    hard("saturates", x=_SPECIAL, scale=1, zero_point=-5),
    hard("int16", x=normal(37, std=20), scale=0.001, zero_point=fixed_codes("int16"), dtype="int16"),
    *(hard(name, x=[*_SPECIAL, *_FLOAT8_TIES], scale=1, dtype=name) for name in FLOAT8_DTYPES),
    empty("no_elements", x=normal(0, 3), scale=_scales(3), quant_axis=1),
    invalid("scale_length", "one for each index of axis 0", x=normal(2, 3), scale=_scales(3)),
    invalid("blocks", "one for each block of 2", x=normal(5), scale=_scales(2), block_size=2),
    invalid("zero_point_dtype", "dtype of the codes", x=normal(2), scale=1, zero_point=0, dtype="uint8"),
    invalid("range", "from -128 to 127", x=normal(2), scale=1, qmax=255),
]
# fmt: on


def random_granularity(rng: Any) -> tuple[tuple[int, ...], dict[str, Any]]:
    shape = random_shape(rng, rng.integers(1, 4), 4096)
    axis, block_size = int(rng.integers(len(shape))), one_of(rng, 0, 0, 3, 32)
    sizes = one_of(rng, (), (shape[axis],))
    if block_size:
        sizes = (*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :])
    given = {"scale": _scales(*sizes), "zero_point": one_of(rng, None, codes(*sizes))}
    return shape, given | {"quant_axis": axis, "block_size": block_size}


def _fuzz(rng: Any) -> dict[str, Any]:
    shape, arguments = random_granularity(rng)
    return {"x": normal(*shape), **arguments}


register_op(
    "quantize_linear",
    traits=Trait.PURE,
    doc="y = clip(round(x / scale) + zero_point, qmin, qmax). A tie goes to the even number, and "
    "NaN to 0. To a float8, x / scale + zero_point is clipped and then rounded, and NaN stays.",
    inputs=[
        Input("x", "Any shape.", aliases=["X"]),
        Input("scale", quantization.SCALE_DOC, dtype=SAME_OR_WIDENED, aliases=["Scale"]),
        Input(
            "zero_point",
            "The code of 0, in y's dtype: like scale, or a scalar.",
            optional=True,
            dtype=quantization.any_of(*STORAGE_DTYPES, "float64"),
            aliases=["ZeroPoint"],
        ),
    ],
    attrs=[
        *quantization.GRANULARITY,
        DTypeAttr("dtype", "That of the codes.", choices=STORAGE_DTYPES, default="int8"),
        IntAttr("qmin", "The lowest code, such as -8 for 4 bits; or the dtype's.", default=None),
        IntAttr("qmax", "The highest code, such as 7 for 4 bits; or the dtype's.", default=None),
    ],
    outputs=[Output("y", "In x's shape.", dtype=ANY, aliases=["Y"])],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(interval={"y": _interval}),
    stop_gradient=True,
)
