"""The dtypes that the NPU only moves, compares and casts, and its widening products."""

import math

import ml_dtypes
import numpy as np
import pytest

from placeops import InvalidArgumentError, npu, run_op, to_numpy, to_place
from placeops.registry import FLOAT8_DTYPES, STORAGE_DTYPES, as_dtype, get_backend

pytestmark = pytest.mark.places("npu")


def on_npu(op, *inputs, **attrs):
    return to_numpy(run_op(op, *inputs, place="npu", variant="default", **attrs))


def every_code(dtype):
    size = as_dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(as_dtype(dtype))


def assert_same(got, expected):
    """Any NaN equals any other, and the two zeros differ."""
    assert got.dtype == expected.dtype
    if got.dtype.kind not in "iub":
        got, expected = got.astype(np.float32), expected.astype(np.float32)
        np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (got, expected)))
    np.testing.assert_array_equal(got, expected)


def assert_casts(x, dtype):
    target = as_dtype(dtype)
    with np.errstate(all="ignore"):
        if x.dtype.kind in "iub" and target.kind in "iu":
            expected = x.astype(target)
        elif target.kind in "iu":
            low, high = np.iinfo(target).min, np.iinfo(target).max
            values = np.nan_to_num(x.astype(np.float64)).tolist()
            expected = np.array([min(max(int(each), low), high) for each in values], target)
        else:
            expected = x.astype(np.float32).astype(target)
        assert_same(on_npu("cast", x, dtype=dtype), expected)


@pytest.mark.parametrize("source", [*STORAGE_DTYPES, "float16"])
def test_casts_of_every_code(place, source):
    for target in get_backend("npu").dtypes:
        assert_casts(every_code(source), target)


@pytest.mark.parametrize("dtype", FLOAT8_DTYPES)
def test_float8_is_rounded_to_nearest_even(place, dtype):
    values = every_code(dtype)[:128].astype(np.float32)
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])  # the first that it cannot hold
    assert values[-2] == ml_dtypes.finfo(as_dtype(dtype)).max
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    far = np.float32([1e-45, 1e-38, 3e38, math.inf, math.nan])
    x = np.concatenate([points, *(np.nextafter(points, np.float32(to)) for to in (0, 1e9)), far])
    assert_casts(np.append(x, -x), dtype)


@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_casts_from_the_wide_dtypes(place, dtype):
    ends = np.add.outer([0, 2**7, 2**8, 2**15, 2**16, 464, 61440, 2**31], [-1, -0.5, 0, 0.5, 1])
    x = np.append(ends, -ends)
    assert_casts(np.float32([*x, math.inf, -math.inf, math.nan]), dtype)
    for source in ("int32", "int64", "bool"):
        assert_casts(x.astype(np.int64).astype(source), dtype)


@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_movement_keeps_every_code(place, edge, dtype):
    x, ids = every_code(dtype).reshape(16, -1), np.int32([15, 7, 7, 0])
    mask = np.arange(x.shape[1]) % 3 == 0
    for got, expected in [
        (on_npu("transpose", x, perm=(1, 0)), x.T),
        (on_npu("gather", x, ids, axis=1), x[:, ids]),
        (on_npu("concat", [x, x[:, :1]], axis=1), np.hstack([x, x[:, :1]])),
        (on_npu("slice", x, axes=(1,), starts=(-1,), ends=(0,), strides=(-2,)), x[:, :0:-2]),
        (on_npu("where", mask, x, x[::-1]), np.where(mask, x, x[::-1])),
        (on_npu("expand", x, shape=(2, -1, -1)), np.stack([x, x])),
    ]:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_comparisons_of_every_pair(place, dtype):
    x = every_code(dtype)[:: 257 if dtype == "int16" else 1]
    wide = x.astype(np.float32)
    for op in ("equal", "less"):
        assert_same(on_npu(op, x[:, None], x), getattr(np, op)(wide[:, None], wide))


def test_they_have_no_arithmetic(place):
    x = to_place(np.int8([1]), place)
    with pytest.raises(InvalidArgumentError, match=r"(?s)AddV2: .*int8"):
        npu.NpuOpRunner("AddV2", [x, x], [x])


@pytest.mark.parametrize("terms", [1, 257, 140_000])
def test_int8_products_are_exact_and_wrap_around(place, terms):
    rng = np.random.default_rng(terms)
    x, y = (rng.integers(-128, 128, (lines, terms), np.int8) for lines in (7, 17))
    x[0] = y[0] = -128
    x[1] = y[1] = 127
    expected = (x.astype(np.float64) @ y.astype(np.float64).T).astype(np.int64).astype(np.int32)
    assert_same(on_npu("widening_matmul", x, y, transpose_y=True), expected)


def test_only_the_edge_profile_widens_float16(place, edge):
    inputs = [to_place(np.float16(each), place) for each in ([[300, 1]], [[300], [1]])]
    out = npu.empty((1, 1), "float32")
    npu.NpuOpRunner("WideningMatMul", inputs, [out]).run()
    assert to_numpy(out).item() == 90_001
    npu.configure(profile="default")
    with pytest.raises(InvalidArgumentError, match="only int8 in the default profile"):
        npu.NpuOpRunner("WideningMatMul", inputs, [out])
