"""One CPU tensor above 2^31 elements, where a 32-bit index would wrap. It takes about 9 GiB."""

import numpy as np

import placeops
from placeops import run_op
from placeops.testing import Sample, assert_matches

ROWS, COLUMNS = 2**18 + 64, 2**13
_PERIOD = 251
"""Rows repeat with a period that divides no power of two, so a wrapped index finds other values."""
_WINDOWS = (slice(0, 4), slice(2**17 - 2, 2**17 + 2), slice(2**18 - 2, 2**18 + 2), slice(-4, None))


def _tensor():
    pattern = np.random.default_rng(0).standard_normal((_PERIOD, COLUMNS)).astype(np.float16)
    x = np.empty((ROWS, COLUMNS), np.float16)
    for start in range(0, ROWS, _PERIOD):
        x[start : start + _PERIOD] = pattern[: ROWS - start]
    return x, pattern


def _by_rows(op, *inputs, **attrs):
    """For an op whose rows are independent: judge those at each end, and at 2^30 and 2^31."""
    outputs = placeops.get_op(op).unpack(run_op(op, *inputs, **attrs, variant="default"))
    for rows in _WINDOWS:
        parts = [x[rows] if x is not None and len(x) == ROWS else x for x in inputs]
        found = {name: x[rows] for name, x in outputs.items() if x is not None}
        assert_matches(Sample.of(op, *parts, **attrs), found)
    print(f"  {op}{attrs or ''} is right", flush=True)
    return {name: x for name, x in outputs.items() if x is not None and x.size < 2**31}


def _as_one_group(x, pattern):
    """A single sum over all of it. The moments follow from how often each row occurs."""
    counts = np.bincount(np.arange(ROWS) % _PERIOD)
    wide = pattern.astype(np.float64)
    mean = np.average(wide.mean(1), weights=counts)
    variance = np.average(((wide - mean) ** 2).mean(1), weights=counts)
    result = run_op("group_norm", x.reshape(1, 1, -1), groups=1, epsilon=0, variant="default")
    # Two values with those moments, so that the comparison sets the limits.
    twin = (mean + np.sqrt(variance) * np.array([[[-1, 1]]])).astype(np.float32)
    moments = {"mean": result.mean, "variance": result.variance}
    assert_matches(Sample.of("group_norm", twin, groups=1), moments)
    for rows in _WINDOWS:
        exact = (x[rows].astype(np.float64) - mean) / np.sqrt(variance)
        np.testing.assert_array_max_ulp(result.y.reshape(x.shape)[rows], np.float16(exact))
    print("  group_norm of one group is right", flush=True)


def run_huge():
    x, pattern = _tensor()
    assert x.size > 2**31
    print(f"float16 {list(x.shape)}, {x.size:,} elements", flush=True)
    images = x.reshape(ROWS, 32, -1)
    for attrs in ({"groups": 2}, {"groups": 2, "data_layout": "NHWC"}):
        saved = _by_rows("group_norm", images, **attrs).values()
        _by_rows("group_norm_grad", images, None, None, *saved, images, **attrs)
    _as_one_group(x, pattern)
    _by_rows("cos_sim", x, pattern[:1])
    _by_rows("layer_norm_grad", x, None, None, *_by_rows("layer_norm", x).values(), x)
    _by_rows("rms_norm_grad", x, None, *_by_rows("rms_norm", x).values(), x)
    for op, attrs in (("softmax", {}), ("softmax", {"axis": 1}), ("gelu", {}), ("silu", {})):
        _by_rows(op, images, **attrs)
        _by_rows(f"{op}_grad", images, images, **attrs)
    np.testing.assert_array_equal(run_op("embedding", [ROWS - 1], x), x[-1:])
    print("  embedding is right")
