"""Elementwise arithmetic, reductions and products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    DTYPES,
    INT_DTYPES,
    SMALL_INT_DTYPES,
    is_complex,
    is_inexact,
    is_integral,
    rounded,
)

from ..lowering import formulas
from ..lowering.common import (
    axis_of,
    in_int32,
    number_or_tensor,
    op,
)
from ..lowering.einsum import einsum
from ..lowering.formulas import in_compute_dtype, widened
from ..lowering.table import Call, Int, Ints
from .encoding import dtype_named
from .entries import entry, one_to_one

one_to_one("add subtract multiply divide floor_divide remainder maximum minimum")
one_to_one("abs sqrt rsqrt square reciprocal sin cos tanh erf sign")
one_to_one("tan sinh cosh asin acos atan atan2 asinh acosh atanh")
one_to_one("equal not_equal less_equal greater_than greater_equal where")
one_to_one("less_than", ours="less")
one_to_one("elementwise_pow", ours="pow")
entry("floor")(lambda x: x.floor() if is_inexact(x.dtype) else x)
entry("ceil")(lambda x: op("ceil", x) if is_inexact(x.dtype) else x)
entry("round", decimals=[0])(lambda x: op("round", x) if is_inexact(x.dtype) else x)
entry("trunc")(lambda x: op("ceil", x).where(x < 0, x.floor()) if is_inexact(x.dtype) else x)
entry("conj")(lambda x: x.conj())
entry("real")(lambda x: x.real)
entry("cast")(
    lambda x, *, dtype: (
        x if x.dtype == (to := dtype_named(dtype)) else formulas.saturating_cast(x, to)
    )
)
entry("add_n")(lambda terms: formulas.add_n(*terms))
entry("logical_not")(lambda x: ~x.astype(bool))
entry("logical_and")(lambda x, y: x.astype(bool) & y.astype(bool))
entry("logical_or")(lambda x, y: x.astype(bool) | y.astype(bool))
entry("logical_xor")(lambda x, y: x.astype(bool) != y.astype(bool))
entry("masked_fill")(lambda x, mask, value: value.astype(x.dtype).where(mask, x))


@entry("bitwise_and bitwise_or bitwise_xor bitwise_not")
def _bitwise(*inputs: Tensor, call: Call) -> Tensor:
    """Paddle saves &, |, ^ and ~ of masks as these too."""
    if inputs[0].dtype == bool:
        return op(call.node.kind.replace("bitwise", "logical"), *inputs)
    return in_int32(op)(call.node.kind, *inputs)


@entry("bitwise_left_shift bitwise_right_shift")
def _shift(x: Tensor, y: Tensor, *, call: Call, is_arithmetic: bool) -> Tensor:
    if x.dtype.itemsize >= 4:
        return op(call.node.kind, x, y, is_arithmetic=is_arithmetic)
    wide = x.astype("int32") if is_arithmetic else x.astype("int32") % 256**x.dtype.itemsize
    return op(call.node.kind, wide, y.astype("int32")).astype(x.dtype)


def _floats(x: Tensor) -> Tensor:
    """Paddle saves a cast before most functions of integers, but its kernels do it for these."""
    return x if is_inexact(x.dtype) else x.astype("float32")


entry("exp")(lambda x: _floats(x).exp())
entry("expm1")(lambda x: op("expm1", _floats(x)))
entry("log")(lambda x: _floats(x).log())
entry("log1p")(lambda x: op("log1p", _floats(x)))
entry("log2")(lambda x: formulas.log(_floats(x), 2))
entry("log10")(lambda x: formulas.log(_floats(x), 10))
entry("isnan")(lambda x: op("isnan", _floats(x)))
entry("isinf")(lambda x: op("isinf", _floats(x)))
entry("isfinite")(lambda x: ~(op("isnan", _floats(x)) | op("isinf", _floats(x))))


def _numbers(x: Tensor) -> Tensor:
    """Widen a dtype that has no arithmetic of its own."""
    return x.astype("int32") if x.dtype.name in ("bool", *SMALL_INT_DTYPES) else x


@entry("pow")
def _pow(x: Tensor, *, y: float) -> Tensor:
    # A number takes the tensor's dtype, and rounding an exponent costs log(x) times its error.
    is_exact = rounded(y, x.dtype).item() == y
    return x**y if is_exact else (widened(x) ** y).astype(x.dtype)


@entry("scale")
def _scale(x: Tensor, factor: Tensor, *, bias: float, bias_after_scale: bool) -> Tensor:
    wide = widened(_numbers(x))
    scale = number_or_tensor(factor, wide)
    if not is_inexact(x.dtype):  # Paddle casts both to x's dtype
        scale, bias = scale if isinstance(scale, Tensor) else int(scale), int(bias)
    elif not isinstance(scale, Tensor) and not is_complex(x.dtype) and math.isfinite(scale + bias):
        return op("scale", x, scale=scale, bias=bias, bias_after_scale=bias_after_scale)
    y: Tensor = wide * scale + bias if bias_after_scale else (wide + bias) * scale
    return y.astype(x.dtype)


@entry("clip")
def _clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    def bound(given: Tensor) -> Any:
        value = number_or_tensor(given, _numbers(x))
        if isinstance(value, Tensor) or is_inexact(x.dtype):
            return value
        # A bound that was left out is saved as a float, which may round past the dtype's range.
        return int(min(max(value, np.iinfo(x.dtype).min), np.iinfo(x.dtype).max))

    return _numbers(x).maximum(bound(low)).minimum(bound(high)).astype(x.dtype)


# Reductions


def _axes(x: Tensor, axis: Sequence[int], reduce_all: bool = False) -> list[int]:
    """In Paddle, no axes means all of them, and a scalar takes 0 or -1."""
    if reduce_all or not axis or not x.ndim:
        return list(range(x.ndim))
    return [axis_of(each, x.ndim) for each in axis]


def _cast_for_sum(x: Tensor, dtype: str) -> Tensor:
    if not dtype.startswith("Undefined"):
        return x.astype(dtype_named(dtype))
    return x.astype("int64") if x.dtype.name in ("bool", "int32") else x


@entry("sum")
def _sum(x: Tensor, axis: Ints, *, dtype: str, keepdim: bool) -> Tensor:
    x = _cast_for_sum(x, dtype)
    terms = x.astype(DTYPES[x.dtype.name].accumulator) if is_integral(x.dtype) else x
    return terms.sum(_axes(x, axis), keepdims=keepdim).astype(x.dtype)


@entry("prod")
def _prod(x: Tensor, axis: Ints, *, keepdim: bool, reduce_all: bool) -> Tensor:
    return op("prod", x, axis=_axes(x, axis, reduce_all), keepdim=keepdim) if x.ndim else x


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if is_inexact(x.dtype):
        return x.mean(axes, keepdims=keepdims)
    # As in Paddle. It is cut to an integer, so a kernel's product with 1 / count would not do.
    total = x.astype("float32").sum(axes, keepdims=keepdims)
    return (total / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)


def _register_reduction(
    kind: str, attribute_kind: str | None, method: Callable[..., Tensor]
) -> None:
    """`kind` takes its axes as an input, and `attribute_kind` takes them as an attribute."""

    @entry(kind)
    def reduce(x: Tensor, axis: Ints, *, keepdim: bool) -> Tensor:
        return method(x, _axes(x, axis), keepdims=keepdim)

    if attribute_kind:
        entry(attribute_kind)(lambda x, *, axis, keepdim: reduce(x, axis, keepdim=keepdim))


_register_reduction("mean", None, _mean)
_register_reduction("max", "amax", in_int32(Tensor.max))
_register_reduction("min", "amin", in_int32(Tensor.min))
entry("mean_all")(lambda x: _mean(x, _axes(x, []), False))
entry("any")(lambda x, *, axis, keepdim: x.astype(bool).max(_axes(x, axis), keepdims=keepdim))
entry("all")(lambda x, *, axis, keepdim: x.astype(bool).min(_axes(x, axis), keepdims=keepdim))


def _register_arg_reduction(name: str) -> None:
    @entry(name, dtype=list(INT_DTYPES))
    def reduce(x: Tensor, axis: Int, *, keepdims: bool, flatten: bool, dtype: str) -> Tensor:
        x = _numbers(x)
        if flatten or not x.ndim:
            flat = op(name, x.reshape(x.size), axis=0)
            return flat.reshape([1] * x.ndim if keepdims else []).astype(dtype)
        return op(name, x, axis=axis, keepdim=keepdims).astype(dtype)


_register_arg_reduction("argmax")
_register_arg_reduction("argmin")


@entry("cumsum")
def _cumsum(x: Tensor, axis: Int, *, flatten: bool, exclusive: bool, reverse: bool) -> Tensor:
    terms = _numbers(x.reshape(x.size) if flatten or not x.ndim else x)
    sums = op("cumsum", terms, axis=axis, exclusive=exclusive, reverse=reverse).astype(x.dtype)
    return sums if flatten else sums.reshape(x.shape)


@entry("logsumexp")
def _logsumexp(x: Tensor, *, axis: list[int], keepdim: bool, reduce_all: bool) -> Tensor:
    return formulas.logsumexp(x, _axes(x, axis, reduce_all), keepdim)


@entry("p_norm", epsilon=None)  # epsilon is only for Paddle's gradient
def _p_norm(x: Tensor, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> Tensor:
    return formulas.norm(x, porder, _axes(x, [axis], asvector), keepdim)


@entry("frobenius_norm")
def _frobenius_norm(x: Tensor, axis: Ints, *, keep_dim: bool, reduce_all: bool) -> Tensor:
    return formulas.norm(x, 2, _axes(x, axis, reduce_all), keep_dim)


# Products

one_to_one("bmm", ours="matmul")
one_to_one("cos_sim")
one_to_one("matmul_with_flatten", "x_num_col_dims y_num_col_dims", ours="mul")
entry("dot")(in_compute_dtype(lambda x, y: (x * y).sum(-1)))
entry("addmm")(lambda input, x, y, *, beta, alpha: formulas.gemm(x, y, input, alpha, beta))
entry("eigvalsh", is_test=None)(lambda x, *, uplo: op("eigvalsh", x, uplo=uplo, is_test=True))


@entry("matmul mv")
def _matmul(
    x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    return formulas.matmul(x, y, transpose_x, transpose_y)


@entry("einsum")
def _einsum(operands: list[Tensor], *, equation: str) -> Tensor:
    return einsum(equation, operands)
