"""Scatters that assign or reduce, from the one primitive that adds."""

import itertools
import math
import operator
from typing import Any

import numpy as np

from placeops.program import Tensor
from placeops.registry import (
    INT_DTYPES,
    UNKNOWN,
    AxisAttr,
    BoolAttr,
    ChoiceAttr,
    Input,
    InvalidArgumentError,
    Output,
    Shape,
    TensorMeta,
    broadcast_shapes,
    compute_dtype,
    fixed_dtype,
    is_inexact,
    is_symbolic,
    require,
    run_op,
    shapes_agree,
)

from ..casekit import empty, hard, invalid, normal, ordinary
from ..common.shorthand import define
from ..primitives.common import NUMBERS, arange
from ..primitives.indexing import concat, scatter_rule
from .common import call
from .manipulation import flat_indices

_COMBINE = {"mul": operator.mul, "amax": Tensor.maximum, "amin": Tensor.minimum}


def _is_last_write(targets: Tensor, rows: int) -> Tensor:
    """Marks each target that no later one repeats.

    The last position is found digit by digit, from the highest. Digit d weighs base^d, which is
    more than all lower digits can add up to: a row's total thus shows whether a rival has a higher.
    """
    count = most = targets.shape[0]
    if is_symbolic(count):  # a few bounds, so that one Program serves many sizes
        most = next(bound for bound in (2**11 - 1, 2**20 - 1, 2**31 - 1) if count <= bound)
    bits = most.bit_length() + 1  # one more, for the rounding of the sum
    base, radix = 2.0**bits, 240 // bits  # the weights span float32's exponents
    table = targets.constant((2.0**-120 * base ** np.arange(radix)).astype(np.float32))
    rounds = next(k for k in itertools.count(1) if radix**k >= most)
    position = arange(targets, 0, count, dtype="int32")
    is_running = targets.constant(np.array(True))
    for k in reversed(range(rounds)):
        weights = table.take(position // radix**k % radix, 0).where(is_running, 0)
        is_running = scatter_rule((rows,), targets, weights, 0).take(targets, 0) < weights * base
    return is_running


def _running(targets: Tensor, updates: Tensor, reduce: str) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the updates by target and scans each run. The mask marks the runs' ends."""
    targets, order = run_op("placeops::argsort", targets)
    updates, keys, step = updates.take(order, 0), _column(targets, updates), 1
    while step < targets.shape[0]:
        own = updates[step:]
        earlier = updates[:-step].where(keys[:-step] == keys[step:], 1 if reduce == "mul" else own)
        updates, step = concat([updates[:step], _COMBINE[reduce](earlier, own)], 0), 2 * step
    return targets, updates, targets != concat([targets[1:], targets.full(-1, (1,))], 0)


def _column(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(vector.shape[0], *[1] * (like.ndim - 1))


def _mean(x: Tensor, targets: Tensor, updates: Tensor, terms: Tensor) -> Tensor:
    """A sum may overflow where the mean does not, so the terms are divided first."""
    count = terms.astype(x.dtype)
    own = count.take(targets, 0)
    if is_inexact(x.dtype):  # which rounds more often, so only where it is needed
        plain = call("scatter_add", x, targets, updates) / count
        careful = call("scatter_add", x / count, targets, updates / own)
        return plain.where(abs(plain) < math.inf, careful)
    rest = call(
        "scatter_add", (x % count).astype("int64"), targets, (updates % own).astype("int64")
    )
    whole = call("scatter_add", x // count, targets, updates // own)
    return whole + (rest // terms.astype("int64")).astype(x.dtype)


def scatter_rows(
    x: Tensor, targets: Tensor, updates: Tensor, reduce: str = "assign", include_self: bool = True
) -> Tensor:
    """x, with updates[i] put into the row targets[i], by one of put_along_axis's reductions."""
    if not targets.shape[0]:
        return x
    require(targets.shape[0] < 2**31, "a scatter takes fewer than 2^31 indices.")
    dtype, rows = x.dtype, x.shape[0]
    if reduce != "assign":
        wide = compute_dtype(dtype) if is_inexact(dtype) or dtype.name in INT_DTYPES else "int32"
        x, updates = x.astype(wide), updates.astype(wide)
    number = arange(x, 1, targets.shape[0] + 1, dtype="int32")
    if reduce in ("add", "mean"):
        hits = _column(scatter_rule((rows,), targets, number.full(1), 0), x)
        x = x if include_self else x.where(hits == 0, 0)
        if reduce == "mean":
            return _mean(x, targets, updates, (hits + int(include_self)).maximum(1)).astype(dtype)
        return call("scatter_add", x, targets, updates).astype(dtype)
    if reduce == "assign":
        is_last = _is_last_write(targets, rows)
    else:
        targets, updates, is_last = _running(targets, updates, reduce)
    # The numbers are scattered and the values gathered, so the values keep their bits.
    source = scatter_rule((rows,), targets, number.where(is_last, 0), 0)
    new, is_hit = updates.take((source - 1).maximum(0), 0), _column(source > 0, x)
    if include_self and reduce != "assign":
        new = _COMBINE[reduce](x, new.where(is_hit, 1))
    return new.where(is_hit, x).astype(dtype)


def _infer(
    arr: TensorMeta, indices: TensorMeta, values: TensorMeta, *, axis: int, **_: Any
) -> Shape:
    pairs = enumerate(zip(indices.shape, arr.shape, strict=False))
    if arr.ndim != indices.ndim or any(k != axis and m != UNKNOWN and n > m for k, (n, m) in pairs):
        raise InvalidArgumentError(
            f"indices {indices.shape} must have the rank of arr {arr.shape}, "
            f"and be no larger on any axis but {axis}."
        )
    if not shapes_agree(broadcast_shapes(values.shape, indices.shape), indices.shape):
        raise InvalidArgumentError(
            f"values {values.shape} must broadcast to indices {indices.shape}."
        )
    return arr.shape


def put_along_axis(
    arr: Tensor, indices: Tensor, values: Tensor, *, axis: int, reduce: str, include_self: bool
) -> Tensor:
    """The composite. It takes any dtype."""
    _infer(arr.meta, indices.meta, values.meta, axis=axis)
    targets = flat_indices(arr.shape, indices, axis, indices.shape).reshape(indices.size)
    updates = values.broadcast_to(indices.shape).reshape(indices.size)
    return scatter_rows(arr.reshape(arr.size), targets, updates, reduce, include_self).reshape(
        arr.shape
    )


_REPEATS = [[2, 0, 2], [1, 1, 1]]

# fmt: off
NAMES = (
    define(
        "put_along_axis",
        "arr, with values put at the indices along an axis. Of several that are assigned to one element, the last wins. An index out of range is an error.",
        put_along_axis,
        inputs=[
            Input("arr", "The values to start from; it is not changed."),
            Input("indices", "Positions along the axis, from 0. It has the rank of arr, and is no larger on the other axes.", dtype=fixed_dtype("int64", "int32"), domain=lambda call: range(call.arr.shape[call.axis])),
            Input("values", "It broadcasts to the shape of indices."),
        ],
        attrs=[
            AxisAttr("axis", "The axis that is indexed.", of="arr"),
            ChoiceAttr("reduce", "How the values for one element combine. The mean of integers is rounded down.", choices=("assign", "add", "mean", *_COMBINE), synonyms={"multiply": "mul"}, default="assign"),
            BoolAttr("include_self", "The element of arr is a term too.", default=True),
        ],
        outputs=[Output("out", "Like arr.")],
        dtypes=NUMBERS, widen=False, infer_shape=_infer,
        cases=[
            ordinary("assign", arr=normal(2, 4), indices=_REPEATS, values=normal(2, 3), axis=1),
            ordinary("add", arr=normal(5, 4), indices=_REPEATS, values=normal(), axis=0, reduce="add", include_self=False),
            hard("amax", arr=normal(3), indices=[2, 2], values=normal(2), axis=0, reduce="amax").only("float32"),
            empty("no_indices", arr=normal(1, 3), indices=[[]], values=normal(), axis=1),
            invalid("index_in_next_row", "out of range", arr=normal(2, 3), indices=[[3], [0]], values=normal(), axis=1),
            invalid("too_wide", "no larger", arr=normal(3, 2), indices=_REPEATS, values=normal(), axis=0),
        ],
    ),
)
# fmt: on
