"""Running sums, products and extremes. All but the sum are Hillis–Steele scans."""

import functools
import operator
from collections.abc import Callable, Sequence

from placeops.program import Tensor

from ..lowering.common import axis_of, iota, on_axis, op, tracer_of
from ..lowering.formulas import widened
from ..lowering.table import Call
from .entries import entry
from .movement import along
from .reductions import summable

Tensors = Sequence[Tensor]


def scan(combine: Callable[..., Tensors], parts: Tensors, dim: int) -> tuple[Tensor, ...]:
    """`combine` is associative. It takes the parts of an earlier element, and then of a later."""
    step = 1
    while parts[0].ndim and step < parts[0].shape[dim]:
        earlier, later, done = (
            [along(x, dim, each) for x in parts]
            for each in (slice(-step), slice(step, None), slice(step))
        )
        pairs = zip(done, combine(*earlier, *later), strict=True)
        parts, step = [op("concat", list(each), axis=dim) for each in pairs], 2 * step
    return tuple(parts)


def positions_along(x: Tensor, dim: int) -> Tensor:
    if not x.ndim:
        return iota(tracer_of(x), 1)[0]
    line = iota(tracer_of(x), x.shape[dim])
    return Tensor.broadcast_to(on_axis(line, axis_of(dim, x.ndim), x.ndim), x.shape)


@entry("cumsum", dtype=None)
def _cumsum(x: Tensor, dim: int, *, call: Call) -> Tensor:
    return op("cumsum", summable(x, call), axis=dim) if x.ndim else x


@entry("cumprod", dtype=None)
def _cumprod(x: Tensor, dim: int, *, call: Call) -> Tensors:
    return scan(lambda a, b: [a * b], [widened(summable(x, call))], dim)


@entry("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensors:
    """Each element is a peak and a sum of exp(x - peak), so the result is rounded only once."""

    def combine(a: Tensor, a_sum: Tensor, b: Tensor, b_sum: Tensor) -> Tensors:
        peak = a.maximum(b)
        a, b = ((each - peak).where(each != peak, 0).exp() for each in (a, b))
        return peak, a * a_sum + b * b_sum

    peak, total = scan(combine, [x := widened(x), x.full(1)], dim)
    return (peak + total.log(),)


def _extremes(wins: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensors:
    """The later of equal elements wins, and so does NaN."""

    def combine(a: Tensor, a_at: Tensor, b: Tensor, b_at: Tensor) -> Tensors:
        is_later = wins(b, a) | (b != b)
        return b.where(is_later, a), b_at.where(is_later, a_at)

    return scan(combine, [x, positions_along(x, dim)], dim)


entry("cummax")(functools.partial(_extremes, operator.ge))
entry("cummin")(functools.partial(_extremes, operator.le))
