"""Precision and range, handled once so that each kernel is left with its formula."""

import functools
from collections.abc import Callable
from typing import Any

import cupy as cp

from placeops.registry import Array, Context, compute_dtype, is_complex

from ..runtime.memory import cupy_on


def in_float64(kernel: Callable[..., Any], *, handles_empty: bool = False) -> Callable[..., Any]:
    """Run on the place's device, widen the inputs, and give each output its shape and dtype.

    An empty first input gives zeros, unless the kernel `handles_empty`.
    """

    def widen(x: Array) -> Array:
        return x.astype(compute_dtype(x.dtype)).astype("c16" if is_complex(x.dtype) else "f8")

    def narrow(value: Array, meta: Any) -> Array:
        if value is None:
            return cp.zeros(meta.shape, meta.dtype)
        single = value.astype(compute_dtype(meta.dtype))
        return single.astype(meta.dtype, order="C").reshape(meta.shape)

    @functools.wraps(kernel)
    def run(ctx: Context, /, *inputs: Array, **attrs: Any) -> Any:
        several = isinstance(ctx.outputs, tuple)
        metas = ctx.outputs if several else (ctx.outputs,)
        with cupy_on(ctx.place.index, *inputs):
            values: Any = [None] * len(metas)
            if inputs[0].size or handles_empty:
                result = kernel(*(x if x is None else widen(x) for x in inputs), **attrs)
                values = result if several else (result,)
            outputs = tuple(m and narrow(v, m) for v, m in zip(values, metas, strict=True))
        return outputs if several else outputs[0]

    return run


def scaled_product(*factors: Array, axis: Any = None) -> tuple[Array, Array]:
    """Returns the elementwise product, even one out of range, as (scaled, binary exponent).

    The largest of the scaled values along `axis` is near 1.
    """
    product: Any = 1
    own: Any = 0
    for mantissa, exponent in map(cp.frexp, factors):
        product, own = product * mantissa, own + exponent
    exponent = cp.where(product == 0, -(2**16), own).max(axis, keepdims=axis is not None)
    return cp.ldexp(product, own - exponent), exponent
