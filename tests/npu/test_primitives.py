"""The primitives against NumPy, on each engine, where the ops' own cases do not reach."""

import math

import numpy as np
import pytest

from placeops import InvalidArgumentError, npu, run_op, to_numpy
from tests.support import checked, randn

pytestmark = pytest.mark.places("npu")

INTEGERS = ["int32", "int64"]


def on_npu(op, *inputs, **attrs):
    return to_numpy(run_op(op, *inputs, place="npu", variant="default", **attrs))


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def integers(dtype, *shape):
    """From the whole range, so that nothing survives a trip through floats."""
    rng = np.random.default_rng(shape)
    if dtype == "bool":
        return rng.random(shape) < 0.01
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    "op", ["add", "subtract", "multiply", "floor_divide", "remainder", "minimum", "less", "pow"]
)
def test_integer_arithmetic(place, op, dtype):
    x = np.append(integers(dtype, 2100), np.array([np.iinfo(dtype).min, -1, 0], dtype))
    y = np.array([0, 1, 7, 63, np.iinfo(dtype).max, *([] if op == "pow" else [-1, -7])], dtype)
    with np.errstate(all="ignore"):
        assert_same(on_npu(op, x, y[:, None]), getattr(np, op)(x, y[:, None]))


@pytest.mark.parametrize("op", ["floor_divide", "remainder"])
def test_floored_division_of_floats_is_numpy_s_to_the_bit(place, op):
    special = [0, -0.0, 0.1, 1, -1, 6, 1e-40, 3e38, math.inf, -math.inf, math.nan]
    x = np.float32([*special, *randn(50) * 100, *randn(20) * 1e9])
    with np.errstate(all="ignore"):
        got, expected = on_npu(op, x[:, None], x), getattr(np, op)(x[:, None], x)
    assert_same(got, expected)
    assert_same(*(np.signbit(each[expected == 0]) for each in (got, expected)))


@pytest.mark.parametrize("op", ["sin", "cos", "log"])
def test_a_lane_is_not_spoiled_by_its_neighbours(place, op):
    x = np.float32([1e-3, 1e30, 0.5, math.inf, 3, 1e7, math.nan, 100, 1e-40, 0, 2e9] * 3)
    checked(op, np.append(x[[0, 2, 8] * 5], np.float32([1e6, *x])), place=place)


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2)])
def test_integer_reductions_of_several_levels(place, dtype, axes):
    x = integers(dtype, 70, 2, 1100)
    assert_same(on_npu("reduce_max", x, axes=axes), x.max(axes))
    if dtype != "bool":
        assert_same(on_npu("reduce_sum", x, axes=axes), x.sum(axes, dtype))
        lowest = np.full(2, np.iinfo(dtype).min, dtype)
        assert_same(on_npu("reduce_max", x[:0], axes=(0, 2)), lowest)


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool"])
def test_movement_keeps_every_bit(place, dtype):
    x, ids = integers(dtype, 3, 2, 2100), np.int32([1, 1, 0])
    assert_same(on_npu("transpose", x, perm=(2, 0, 1)), x.transpose(2, 0, 1))
    assert_same(on_npu("gather", x, ids, axis=1), x[:, ids])
    assert_same(on_npu("concat", [x, x[..., :1], x], axis=2), np.dstack([x, x[..., :1], x]))
    bounds = {"starts": (1, -2), "ends": (2, 0), "strides": (2**62, -1)}
    assert_same(on_npu("slice", x, axes=(0, 2), **bounds), x[1:2, :, -2:0:-1])


def test_casts_saturate_and_round_once(place):
    x = np.float32([2**31 - 128, 2**31, -(2**31), -(2**32), -1.9, math.nan])
    top = 2**31 - 1
    assert on_npu("cast", x, dtype="int32").tolist() == [top - 127, top, ~top, ~top, -1, 0]
    near_ties = np.int64([[1], [-1]]) * (2**60 + 2**36 + np.int64([-1, 0, 1]))
    nearest = np.float32([[1], [-1]]) * np.float32([2**60, 2**60, 2**60 + 2**37])
    assert_same(on_npu("cast", near_ties, dtype="float32"), nearest)
    halves = on_npu("cast", np.int32([2049, 2051, 65519, 65520]), dtype="float16")
    assert halves.tolist() == [2048, 2052, 65504, math.inf]


@pytest.mark.parametrize("size", [1, 37])
def test_full_like_rounds_once(place, size):
    filled = on_npu("full_like", np.zeros(size, np.float16), value=2 + 2**-10 + 2**-35)
    assert filled.tolist() == [2.001953125] * size


def test_argmax_takes_the_first_of_equal_zeros(place):
    assert on_npu("argmax", np.float32([[-1, -0.0, 0], [-3, -2, -2]]), axis=1).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_scatter_add_sums_in_float32_and_in_order(place, dtype):
    table, updates = randn(30_000, 19, dtype=dtype), randn(20_000, 19, dtype=dtype)
    ids = np.random.default_rng(0).zipf(1.5, 20_000) % 30_000
    expected = table.astype(np.float32)
    np.add.at(expected, ids, updates.astype(np.float32))
    assert_same(on_npu("scatter_add", table, ids, updates), expected.astype(dtype))


@pytest.mark.parametrize("index", [-1, 3, 2**32])
def test_scatter_add_names_a_bad_index(place, index):
    with pytest.raises(InvalidArgumentError, match=f"scatter_add: index {index} is out of range"):
        on_npu("scatter_add", randn(3, 2), np.int64([0, index]), randn(2, 2))


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((5000, 1, 512), (512, 512)),
        ((128, 128), (500, 128, 1)),
        ((40, 1, 7, 256), (40, 256, 3)),
        ((1, 100_000), (100_000, 1)),
    ],
    ids=["shared_y", "shared_x", "both_broadcast", "thin"],
)
def test_matmul_s_scratch_is_no_larger_than_its_operands(place, x_shape, y_shape):
    x, y = (np.sign(randn(*shape)) for shape in (x_shape, y_shape))
    expected = np.einsum("...ik,...kj->...ij", x, y, optimize=True)
    before = npu.memory_info()
    needed = 2 * (x.nbytes + y.nbytes) + expected.nbytes
    npu.configure(capacity=before.in_use + needed * 9 // 8)  # blocks are rounded up
    try:
        assert_same(on_npu("matmul", x, y), expected)
    finally:
        npu.configure(capacity=before.capacity)
