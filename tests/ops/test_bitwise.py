"""The bitwise ops against Python's integers."""

import operator

import numpy as np
import pytest

from placeops import run_op


def values(dtype):
    ends, rng = np.iinfo(dtype), np.random.default_rng(0)
    return np.array([ends.min, ends.max, -1, 0, 1, *rng.integers(ends.min, ends.max, 20)], dtype)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_logic(dtype):
    x, y = values(dtype)[:, None], values(dtype)
    for name, formula in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        np.testing.assert_array_equal(run_op(f"bitwise_{name}", x, y), formula(x, y), strict=True)
    np.testing.assert_array_equal(run_op("bitwise_and", x, y, variant="composite"), x & y)
    np.testing.assert_array_equal(run_op("bitwise_not", x), ~x, strict=True)


@pytest.mark.parametrize("width", [32, 64])
def test_shifts(width):
    x, y = values(f"int{width}")[:, None], np.arange(-2, width + 3, dtype=f"int{width}")
    whole, count = x.astype(object), np.where(y < 0, width, y).astype(object)
    for op, is_arithmetic, exact in [
        ("bitwise_left_shift", True, whole << count),
        ("bitwise_right_shift", True, whole >> count),
        ("bitwise_right_shift", False, whole % 2**width >> count),
    ]:
        found = run_op(op, x, y, is_arithmetic=is_arithmetic)
        np.testing.assert_array_equal(found.view(f"uint{width}").astype(object), exact % 2**width)
