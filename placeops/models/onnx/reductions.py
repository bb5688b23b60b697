"""Reductions, scans and matrix products."""

import math
from collections.abc import Callable

from placeops.program import Tensor
from placeops.registry import SMALL_INT_DTYPES, is_inexact, require

from ..lowering import formulas
from ..lowering.common import (
    axes_of,
    axis_of,
    op,
)
from ..lowering.formulas import in_compute_dtype, logsumexp, norm, through_floats
from ..lowering.table import Call, Flag, Int, Ints
from .entries import entry


def _sum(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return x.sum(axes, keepdims=keepdims) if axes else x


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if is_inexact(x.dtype):
        return x.mean(axes, keepdims=keepdims) if axes else x
    # Quotients and remainders are summed apart, since the plain sum may overflow.
    count, wide = math.prod(x.shape[axis] for axis in axes), x.astype("int64")
    rest = _sum(wide % count, axes, keepdims)
    floor = _sum(wide // count, axes, keepdims) + rest // count
    return (floor + 1).where((floor < 0) & (rest % count != 0), floor).astype(x.dtype)


@in_compute_dtype
def _log_sum(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    total = _sum(x, axes, keepdims)
    fits = total < math.inf  # if not, its logarithm may still
    total = total.where(fits, _sum(x * 2.0**-64, axes, keepdims))
    return total.log() + total.constant(0).where(fits, 64 * math.log(2))


def _prod(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return op("prod", x, axis=axes, keepdim=keepdims) if axes else x  # prod reads [] as all axes


def _extreme(method: Callable[..., Tensor]) -> Callable[[Tensor, list[int], bool], Tensor]:
    """Small integers go through float32, whose infinity for no elements is cast to their end."""

    def reduce(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
        wide = x.astype("float32") if x.dtype.name in SMALL_INT_DTYPES else x
        return method(wide, axes, keepdims=keepdims).astype(x.dtype)

    return reduce


def _reduction(kind: str, reduce: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @entry(kind)
    def convert(
        x: Tensor, axes: Ints = (), *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
    ) -> Tensor:
        chosen = axes_of(axes or range(0 if noop_with_empty_axes else x.ndim), x.ndim)
        return reduce(x, chosen, bool(keepdims))


_reduction("ReduceSum", _sum)
_reduction("ReduceMean", _mean)
_reduction("ReduceProd", _prod)
_reduction("ReduceMax", _extreme(Tensor.max))
_reduction("ReduceMin", _extreme(Tensor.min))
_reduction("ReduceL1", lambda x, axes, keep: norm(x, 1, axes, keep))
_reduction("ReduceL2", through_floats(lambda x, axes, keep: norm(x, 2, axes, keep)))
_reduction("ReduceSumSquare", in_compute_dtype(lambda x, axes, keep: _sum(x * x, axes, keep)))
_reduction("ReduceLogSum", through_floats(_log_sum))
_reduction("ReduceLogSumExp", through_floats(logsumexp))
entry("MatMul")(lambda x, y: formulas.matmul(x, y))


@entry("ArgMax ArgMin")
def arg_reduce(
    x: Tensor, *, call: Call, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
) -> Tensor:
    axis = axis_of(axis, x.ndim)
    x = x.astype("int32") if x.dtype.name in SMALL_INT_DTYPES else x
    x = op("flip", x, axis=[axis]) if select_last_index else x
    found = op(call.node.kind.lower(), x, axis=axis, keepdim=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


@entry("CumSum")
def cumsum(x: Tensor, axis: Int, *, exclusive: Flag = 0, reverse: Flag = 0) -> Tensor:
    return op("cumsum", x, axis=axis, exclusive=bool(exclusive), reverse=bool(reverse))


@entry("Gemm")
def gemm(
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
    return formulas.gemm(a, b, c, alpha, beta, bool(transa), bool(transb))
