"""The tuned reductions, against NumPy in a wider float, over every set of axes."""

import itertools
import math

import numpy as np
import pytest

from placeops import run_op
from tests.cpu.views import views_of
from tests.support import randn

SHAPES = [(3, 1, 17, 5), (40_003, 3), (2, 70_001), (9, 130, 2, 67), (131, 2, 1100), (2, 4099, 24)]
SHAPES += [(30_001, 4, 2), (44_003, 3), (11_003, 12), (1031, 131), (5, 9001, 3)]


def reduced(op, x, axes):
    return run_op(f"reduce_{op}", x, axes=axes, variant="tuned")


def sets_of_axes(rank):
    return [x for k in range(rank + 1) for x in itertools.combinations(range(rank), k)]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_sums_are_rounded_once_and_maxima_are_exact(shape, count, dtype, threads):
    threads(count)
    x = (randn(*shape) / 64 - 0.125).astype(dtype)
    for axes in sets_of_axes(x.ndim):
        for op in ("sum", "mean"):
            exact = getattr(x, op)(axes, np.float64)
            np.testing.assert_allclose(reduced(op, x, axes), exact, 0.501 * np.finfo(dtype).eps)
        np.testing.assert_array_equal(reduced("max", x, axes), x.max(axes))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_nan_reaches_only_its_own_results(shape, threads):
    threads(3)
    x = randn(*shape)
    for at in (0, x.size // 3, -1):
        x.flat[at] = math.nan
        for op, axes in itertools.product(("sum", "max"), sets_of_axes(x.ndim)):
            assert (np.isnan(reduced(op, x, axes)) == np.isnan(x).any(axes)).all()
        x.flat[at] = 0


def test_a_long_float64_sum_of_equal_terms():
    assert reduced("sum", np.full(2**21, 0.1), (0,)) == pytest.approx(0.1 * 2**21, rel=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mean_whose_sum_overflows(dtype):
    x = np.full((4, 32), np.finfo(dtype).max / 2, dtype)
    for axis in (0, 1):
        np.testing.assert_allclose(reduced("mean", x, (axis,)), x[0, 0], 4 * np.finfo(dtype).eps)


def test_views():
    for x in views_of(randn(5, 21, 37)):
        for axes in sets_of_axes(3):
            np.testing.assert_array_equal(reduced("max", x, axes), x.max(axes))


@pytest.mark.parametrize("shape", [(3, 1, 17, 5), (44_003, 3), (1031, 131), (2, 4099, 24)])
def test_argmax_finds_the_first_of_equals_and_the_first_nan(shape, threads):
    threads(3)
    x = np.round(randn(*shape))
    x.flat[[x.size // 3, x.size // 2, -1]] = math.nan
    for view, axis in itertools.product([x, x[..., ::-1]], range(x.ndim - 1)):
        found = run_op("argmax", view, axis=axis, variant="tuned")
        np.testing.assert_array_equal(found, view.argmax(axis))
