"""Quantizers, integer products and products with packed weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from placeops.opdefs.common.quantization import count_blocks
from placeops.program import Tensor
from placeops.program.tensor import with_vectors
from placeops.registry import Shape, require

from .common import constant, op, tracer_of
from .convolution import conv
from .windows import Windows

INT4_RANGES = {"int4": (-8, 7), "uint4": (0, 15)}


def int4_tensor(packed: Tensor, shape: Shape, dtype: str) -> Tensor:
    """4-bit codes in bytes. They are packed by rows, or else all in one."""
    size = shape[-1] if packed.ndim == len(shape) else math.prod(shape)
    return op("unpack_int4", packed, size=size, dtype=dtype.replace("4", "8")).reshape(shape)


def code_type(x: Tensor) -> str:
    """A tensor's dtype, or that of 4 bits which it stands for."""
    is_narrow = tracer_of(x).op_behind_views(x) == "unpack_int4"
    return x.dtype.name.replace("8", "4") if is_narrow else x.dtype.name


def _scalar_if_one(x: Tensor | None) -> Any:
    return x.reshape(()) if x is not None and x.size == 1 else x


def _granularity(scale: Tensor, zero_point: Tensor | None, axis: int, block_size: int) -> Any:
    scale, zero_point = map(_scalar_if_one, (scale, zero_point))
    attrs = {"quant_axis": axis, "block_size": block_size if scale.ndim else 0}
    return {"scale": scale, "zero_point": zero_point, **attrs}


def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    dtype: str,
    axis: int = 0,
    block_size: int = 0,
    bounds: Sequence[int | None] = (None, None),
) -> Tensor:
    """Codes of 4 bits are held in 8."""
    if dtype in INT4_RANGES:
        dtype, bounds = dtype.replace("4", "8"), INT4_RANGES[dtype]
    if x.dtype != scale.dtype or x.dtype == "int32":
        x, scale = x.astype("float32"), scale.astype("float32")
    given = _granularity(scale, zero_point, axis, block_size)
    return op("quantize_linear", x, **given, dtype=dtype, qmin=bounds[0], qmax=bounds[1])


def dequantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = 0, block_size: int = 0
) -> Tensor:
    return op("dequantize_linear", x, **_granularity(scale, zero_point, axis, block_size))


def as_int8(codes: Tensor) -> Tensor:
    """Constant codes that a file holds in floats, in int8 if they fit."""
    known = tracer_of(codes).known(codes)
    fits = known is not None and np.array_equal(known, np.clip(np.rint(known), -128, 127))
    return codes.astype("int8") if fits else codes


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 codes for the range of x, widened to hold 0; and their scale and zero point."""
    low, high = x.min().minimum(0), x.max().maximum(0)
    scale = ((high - low) / 255).where(high != low, 1)
    zero_point = quantize(-low, scale, None, "uint8")
    return quantize(x, scale, zero_point, "uint8"), scale, zero_point


def _by_row(x: Tensor | None) -> Any:
    return x[:, None] if (x := _scalar_if_one(x)) is not None and x.ndim == 1 else x


def _matmul(name: str, x: Tensor, y: Tensor, x_zero: Any, y_zero: Any, *others: Any) -> Tensor:
    zeros = _by_row(x_zero), _scalar_if_one(y_zero)
    return with_vectors(lambda rows, columns: op(name, rows, columns, *zeros, *others), x, y)


def matmul_integer(
    x: Tensor, y: Tensor, x_zero_point: Tensor | None = None, y_zero_point: Tensor | None = None
) -> Tensor:
    """A zero point that is a vector has one for each row of x, or column of y."""
    return _matmul("matmul_integer", x, y, x_zero_point, y_zero_point)


def quantized_matmul(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    out_scale: Tensor,
    out_zero_point: Tensor,
) -> Tensor:
    x_scale, y_scale, out_scale = (each.astype("float32") for each in (x_scale, y_scale, out_scale))
    operands, scale = (x, y, x_zero_point, y_zero_point), _by_row(x_scale) * _scalar_if_one(y_scale)
    out = _by_row(out_scale), _by_row(out_zero_point)
    if scale.ndim <= 1:
        return _matmul("quantized_matmul", *operands, scale, *out)
    require(min(x.ndim, y.ndim) > 1, "a product with a vector takes no scale for each row.")
    real = matmul_integer(*operands).astype("float32") * scale
    return quantize(real, out_scale, out_zero_point, out_zero_point.dtype.name)


def conv_integer(
    x: Tensor, w: Tensor, zero_points: Sequence[Any], windows: Windows, groups: int, *others: Any
) -> Tensor:
    """With the `others` that quantized_conv2d takes, the sums are requantized."""
    x_zero, w_zero = map(_scalar_if_one, zero_points)
    name = "quantized_conv2d" if others else "conv2d_integer"

    def conv2d(x: Tensor, w: Tensor, **attrs: Any) -> Tensor:
        return op(name, x, w, x_zero, w_zero, *others, **attrs)

    return conv(x, w, windows, groups, conv2d, 0 if x_zero is None else x_zero)


def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    out_scale: Tensor,
    out_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    windows: Windows,
    groups: int,
) -> Tensor:
    require(x_scale.size == 1, f"the input must have one scale, got shape {x_scale.shape}.")
    others = map(_scalar_if_one, (x_scale.reshape(()) * w_scale, out_scale, out_zero_point))
    return conv_integer(x, w, (x_zero_point, w_zero_point), windows, groups, *others, bias)


def unsigned_zero_point(given: Tensor | None, scale: Tensor, bits: int) -> Tensor:
    """One for each scale, if they are packed as the codes are; by default, the middle code."""
    if given is None:
        return constant(tracer_of(scale), 2 ** (bits - 1), "uint8")
    if bits == 8 or given.dtype != "uint8":
        return given.reshape(scale.shape)
    rows = given.reshape(*scale.shape[:-1], count_blocks(scale.shape[-1], 2))
    return op("unpack_int4", rows, size=scale.shape[-1], dtype="uint8")


def packed_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    bits: int,
    block_size: int,
) -> Tensor:
    """The weight has this shape, [N, K], and its rows are stored in whole blocks."""
    (rows, terms), per_byte = shape, 8 // bits
    require(x.shape[-1:] == (terms,), f"the input {x.shape} must have {terms} terms to a row.")
    require(block_size > 0, f"block_size must be positive, got {block_size}.")
    scale = scale.reshape(rows, blocks := count_blocks(terms, block_size))
    weight = weight.reshape(rows, blocks * block_size // per_byte)
    operands = x, weight[:, : count_blocks(terms, per_byte)], bias, scale
    attrs = {"weight_dtype": f"uint{bits}", "group_size": block_size}
    return op(
        "weight_only_linear", *operands, unsigned_zero_point(zero_point, scale, bits), **attrs
    )
