"""Reductions, scans and matrix products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import is_inexact, require

from .common import OPERATORS, Call, Flag, Ints, along, axes_of, axis_of, op, operator, widened
from .elementwise import divide


def _count(x: Tensor, axes: list[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return x.sum(axes, keepdims=keep) if axes else x


def _mean(call: Call, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if is_inexact(x.dtype):
        return x.mean(axes, keepdims=keep) if axes else x
    return divide(call, _sum(x, axes, keep), x.constant(_count(x, axes)))


def _extreme(x: Tensor, axes: list[int], keep: bool, *, largest: bool) -> Tensor:
    """Of no elements, it is the far end of the dtype."""
    if _count(x, axes):
        return (x.max if largest else x.min)(axes, keepdims=keep) if axes else x
    ends: Any = (-math.inf, math.inf) if is_inexact(x.dtype) else (False, True)
    ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind == "i" else ends
    shape = [1 if k in axes else n for k, n in enumerate(x.shape) if keep or k not in axes]
    return x.constant(ends[not largest]).broadcast_to(tuple(shape))


def _log_sum_exp(call: Call, x: Tensor, axes: list[int], keep: bool) -> Tensor:
    peak = _extreme(x, axes, True, largest=True)
    peak = peak.where(abs(peak) < math.inf, 0)
    total = _sum((x - peak).exp(), axes, keep)
    return total.log() + peak.reshape(total.shape)


def _reduction(reduce: Callable[..., Tensor], *, widen: bool = False) -> Callable[..., Tensor]:
    def convert(
        call: Call,
        x: Tensor,
        axes: Ints = None,
        *,
        keepdims: Flag = 1,
        noop_with_empty_axes: Flag = 0,
    ) -> Tensor:
        chosen = axes_of(call.ints(axes) or range(0 if noop_with_empty_axes else x.ndim), x.ndim)
        return reduce(call, widened(x) if widen else x, chosen, bool(keepdims)).astype(x.dtype)

    return convert


OPERATORS.update(
    ReduceSum=_reduction(lambda call, *how: _sum(*how)),
    ReduceMean=_reduction(_mean),
    ReduceMax=_reduction(lambda call, *how: _extreme(*how, largest=True)),
    ReduceMin=_reduction(lambda call, *how: _extreme(*how, largest=False)),
    ReduceProd=_reduction(
        lambda call, x, axes, keep: op("prod", x, axis=axes, keepdim=keep) if axes else x
    ),
    ReduceL1=_reduction(lambda call, x, *how: _sum(abs(x), *how)),
    ReduceL2=_reduction(lambda call, x, *how: _sum(x * x, *how).sqrt(), widen=True),
    ReduceSumSquare=_reduction(lambda call, x, *how: _sum(x * x, *how), widen=True),
    ReduceLogSum=_reduction(lambda call, *how: _sum(*how).log(), widen=True),
    ReduceLogSumExp=_reduction(_log_sum_exp, widen=True),
    MatMul=lambda call, x, y: x @ y,
)


@operator("ArgMax", "ArgMin")
def arg_extreme(
    call: Call, x: Tensor, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
) -> Any:
    axis = axis_of(axis, x.ndim)
    x = x[along(axis, slice(None, None, -1))] if select_last_index else x
    found = op(call.node.kind.lower(), x, axis=axis, keepdim=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


@operator("CumSum")
def cumsum(call: Call, x: Tensor, axis: Tensor, *, exclusive: Flag = 0, reverse: Flag = 0) -> Any:
    return op("cumsum", x, axis=call.number(axis), exclusive=bool(exclusive), reverse=bool(reverse))


@operator("Gemm")
def gemm(
    call: Call,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transa: Flag = 0,
    transb: Flag = 0,
) -> Tensor:
    require(a.ndim and b.ndim == 2, f"A and B cannot have the shapes {a.shape} and {b.shape}.")
    rows = a[None] if a.ndim == 1 else a
    y = rows.matmul(b, transpose_x=bool(transa) and a.ndim > 1, transpose_y=bool(transb))
    y = y[0] if a.ndim == 1 else y
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    total = y + (c if beta == 1 else c * beta)
    require(total.shape == y.shape, f"C {c.shape} does not broadcast to {y.shape}.")
    return total
