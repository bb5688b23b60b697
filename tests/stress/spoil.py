"""Changes one thing in a valid call. The result may still be valid; the op's schema decides."""

import math
import sys
from dataclasses import replace

import numpy as np

from placeops.opdefs.casekit import one_of
from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    BoolAttr,
    ChoiceAttr,
    FloatAttr,
    IntAttr,
    IntListAttr,
    as_dtype,
)

_DTYPES = (*FLOAT_DTYPES, *COMPLEX_DTYPES, "bool", "int8", "int32", "int64", "uint64")
_DTYPES += ("longdouble", "U3", "datetime64[s]", "V2")
_ODD_INTEGERS = (2**40, 2**62, 2**63 - 1, 2**63, 2**64, 10**400, -(2**31), -(2**63))
_ODD_INTEGERS += (np.int8(-128), np.uint8(255))
_ODD_FLOATS = (0, -0.0, -1, 5e-324, 1e-40, 1e-30, math.inf, -math.inf, math.nan, 10**400)
_ODD_FLOATS += (1e30, 1e39, 1e308, np.float16(0.5))
_NEVER_ALLOWED = ("?", b"1", 1j, {}, {1: 2}, [[1]], [1.5], [None], np.ones((2, 2)), ..., len)
_END_OF_RANGE = {"power_iters": 5}
"""With a large eps, more rounds shrink u and v out of the range that docs/ops.md gives."""


def _with_input(sample, name, value):
    return replace(sample, inputs={**sample.inputs, name: value})


def _pick_input(sample, rng):
    name = one_of(rng, *sample.inputs)
    return name, sample.inputs[name]


def _resized(array, shape):
    return np.resize(array, shape) if array.size else np.ones(shape, array.dtype)


def wrong_rank(sample, rng):
    name, array = _pick_input(sample, rng)
    shape = array.shape
    shapes = [(), shape[1:], shape[:-1], (array.size,), (1, *shape), (*shape, 1), (2, *shape)]
    return _with_input(sample, name, _resized(array, one_of(rng, *shapes))), name


def many_axes(sample, rng):
    """Axes of size 1 in every input that has the highest rank, which often leaves a call valid."""
    highest = max(array.ndim for array in sample.inputs.values())
    at, ones = rng.integers(highest + 1), (1,) * (one_of(rng, 9, 31, 32, 33, 64) - highest)
    inputs = {
        name: x.reshape(x.shape[:at] + ones + x.shape[at:]) if x.ndim == highest else x
        for name, x in sample.inputs.items()
    }
    return replace(sample, inputs=inputs), sample.op.key


def wrong_size(sample, rng):
    name, array = _pick_input(sample, rng)
    shape = list(array.shape or [1])
    axis = rng.integers(len(shape))
    shape[axis] = one_of(rng, 0, 1, shape[axis] + 1, abs(shape[axis] - 1), 2 * shape[axis])
    return _with_input(sample, name, _resized(array, shape)), name


def wrong_dtype(sample, rng):
    name, array = _pick_input(sample, rng)
    dtype = as_dtype(one_of(rng, *_DTYPES))
    if dtype.kind in "UMV":
        return _with_input(sample, name, np.zeros(array.shape, dtype)), name
    with np.errstate(all="ignore"):
        return _with_input(sample, name, np.array(array.real.astype(float), dtype)), name


def missing_input(sample, rng):
    name, _ = _pick_input(sample, rng)
    return sample.without([name]), name


def wild_index(sample, rng):
    """Integer inputs are indices, and a kernel that trusts one reads wild memory."""
    for name, array in sample.inputs.items():
        if array.dtype.kind == "i" and array.size:
            limits, array = np.iinfo(array.dtype), array.copy()
            wild = (
                -1,
                min(int(array.max()) + 1, limits.max),
                limits.min,
                limits.max,
                limits.max // 2 + 1,
            )
            array.flat[rng.integers(array.size)] = one_of(rng, *wild)
            return _with_input(sample, name, array), name
    return wrong_size(sample, rng)


def _extreme(attr, values, rng):
    """One that is in the op's range, or that the schema must refuse."""
    end = _END_OF_RANGE.get(attr.name, math.inf)
    most = getattr(attr, "maximum", None) or (
        2**63 - 1 if isinstance(attr, IntAttr) else sys.float_info.max
    )
    while True:
        value = one_of(rng, *values)
        if not end < (value.item() if isinstance(value, np.generic) else value) <= most:
            return value


def _integer(attr, rng):
    return _extreme(attr, _ODD_INTEGERS, rng) if rng.random() < 0.4 else int(rng.integers(-4, 6))


def _value_of(attr, rank, rng):
    if isinstance(attr, IntAttr):
        return _integer(attr, rng)
    if isinstance(attr, FloatAttr):
        return _extreme(attr, _ODD_FLOATS, rng)
    if isinstance(attr, BoolAttr):
        return one_of(rng, True, False, np.True_, 1)
    if isinstance(attr, ChoiceAttr):
        return one_of(rng, str, str.lower, str.upper, "{} ".format)(one_of(rng, *attr.spellings))
    if isinstance(attr, IntListAttr):
        axes = rng.permutation(rank)[: one_of(rng, rank, rng.integers(rank + 1))].tolist()
        if rng.random() < 0.3:
            axes.insert(rng.integers(len(axes) + 1), _integer(attr, rng))
        return one_of(rng, list, tuple)(axes)
    # An op's own kind of attribute, such as a resize's scale, so none of these is large.
    return one_of(rng, 0, -1, 2, 0.75, math.nan, [], [2], [1.5, 0.5], (2, 0), [1, 2, 3])


def other_attribute(sample, rng):
    if not sample.op.attrs:
        return wrong_rank(sample, rng)
    attr = one_of(rng, *sample.op.attrs)
    value = _value_of(attr, _pick_input(sample, rng)[1].ndim, rng)
    return replace(sample, attrs={**sample.attrs, attr.name: value}), attr.name


def attribute_type(sample, rng):
    name = one_of(rng, *(attr.name for attr in sample.op.attrs), "no_such_attribute")
    return replace(sample, attrs={**sample.attrs, name: one_of(rng, *_NEVER_ALLOWED)}), name


def masked(sample, rng):
    name, array = _pick_input(sample, rng)
    hidden = np.ma.masked_array(array, one_of(rng, np.ma.nomask, rng.random(array.shape) < 0.5))
    return _with_input(sample, name, one_of(rng, hidden, hidden, [hidden], np.ma.masked)), name


def of_objects(sample, rng):
    name, array = _pick_input(sample, rng)
    return _with_input(sample, name, array.astype(object)), name


def ragged(sample, rng):
    name, array = _pick_input(sample, rng)
    rows = [np.ones(2, array.dtype), np.ones(3, array.dtype)]
    looped = [1.0]
    looped.append(looped)
    forms = (rows, np.array(rows, object), [row.tolist() for row in rows], [1, [2]], looped)
    return _with_input(sample, name, one_of(rng, *forms)), name


MAY_STAY_VALID = (wrong_rank, many_axes, wrong_size, wrong_dtype, missing_input, wild_index)
MAY_STAY_VALID += (other_attribute,) * 4
MUST_BE_REFUSED = (attribute_type, masked, of_objects, ragged)
