"""Paddle's reductions, in which no axis means all, and running sums."""

import math
import operator
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    FLOAT_DTYPES,
    Accuracy,
    Array,
    AxisAttr,
    BoolAttr,
    FloatAttr,
    Gradient,
    Shape,
    Split,
    TensorMeta,
    Trait,
    is_inexact,
    require,
)

from ..casekit import (
    empty,
    hard,
    invalid,
    normal,
    ordinary,
    ragged,
    sum_error_scale,
    sum_growth,
    uniform,
)
from ..common.shorthand import define
from ..primitives.common import EXACT, NUMBERS, NUMBERS_OR_MASKS, along
from ..primitives.indexing import concat
from ..primitives.reductions import ARG_REDUCTION, REDUCED, infer_shape
from .common import Axes, call


class _AxesOrAll(Axes):
    def resolve(self, value: Shape | None, inputs: Mapping[str, TensorMeta | None]) -> Any:
        x = inputs[self.of]
        return super().resolve(value, inputs) if value or x is None else tuple(range(x.ndim))


def _split(x: TensorMeta, *, axis: Shape, keepdim: bool, sums: bool = False) -> Split:
    labels = [None if k in axis else k for k in range(x.ndim)]
    out = [each for each in labels if keepdim or each is not None]
    return Split({"x": range(x.ndim) if sums else labels, "out": out}, sums=["out"] * sums)


def _count(shape: Shape, axis: Shape) -> int:
    return math.prod(shape[k] for k in axis)


def _kept(reduced: Tensor, shape: Shape, axis: Shape) -> Tensor:
    return reduced.reshape([1 if k in axis else size for k, size in enumerate(shape)])


def _sum_scale(call: SimpleNamespace) -> Array:
    return sum_error_scale(call.x, call.axis, keepdims=call.keepdim)


def _extremum_rule(x: Tensor, out: Tensor, out_grad: Tensor, axis: Shape, keepdim: bool) -> Tensor:
    """The gradient of max or min. reduce_max's serves both: it finds the elements equal to out."""
    return call("reduce_max_grad", x, out, out_grad, axes=axis, keep_dims=keepdim)


def _scan(
    x: Tensor,
    combine: Callable[[Tensor, Tensor], Tensor],
    identity: int,
    axis: int,
    *,
    exclusive: bool,
    reverse: bool,
) -> Tensor:
    """Hillis and Steele's scan, in log2(n) steps: each doubles the run that an element covers."""
    length, order = x.shape[axis], -1 if reverse else 1
    if not x.size:
        return x

    def part(x: Tensor, start: int, stop: int) -> Tensor:
        return x[
            along(axis, length - stop, length - start) if reverse else along(axis, start, stop)
        ]

    if exclusive:
        first = x.full(identity, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = concat([first, part(x, 0, length - 1)][::order], axis)
    for step in (2**k for k in range((length - 1).bit_length())):
        rest = combine(part(x, 0, length - step), part(x, step, length))
        x = concat([part(x, 0, step), rest][::order], axis)
    return x


def _cumsum_scale(call: SimpleNamespace, terms: Array, *, reverse: bool) -> Array:
    order = along(call.axis, None, None, -1 if reverse else 1)
    growth = sum_growth(terms[order], call.axis)
    # A sum passes through every earlier one, and rounds there.
    peaks = np.maximum.accumulate(np.abs(np.cumsum(terms[order], call.axis)), call.axis)
    return (np.cumsum(np.abs(terms[order]), call.axis) + growth * peaks)[order]


def _factors_first(x: Tensor, axis: Shape) -> tuple[Tensor, list[int]]:
    """x as [factors, products], and the permutation that led there."""
    others = [k for k in range(x.ndim) if k not in axis]
    perm = [*axis, *others]
    return x.transpose(perm).reshape(_count(x.shape, axis), _count(x.shape, tuple(others))), perm


def _prod(x: Tensor, *, axis: Shape, keepdim: bool) -> Tensor:
    x = _factors_first(x, axis)[0]
    while half := len(x) // 2:
        x = concat([x[:half] * x[half : 2 * half], x[2 * half :]], 0)
    return x if len(x) else x.full(1, x.shape[1:])


def _prod_rule(x: Tensor, out_grad: Tensor, axis: Shape) -> Tensor:
    """The gradient by prefix and suffix products, since out / x fails at a zero."""
    factors, perm = _factors_first(x, axis)
    before, after = (
        _scan(factors, operator.mul, 1, 0, exclusive=True, reverse=each) for each in (False, True)
    )
    others = (before * after).reshape([x.shape[k] for k in perm])
    return others.transpose(np.argsort(perm).tolist()) * _kept(out_grad, x.shape, axis)


def _scaled_root(x: Tensor, order: float, axis: Shape) -> tuple[Tensor, Tensor]:
    """The root of x / scale, and that scale. Powers above 1 leave the range before their root."""
    scale = (abs(x).max if order > 0 else abs(x).min)(axis, keepdims=True).detach()
    scale = scale.where((scale > 0) & (scale < math.inf), 1) if abs(order) >= 1 else x.constant(1)
    total = ((x / scale) ** order).sum(axis, keepdims=True)
    total = total.constant(0).where(total == 0, total)
    return total.sqrt() if order == 2 else total ** (1 / order), scale


def _root_rule(x: Tensor, out_grad: Tensor, order: float, axis: Shape) -> Tensor:
    """out_grad (x / out)^(order - 1). The chain rule would form out_grad * scale on the way."""
    root, scale = _scaled_root(x, order, axis)
    share = (x / scale / root.where(root != 0, 1)).where(root != 0, 1)
    slope = share if order == 2 else share ** (order - 1)
    return slope * _kept(out_grad, x.shape, axis).where(root != 0, 0)


def _infer_root(x: TensorMeta, *, order: float, axis: Shape, keepdim: bool) -> Shape:
    require(order, "order must not be 0.")
    return infer_shape(x, axes=axis, keep_dims=keepdim)


def _argmin(x: Tensor, **attrs: Any) -> Tensor:
    return call("argmax", -x if is_inexact(x.dtype) else -1 - x, **attrs)  # -x could overflow


def _split_cumsum(x: TensorMeta, *, axis: int, **_: Any) -> Split:
    return Split(
        dict.fromkeys(["x", "out"], tuple(None if k == axis else k for k in range(x.ndim)))
    )


_NOT_FINITE = [[1, math.nan, 2], [-math.inf, 3, -math.inf], [2, 1, math.inf]]
_ATTRS = [
    _AxesOrAll("axis", "By default, all.", of="x", default=()),
    BoolAttr("keepdim", "Keep the axes, with size 1.", default=False),
]
_CASES = [
    ordinary("last_axis", x=normal(4, 16), axis=-1),
    ragged("apart", x=normal(3, 2, 5), axis=(2, 0), keepdim=True),
    ragged("everything", x=normal(3, 3)),
    hard("ties_and_zeros", x=[[0, 1, 1], [0, 0, 1]], axis=1),
    hard("not_finite", x=_NOT_FINITE, axis=1).only(*FLOAT_DTYPES),
    empty("no_terms", x=normal(2, 0), axis=1),
    invalid("axis", "names axis 2", x=normal(2, 3), axis=2),
]
_REDUCTION = {
    "attrs": _ATTRS,
    "outputs": [REDUCED],
    "infer_shape": lambda x, axis, keepdim: infer_shape(x, axes=axis, keep_dims=keepdim),
    "split": _split,
    "traits": Trait.REDUCTION | Trait.ALONG_AXES,
    "cases": _CASES,
}

# fmt: off
NAMES = (
    define(
        "sum", "The sum, in x's dtype; 0 of nothing.",
        lambda x, axis, keepdim: x.sum(axis, keepdims=keepdim),
        lambda x_shape, out_grad, axis: _kept(out_grad, x_shape, axis),
        like=_REDUCTION, dtypes=NUMBERS, widen=False, split=lambda x, **attrs: _split(x, **attrs, sums=True),
        accuracy=Accuracy(lambda call: {"out": _sum_scale(call)}),
    ),
    define(
        "mean", "The mean; NaN of nothing.",
        lambda x, axis, keepdim: x.mean(axis, keepdims=keepdim),
        lambda x_shape, out_grad, axis: _kept(out_grad, x_shape, axis) / max(_count(x_shape, axis), 1),
        like=_REDUCTION, accuracy=Accuracy(lambda call: {"out": _sum_scale(call) / max(_count(call.x.shape, call.axis), 1)}),
    ),
    define(
        "max", "The maximum, or NaN if there is one; of nothing, the dtype's lowest value.",
        lambda x, axis, keepdim: x.max(axis, keepdims=keepdim),
        _extremum_rule,
        like=_REDUCTION, dtypes=NUMBERS_OR_MASKS, widen=False, accuracy=EXACT,
    ),
    define(
        "min", "The minimum, or NaN if there is one; of nothing, the dtype's highest value.",
        lambda x, axis, keepdim: x.min(axis, keepdims=keepdim),
        _extremum_rule,
        like=_REDUCTION, dtypes=NUMBERS_OR_MASKS, widen=False, accuracy=EXACT,
    ),
    define("prod", "The product; 1 of nothing.", _prod, _prod_rule, like=_REDUCTION, dtypes=NUMBERS),
    define(
        "root_of_powers", "(sum of x^order)^(1 / order), with a gradient of 0 where that is 0. Of abs(x), it is the p-norm.",
        lambda x, order, axis, keepdim: operator.mul(*_scaled_root(x, order, axis)),
        _root_rule,
        like=_REDUCTION, attrs=[FloatAttr("order", "The power; not 0.", default=2), *_ATTRS],
        infer_shape=_infer_root, split=lambda x, order, **attrs: _split(x, **attrs),
        cases=[  # a negative x has no real result for most orders
            ordinary("last_axis", x=uniform(4, 16, low=0.5, high=2), axis=-1),
            ragged("cubes_apart", x=uniform(3, 2, 5, low=0.5, high=2), order=3, axis=(2, 0), keepdim=True),
            hard("signs_and_zeros", x=[[3, -4, 0], [0, 0, 0]], axis=1),
            hard("not_finite", x=_NOT_FINITE, axis=1),
            empty("no_terms", x=normal(2, 0), axis=1),
            invalid("order", "not be 0", x=normal(2), order=0),
        ],
    ),
    define(
        "argmin", "The position of the first NaN, or else of the first minimum.",
        _argmin,
        like=ARG_REDUCTION, widen=False,
        cases=[
            ragged("middle_axis", x=normal(3, 37, 5), axis=1, keepdim=True, dtype="int32"),
            hard("ties", x=[[3, 1], [1, 2]]),
            hard("nan", x=[-math.inf, math.nan, 1, math.nan]).only(*FLOAT_DTYPES),
            hard("lowest_integer", x=[0, -(2**31)]).only("int32"),
            invalid("no_terms", "no elements", x=normal(2, 0), axis=1),
        ],
    ),
    define(
        "cumsum", "The running sum along an axis, in x's dtype.",
        lambda x, **attrs: _scan(x, operator.add, 0, **attrs),
        gradient=Gradient(
            rule=lambda out_grad, axis, exclusive, reverse: call("cumsum", out_grad, axis=axis, exclusive=exclusive, reverse=not reverse),
            accuracy=Accuracy(lambda call: {"x_grad": _cumsum_scale(call, call.out_grad, reverse=not call.reverse)}),
        ),
        attrs=[
            AxisAttr("axis", "The axis along which the sum runs.", of="x", default=-1),
            BoolAttr("exclusive", "Leave each element out of its own sum.", default=False),
            BoolAttr("reverse", "Sum from the end.", default=False),
        ],
        dtypes=NUMBERS, infer_shape=lambda x, **_: x.shape, split=_split_cumsum, traits=Trait.ALONG_AXES,
        accuracy=Accuracy(lambda call: {"out": _cumsum_scale(call, call.x, reverse=call.reverse)}),
        cases=[
            ordinary("last_axis", x=uniform(4, 8, high=9)),
            ragged("backwards", x=normal(2, 5, 3), axis=1, exclusive=True, reverse=True),
            hard("not_finite", x=_NOT_FINITE, exclusive=True).only(*FLOAT_DTYPES),
            empty("no_terms", x=normal(2, 0), exclusive=True),
        ],
    ),
)
# fmt: on
