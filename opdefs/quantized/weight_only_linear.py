"""weight_only_linear: a linear layer on floats, with packed 4- or 8-bit weights."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.registry import (
    FLOAT_DTYPES,
    SAME_OR_WIDENED,
    Accuracy,
    Array,
    ChoiceAttr,
    DTypeRule,
    Input,
    IntAttr,
    Output,
    Shape,
    TensorMeta,
    Trait,
    as_dtype,
    fixed_dtype,
    is_float,
    register_op,
    require,
    require_rank,
    require_shape,
)

from ..casekit import (
    empty,
    hard,
    invalid,
    normal,
    one_of,
    ordinary,
    planted,
    product_error_scale,
    ragged,
    random_size,
    uniform,
)
from ..common import quantization
from ..common.quantization import codes, count_blocks, fixed_codes, repeated


def code_dtype(weight_dtype: str) -> str:
    """The dtype of the codes, once they are unpacked."""
    return weight_dtype.replace("4", "8")


def granularity(group_size: int) -> dict[str, int]:
    """The attributes with which dequantize_linear reads the scales of [N, K] codes."""
    return {"quant_axis": int(group_size > 0), "block_size": max(group_size, 0)}


def infer_shape(
    x: TensorMeta,
    weight: TensorMeta,
    bias: TensorMeta | None,
    weight_scale: TensorMeta,
    weight_zero_point: TensorMeta | None,
    *,
    weight_dtype: str,
    group_size: int,
) -> Shape:
    require_rank("x", x, at_least=1)
    require(weight.ndim == 2, f"weight must have rank 2, got shape {weight.shape}.")
    require(group_size, "group_size must be positive, or -1 for one scale to a row.")
    stored = "int8" if weight_dtype == "int8" else "uint8"
    require(
        weight.dtype == stored, f"{weight_dtype} weights are held in {stored}, got {weight.dtype}."
    )
    terms, columns = x.shape[-1], weight.shape[0]
    width = count_blocks(terms, 2) if "4" in weight_dtype else terms
    require_shape("weight", weight, (columns, width), f"{terms} codes of {weight_dtype} to a row")
    blocks = granularity(group_size).values()
    quantization.require_scale("weight_scale", weight_scale, (columns, terms), *blocks)
    quantization.require_zero_point("weight_zero_point", weight_zero_point, weight_scale)
    if weight_zero_point and not is_float(weight_zero_point.dtype):
        dtype = as_dtype(code_dtype(weight_dtype))
        quantization.require_code_dtype("weight_zero_point", weight_zero_point, dtype)
    if bias:
        require_shape("bias", bias, (columns,), "one for each row of weight")
    return (*x.shape[:-1], columns)


def _error_scale(call: SimpleNamespace) -> dict[str, Array]:
    """A kernel may sum x * code and x * zero_point apart, so the terms of both count."""
    terms, weight = call.x.shape[-1], call.weight
    if "4" in call.weight_dtype:
        weight = quantization.on_cpu(
            "unpack_int4", weight, size=terms, dtype=code_dtype(call.weight_dtype)
        )
    scale, zero_point = (
        repeated(each, weight.shape, **granularity(call.group_size))
        for each in (call.weight_scale, call.weight_zero_point)
    )
    x = call.x.reshape(math.prod(call.x.shape[:-1]), terms)
    sizes = product_error_scale(x, (weight * scale).T)
    if call.weight_zero_point is not None:
        sizes += product_error_scale(x, np.broadcast_to(zero_point * scale, weight.shape).T)
    return {
        "out": (sizes + (0 if call.bias is None else np.abs(call.bias))).reshape(call.out.shape)
    }


def _scales(*shape: int) -> Any:
    return uniform(*shape, low=0.01, high=0.1)


def _nibbles(*shape: int) -> Any:
    return lambda rng, dtype: rng.integers(16, size=shape)


# fmt: off
_CASES = [
    ordinary("uint4_blocks", x=normal(5, 64), weight=codes(7, 32), weight_scale=_scales(7, 2), weight_zero_point=_nibbles(7, 2), bias=normal(7), weight_dtype="uint4", group_size=32),
    ragged("int4_with_a_tail", x=normal(2, 3, 37), weight=codes(5, 19), weight_scale=_scales(5, 3), weight_dtype="int4", group_size=16),
    ragged("int8_vector", x=normal(19), weight=fixed_codes("int8", 5, 19), weight_scale=_scales(5)),
    hard("uint8_one_zero_point", x=planted(normal(3, 21), (1, 20), math.nan), weight=codes(2, 21), weight_scale=_scales(2, 2), weight_zero_point=128, weight_dtype="uint8", group_size=16),
    empty("no_rows", x=normal(0, 4), weight=codes(3, 2), weight_scale=_scales(3), weight_dtype="int4"),
    empty("no_terms", x=normal(2, 0), weight=codes(3, 0), weight_scale=_scales(3, 0), bias=normal(3), weight_dtype="int4", group_size=32),
    invalid("not_packed", "4 codes of int4 to a row", x=normal(2, 4), weight=codes(3, 4), weight_scale=_scales(3), weight_dtype="int4"),
    invalid("scales", "one for each block of 16", x=normal(2, 17), weight=codes(3, 17), weight_scale=_scales(3, 1), weight_dtype="uint8", group_size=16),
]
# fmt: on


def _fuzz(rng: Any) -> dict[str, Any]:
    rows, terms, columns = random_size(rng, 40), random_size(rng, 600), random_size(rng, 40)
    name, group_size = one_of(rng, "uint4", "uint4", "int4", "uint8"), one_of(rng, -1, 16, 32, 128)
    blocks = (columns, count_blocks(terms, group_size)) if group_size > 0 else (columns,)
    return {
        "x": normal(rows, terms),
        "weight": codes(columns, terms if name == "uint8" else count_blocks(terms, 2)),
        "weight_scale": _scales(*blocks),
        "weight_zero_point": None if name == "int4" else _nibbles(*blocks),
        "weight_dtype": name,
        "group_size": group_size,
    }


_ZERO_POINT = DTypeRule(
    "uint8 or int8 as the codes are, or a float",
    lambda key: (as_dtype("uint8"), as_dtype("int8"), *SAME_OR_WIDENED.allowed(key)),
)
register_op(
    "weight_only_linear",
    traits=Trait.PURE | Trait.PRODUCT,
    doc="out = x Wᵀ + bias, where W = (codes - weight_zero_point) * weight_scale is [N, K].",
    inputs=[
        Input("x", "[..., K]."),
        Input(
            "weight",
            "The codes: [N, K], or in 4 bits [N, ceil(K / 2)] with a byte's low nibble first. It is "
            "int8 for int8 codes, and otherwise uint8.",
            dtype=fixed_dtype("uint8", "int8"),
        ),
        Input("bias", "[N].", optional=True, dtype=SAME_OR_WIDENED),
        Input(
            "weight_scale",
            "[N, ceil(K / group_size)]; or with no groups, [N] or a scalar.",
            dtype=SAME_OR_WIDENED,
        ),
        Input(
            "weight_zero_point",
            "Like weight_scale, or a scalar. It is not packed.",
            optional=True,
            dtype=_ZERO_POINT,
            domain=lambda call: range(16 if "4" in call.weight_dtype else 256),
        ),
    ],
    attrs=[
        ChoiceAttr(
            "weight_dtype",
            "The type of a code. int4 is in two's complement.",
            choices=["int8", "uint8", "int4", "uint4"],
            default="int8",
        ),
        IntAttr(
            "group_size",
            "So many codes of a row share a scale, and the last group may be short. -1 is all.",
            default=-1,
            minimum=-1,
        ),
    ],
    outputs=[Output("out", "[..., N].")],
    dtypes=FLOAT_DTYPES,
    infer_shape=infer_shape,
    cases=_CASES,
    fuzz=_fuzz,
    accuracy=Accuracy(_error_scale),
)
