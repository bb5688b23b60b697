"""What the quantized ops share. A code q stands for the real number (q - zero_point) * scale."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    ANY,
    UNKNOWN,
    Array,
    AxisAttr,
    ChoiceAttr,
    DType,
    DTypeRule,
    Input,
    IntAttr,
    Output,
    Recipe,
    Shape,
    TensorMeta,
    always_equal,
    as_dtype,
    fixed_dtype,
    float_info,
    is_float,
    is_integral,
    require,
    require_shape,
    run_op,
)

from ..composed.common import call

BYTES = ("int8", "uint8")
EITHER_BYTE = fixed_dtype(*BYTES)


def any_of(*names: str) -> DTypeRule:
    """`fixed_dtype`, but it imports ml_dtypes only when a call is checked."""
    return DTypeRule(" or ".join(names), lambda key: tuple(map(as_dtype, names)))


def code_range(dtype: DType) -> tuple[float, float]:
    limits = np.iinfo(dtype) if is_integral(dtype) else float_info(dtype)
    return float(limits.min), float(limits.max)


def on_cpu(op: str, /, *inputs: Array, **attrs: Any) -> Array:
    """For the hooks of an Accuracy, which get float64 arrays."""
    return run_op(f"placeops::{op}", *inputs, **attrs, place="cpu")


# Scales by tensor, axis or block


class QuantAxis(AxisAttr):
    """With one scale for all, no axis is meant, and x may have none."""

    def resolve(self, value: int, inputs: Mapping[str, TensorMeta | None]) -> int:
        scale = inputs["scale"]
        return super().resolve(value, inputs) if scale and scale.ndim else 0


GRANULARITY = [
    QuantAxis("quant_axis", "The axis along which the scale varies.", of="x", default=0),
    IntAttr(
        "block_size",
        "Unless 0, so many neighbours along that axis share a scale. The last block may be short.",
        default=0,
        minimum=0,
    ),
]
SCALE_DOC = "The size of a step: a scalar, a vector along quant_axis, or like x with one per block."


def count_blocks(size: int, block_size: int) -> int:
    return UNKNOWN if size == UNKNOWN else (size + block_size - 1) // block_size


def require_scale(name: str, scale: TensorMeta, shape: Shape, axis: int, block_size: int) -> None:
    if block_size:
        require(shape, "a scalar has no blocks; leave out block_size.")
        blocks = (*shape[:axis], count_blocks(shape[axis], block_size), *shape[axis + 1 :])
        require_shape(name, scale, blocks, f"one for each block of {block_size} on axis {axis}")
    elif scale.ndim:
        require_shape(name, scale, (shape[axis],), f"one for each index of axis {axis}, or ()")


def require_zero_point(name: str, zero_point: TensorMeta | None, scale: TensorMeta) -> None:
    if zero_point and zero_point.ndim:
        require_shape(name, zero_point, scale.shape, "that of the scale, or ()")


def require_code_dtype(name: str, zero_point: TensorMeta | None, codes: DType) -> None:
    """Any float will do beside float codes, which the checker widens."""
    if zero_point and not (is_float(codes) and is_float(zero_point.dtype)):
        require(
            zero_point.dtype == codes,
            f"{name} must have the dtype of the codes, {codes}, got {zero_point.dtype}.",
        )


def per_element(scale: Tensor, shape: Shape, quant_axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, in a form that broadcasts to the shape of the codes."""
    if not (block_size and scale.ndim):
        return scale.reshape(*scale.shape, *[1] * (len(shape) - quant_axis - 1) * scale.ndim)
    before, blocks, after = shape[:quant_axis], scale.shape[quant_axis], shape[quant_axis + 1 :]
    if always_equal(blocks, 1):
        return scale
    outer, inner = math.prod(before) * blocks, math.prod(after)
    scale = scale.reshape(outer, 1, inner).broadcast_to((outer, block_size, inner))
    whole = scale.reshape(*before, blocks * block_size, *after)
    return whole[(*[slice(None)] * quant_axis, slice(shape[quant_axis]))]


def repeated(scale: Array, shape: Shape, quant_axis: int, block_size: int) -> Array:
    """`per_element` for a NumPy array. An absent zero point is 0."""
    if scale is None or not scale.ndim:
        return 0 if scale is None else scale
    if block_size:
        whole = scale.repeat(min(block_size, shape[quant_axis]), quant_axis)
        return whole[tuple(map(slice, shape))]
    return scale.reshape(-1, *[1] * (len(shape) - quant_axis - 1))


def is_power_of_two(scale: Array) -> Array:
    """Scaling by one is exact, so a tie is then the same tie for every sound kernel."""
    return np.abs(np.frexp(scale)[0]) == 0.5


# Requantization

_WIDE = ("float32", "float64")
REQUANTIZATION = [
    Input(
        "scale",
        "That of the sums, which is the product of the operands' scales: a scalar, or one for "
        "each output channel.",
        dtype=fixed_dtype(*_WIDE),
    ),
    Input("out_scale", "A scalar, in the dtype of scale.", dtype=fixed_dtype(*_WIDE)),
    Input("out_zero_point", "A scalar. It gives out its dtype.", dtype=EITHER_BYTE),
    Input(
        "bias",
        "One for each output channel. In int32 it is added to the sums, and in the dtype of scale "
        "to their real values.",
        optional=True,
        dtype=fixed_dtype("int32", *_WIDE),
    ),
]
ACTIVATION = ChoiceAttr(
    "activation", "Applied to the real values.", choices=["identity", "relu"], default="identity"
)
REQUANTIZED = Output("out", "In the shape of the sums, and the dtype of out_zero_point.", dtype=ANY)


def infer_requantized(shape: Shape, axis: int, *inputs: Any) -> TensorMeta:
    scale, out_scale, out_zero_point, bias = inputs
    require_scale("scale", scale, shape, axis % len(shape), 0)
    require_shape("out_scale", out_scale, (), "a scalar")
    require_shape("out_zero_point", out_zero_point, (), "a scalar")
    require(
        out_scale.dtype == scale.dtype and (not bias or bias.dtype in (scale.dtype, "int32")),
        f"scale is {scale.dtype}, so out_scale and a float bias must be too.",
    )
    if bias:
        require_shape("bias", bias, (shape[axis],), "one for each output channel")
    return TensorMeta(shape, out_zero_point.dtype)


def requantize(sums: Tensor, axis: int, *inputs: Any, activation: str) -> Tensor:
    scale, out_scale, out_zero_point, bias = inputs
    axis, real = axis % sums.ndim, call("dequantize_linear", sums, scale, quant_axis=axis)
    if bias is not None:  # in floats, where it cannot wrap around
        bias = call("dequantize_linear", bias, scale) if is_integral(bias.dtype) else bias
        real = real + per_element(bias, sums.shape, axis, 0)
    real = real.maximum(0) if activation == "relu" else real
    return call("quantize_linear", real, out_scale, out_zero_point, dtype=out_zero_point.dtype)


def requantized_interval(call: SimpleNamespace, error: float, sums: Array, axis: int) -> Any:
    """The codes of the real values, when each of their terms is off by `error` of itself."""
    is_whole = call.bias is None or is_integral(call.bias.dtype)
    scale, bias = (repeated(x, sums.shape, axis % sums.ndim, 0) for x in (call.scale, call.bias))
    product, bias = sums * scale, bias * scale if is_whole else bias
    terms = np.abs(product) + np.abs(bias)
    is_exact = is_whole & is_power_of_two(scale) & is_power_of_two(call.out_scale)
    is_exact = is_exact & (terms < 2**24 * np.abs(scale))
    slack = error * ~is_exact * (terms + np.abs(call.out_zero_point * call.out_scale))
    least, dtype = 0 if call.activation == "relu" else -np.inf, call.out_zero_point.dtype
    ends = (np.maximum(product + bias + each, least) for each in (-slack, slack))
    return [
        on_cpu("quantize_linear", x, call.out_scale, call.out_zero_point, dtype=dtype) for x in ends
    ]


# Cases


def codes(*shape: int) -> Recipe:
    """Codes from the whole range of the dtype, or from that of int8 for a float."""

    def recipe(rng: Any, dtype: DType) -> Array:
        low, high = code_range(dtype) if is_integral(dtype) else (-128, 127)
        return rng.integers(int(low), int(high) + 1, shape)

    return recipe


def from_middle(offset: Any) -> Recipe:
    """Codes that are so far from the middle of the dtype's range."""
    return lambda rng, dtype: np.add(offset, 128 * (dtype == np.uint8))


def fixed_codes(dtype: str, *shape: int) -> Array:
    """Scattered codes in a dtype of their own, which a recipe cannot choose."""
    return (np.arange(np.prod(shape, dtype=int)) ** 2 * 37 + 201).astype(dtype).reshape(shape)


CHANNEL_SCALES = [1, 3, 11, 29, 101, 307, 997]
"""Three decades, so that some channel does not saturate, however long the checker makes the sums."""
