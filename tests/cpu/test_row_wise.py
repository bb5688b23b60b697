"""The tuned row-wise kernels: every way to cut their work, and the accuracy of their functions."""

import math
from decimal import Decimal

import numpy as np
import pytest

from placeops import run_op
from tests.support import FLOATS, both_ways, checked, randn


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("rows", "length"), [(1, 200_003), (3, 70_001), (65, 9001), (1543, 131), (9001, 16)]
)
def test_rows_cut_over_threads(threads, count, rows, length):
    threads(count)
    both_ways("cpu", "layer_norm", [(rows, length), (length,), (length,)], "float32")
    both_ways("cpu", "rms_norm", [(rows, length), (length,)], "float32")
    both_ways("cpu", "softmax", [(rows, length)], "float32")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 50, 2501), (700, 33, 5), (3, 9, 1030)])
def test_columns_cut_over_threads(threads, dtype, shape):
    threads(3)
    both_ways("cpu", "softmax", [shape], dtype, axis=1)


@pytest.mark.parametrize("op", ["gelu", "silu"])
def test_elements_cut_over_threads(threads, op):
    threads(3)
    both_ways("cpu", op, [(100_003,)], "float32")


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -87), ("float64", -708)])
def test_the_exponential_is_within_a_unit_in_the_last_place(dtype, lowest):
    # Far below the peak the sum is exactly 1, so the output is the exponential itself.
    x = np.linspace(lowest, -60, 100_001).astype(dtype)
    out = run_op("softmax", np.append(x, x.dtype.type(0)))[:-1]
    np.testing.assert_array_max_ulp(out, np.array(list(map(math.exp, x.tolist())), dtype), 1)


def normal_distribution(x):
    """erfc magnifies the rounding of its argument, so that is made up for to first order."""
    z = -x / math.sqrt(2)
    lost = float(Decimal(-x) / Decimal(2).sqrt() - Decimal(z))
    return math.erfc(z) / 2 - lost * math.exp(-z * z) / math.sqrt(math.pi)


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -12), ("float64", -37)])
def test_the_negative_tail_keeps_its_relative_accuracy(dtype, lowest):
    """Rounding x² / 2 alone costs x² / 4 epsilons. (1 + erf) / 2 is all error by x = -6."""
    x = np.linspace(lowest, -1e-3, 100_001).astype(dtype)
    eps, wide = np.finfo(dtype).eps, x.astype(np.float64)
    gelu = wide * np.array(list(map(normal_distribution, wide.tolist())))
    assert np.all(np.abs(run_op("gelu", x) / gelu - 1) <= (5 + wide * wide / 4) * eps)
    assert np.all(np.abs(run_op("silu", x) / (wide / (1 + np.exp(-wide))) - 1) <= 4 * eps)


def test_gelu_and_its_slope_on_every_piece_of_their_tables():
    x = np.linspace(-9, 9, 72 * 512 + 1, dtype=np.float32)
    eps, wide = np.finfo(np.float32).eps, x.astype(np.float64)
    lower = np.array(list(map(normal_distribution, wide.tolist())))
    along = wide * np.exp(-wide * wide / 2) / math.sqrt(2 * math.pi)
    limit = (5 + np.minimum(wide, 0) ** 2 / 4) * eps
    assert np.all(np.abs(run_op("gelu", x) - wide * lower) <= limit * np.abs(wide * lower))
    slope = run_op("gelu_grad", x, np.ones_like(x))
    assert np.all(np.abs(slope - (lower + along)) <= limit * (lower + np.abs(along)))


def test_gelu_of_an_element_ignores_its_neighbours():
    x = randn(4096) * 3
    mixed = np.stack([x, np.resize(np.float32([-10, -np.inf, np.nan]), x.size)], axis=1)
    np.testing.assert_array_equal(run_op("gelu", mixed)[:, 0], run_op("gelu", x))


@pytest.mark.parametrize("length", range(1, 17))
def test_rows_shorter_than_a_vector(threads, length):
    threads(3)
    x = randn(70_001 // length, length)
    x[5], x[7] = x[5] * 1e30, np.nan
    checked("rms_norm", x, randn(length))


@pytest.mark.parametrize("inner", range(2, 17))
def test_columns_too_few_to_fill_a_vector(inner):
    for length in (3, 32, 37):
        both_ways("cpu", "softmax", [(3, length, inner)], "float32", axis=1)
    checked("softmax", randn(2, 37, inner) * 300 - 1000, axis=1)
