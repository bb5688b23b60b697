"""Elementwise arithmetic, reductions and products."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import is_inexact

from ..einsum import einsum
from .encoding import dtype_named
from .entries import Int, Ints, axis_of, entry, number_or_tensor, op, same

same("add subtract multiply divide floor_divide remainder maximum minimum")
same("abs sqrt rsqrt square reciprocal exp log sin cos tanh erf sign isnan isinf")
same("equal not_equal less_equal greater_than greater_equal where")
same("less_than", ours="less")
same("elementwise_pow", ours="pow")
entry("pow")(lambda x, *, y: x**y)
entry("floor")(lambda x: x.floor() if is_inexact(x.dtype) else x)
entry("ceil")(lambda x: op("ceil", x) if is_inexact(x.dtype) else x)
entry("round", decimals=[0])(lambda x: op("round", x) if is_inexact(x.dtype) else x)
entry("trunc")(lambda x: op("ceil", x).where(x < 0, x.floor()) if is_inexact(x.dtype) else x)
entry("isfinite")(lambda x: ~(op("isnan", x) | op("isinf", x)))
entry("tan")(lambda x: x.sin() / x.cos())
entry("cosh")(lambda x: (x.exp() + (-x).exp()) / 2)
entry("sinh")(lambda x: x.tanh() * (x.exp() + (-x).exp()) / 2)
entry("log2")(lambda x: x.log() / math.log(2))
entry("log10")(lambda x: x.log() / math.log(10))
entry("conj")(lambda x: x.conj())
entry("real")(lambda x: x.real)
entry("cast")(lambda x, *, dtype: x.astype(dtype_named(dtype)))
entry("add_n")(lambda terms: functools.reduce(operator.add, terms))
entry("logical_not")(lambda x: ~x.astype(bool))
entry("logical_and")(lambda x, y: x.astype(bool) & y.astype(bool))
entry("logical_or")(lambda x, y: x.astype(bool) | y.astype(bool))
entry("logical_xor")(lambda x, y: x.astype(bool) != y.astype(bool))
# Paddle saves ~, &, | and ^ as these. They refuse anything but bool.
entry("bitwise_not")(lambda x: ~x)
entry("bitwise_and")(lambda x, y: x & y)
entry("bitwise_or")(lambda x, y: x | y)
entry("bitwise_xor")(lambda x, y: ~x != ~y)
entry("masked_fill")(lambda x, mask, value: value.astype(x.dtype).where(mask, x))


@entry("expm1")
def _expm1(x: Tensor) -> Tensor:
    return (x / 2).tanh() * (x.exp() + 1)  # with no cancellation near 0


@entry("log1p")
def _log1p(x: Tensor) -> Tensor:
    # The ratio makes up for the rounding of 1 + x.
    u = 1 + x
    return x.where((u == 1) | (u == math.inf), u.log() * (x / (u - 1)))


@entry("scale")
def _scale(x: Tensor, factor: Tensor, *, bias: float, bias_after_scale: bool) -> Any:
    scale = number_or_tensor(factor, x)
    if not is_inexact(x.dtype):  # Paddle casts both to x's dtype
        scale, bias = scale if isinstance(scale, Tensor) else int(scale), int(bias)
    elif not isinstance(scale, Tensor) and x.dtype.kind != "c" and math.isfinite(scale + bias):
        return op("scale", x, scale=scale, bias=bias, bias_after_scale=bias_after_scale)
    return x * scale + bias if bias_after_scale else (x + bias) * scale


@entry("clip")
def _clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    def bound(given: Tensor) -> Any:
        value = number_or_tensor(given, x)
        if isinstance(value, Tensor) or is_inexact(x.dtype):
            return value
        # A bound that was left out is saved as a float, which may round past the dtype's range.
        return int(min(max(value, np.iinfo(x.dtype).min), np.iinfo(x.dtype).max))

    return x.maximum(bound(low)).minimum(bound(high))


# Reductions


def _axes(x: Tensor, axis: list[int], reduce_all: bool = False) -> list[int]:
    """In Paddle, no axes means all of them, and a scalar takes 0 or -1."""
    if reduce_all or not axis or not x.ndim:
        return list(range(x.ndim))
    return [axis_of(each, x.ndim) for each in axis]


def _accumulating(x: Tensor, dtype: str) -> Tensor:
    if not dtype.startswith("Undefined"):
        return x.astype(dtype_named(dtype))
    return x if is_inexact(x.dtype) else x.astype("int64")


@entry("sum")
def _sum(x: Tensor, axis: Ints, *, dtype: str, keepdim: bool) -> Any:
    return _accumulating(x, dtype).sum(_axes(x, axis), keepdims=keepdim)


@entry("prod")
def _prod(x: Tensor, axis: Ints, *, keepdim: bool, reduce_all: bool) -> Tensor:
    return op("prod", x, axis=_axes(x, axis, reduce_all), keepdim=keepdim) if x.ndim else x


def _reduction(kind: str, with_attribute: str | None, method: Callable[..., Tensor]) -> None:
    @entry(kind)
    def reduce(x: Tensor, axis: Ints, *, keepdim: bool) -> Tensor:
        return method(x, _axes(x, axis), keepdims=keepdim)

    if with_attribute:
        entry(with_attribute)(lambda x, *, axis, keepdim: reduce(x, axis, keepdim=keepdim))


_reduction("mean", None, Tensor.mean)
_reduction("max", "amax", Tensor.max)
_reduction("min", "amin", Tensor.min)
entry("any")(lambda x, *, axis, keepdim: x.astype(bool).max(_axes(x, axis), keepdims=keepdim))
entry("all")(lambda x, *, axis, keepdim: x.astype(bool).min(_axes(x, axis), keepdims=keepdim))


def _extreme(name: str) -> None:
    @entry(name, dtype=["int32", "int64"])
    def position(x: Tensor, axis: Int, *, keepdims: bool, flatten: bool, dtype: str) -> Tensor:
        if flatten or not x.ndim:
            flat = op(name, x.reshape(x.size), axis=0)
            return flat.reshape([1] * x.ndim if keepdims else []).astype(dtype)
        return op(name, x, axis=axis, keepdim=keepdims).astype(dtype)


_extreme("argmax")
_extreme("argmin")


@entry("cumsum")
def _cumsum(x: Tensor, axis: Int, *, flatten: bool, exclusive: bool, reverse: bool) -> Tensor:
    x = x.reshape(x.size) if flatten else x
    return op("cumsum", x, axis=axis, exclusive=exclusive, reverse=reverse)


@entry("logsumexp")
def _logsumexp(x: Tensor, *, axis: list[int], keepdim: bool, reduce_all: bool) -> Any:
    axes = _axes(x, axis, reduce_all)
    top = x.max(axes, keepdims=True)
    top = top.where(~op("isinf", top), 0)
    total = (x - top).exp().sum(axes, keepdims=keepdim)
    return total.log() + top.reshape(total.shape)


def _norm(x: Tensor, order: float, axes: list[int], keepdim: bool) -> Any:
    if math.isinf(order):
        return (x.abs().max if order > 0 else x.abs().min)(axes, keepdims=keepdim)
    if order == 0:
        return (x != 0).astype(x.dtype).sum(axes, keepdims=keepdim)
    total = (x.abs() if order == 1 else x.abs() ** order).sum(axes, keepdims=keepdim)
    return total if order == 1 else total.sqrt() if order == 2 else total ** (1 / order)


@entry("p_norm", epsilon=None)  # which is for the gradient
def _p_norm(x: Tensor, *, porder: float, axis: int, keepdim: bool, asvector: bool) -> Any:
    return _norm(x, porder, _axes(x, [axis], asvector), keepdim)


@entry("frobenius_norm")
def _frobenius_norm(x: Tensor, axis: Ints, *, keep_dim: bool, reduce_all: bool) -> Any:
    return _norm(x, 2, _axes(x, axis, reduce_all), keep_dim)


# Products

same("bmm", ours="matmul")
same("matmul_with_flatten", "x_num_col_dims y_num_col_dims", ours="mul")
entry("dot")(lambda x, y: (x * y).sum(-1))
entry("addmm")(lambda input, x, y, *, beta, alpha: beta * input + alpha * (x @ y))
entry("eigvalsh", is_test=None)(lambda x, *, uplo: op("eigvalsh", x, uplo=uplo, is_test=True))


@entry("matmul")
def _matmul(x: Tensor, y: Tensor, *, transpose_x: bool, transpose_y: bool) -> Tensor:
    if min(x.ndim, y.ndim) > 1:
        return x.matmul(y, transpose_x=transpose_x, transpose_y=transpose_y)
    # A vector is never transposed.
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y)


@entry("einsum")
def _einsum(operands: list[Tensor], *, equation: str) -> Tensor:
    return einsum(equation, operands)
