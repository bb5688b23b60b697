"""The tuned primitives that only move data, against NumPy, on every path and over threads."""

import itertools

import numpy as np
import pytest

from placeops import InvalidArgumentError, run_op
from tests.support import randn

DTYPES = ["float16", "float32", "float64"]


def bits(*shape, dtype="float32"):
    """Any patterns, NaNs of all kinds among them."""
    size = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(size).bytes(size), dtype).reshape(shape)


def assert_moves(expected, op, *inputs, **attrs):
    out = run_op(op, *inputs, variant="tuned", **attrs)
    assert out.shape == expected.shape
    assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_transposes_of_narrow_ragged_and_large_matrices(dtype, threads):
    threads(3)
    for rows, columns in itertools.product([1, 2, 3, 4, 5, 8, 13, 67, 1500], repeat=2):
        x = bits(1 + (rows != columns), rows, columns, dtype=dtype)
        assert_moves(x.transpose(0, 2, 1), "transpose", x, perm=(0, 2, 1))


@pytest.mark.parametrize("shape", [(3, 9, 2, 17), (5, 70, 4, 130), (2, 2, 3, 30_001)])
def test_every_permutation(shape, threads):
    threads(3)
    x = bits(*shape)
    for perm in itertools.permutations(range(4)):
        assert_moves(x.transpose(perm), "transpose", x, perm=perm)


def test_slices(threads):
    threads(3)
    x = bits(9, 41, 700)
    cuts = [slice(0, 999, 1), slice(2, 3, 1), slice(1, -1, 3), slice(-1, -999, -1)]
    for index in itertools.product(cuts, repeat=3):
        starts, ends, strides = zip(*((x.start, x.stop, x.step) for x in index), strict=True)
        assert_moves(
            x[index], "slice", x, axes=(0, 1, 2), starts=starts, ends=ends, strides=strides
        )


@pytest.mark.parametrize(
    ("rows", "widths"),
    [(1, [100_003, 0, 7, 50_000]), (3, [1, 90_001]), (20_001, [1, 2, 3]), (50, range(130))],
)
def test_concat(rows, widths, threads):
    threads(3)
    parts = [bits(rows, width) for width in widths]
    assert_moves(np.concatenate(parts, 1), "concat", parts, axis=1)


@pytest.mark.parametrize("shape", [(1, 5, 70_001), (301, 9, 33), (5001, 7, 1)])
def test_gather(shape, threads):
    threads(3)
    x, indices = bits(*shape), np.array([[4, 0, 4], [1, 3, 2]], np.int32)
    assert_moves(x.take(indices, 1), "gather", x, indices, axis=1)
    for wrong in (-1, shape[1], 2**40):
        with pytest.raises(InvalidArgumentError, match=f"index {wrong} is out of range"):
            run_op("gather", x, [0, wrong], axis=1)


@pytest.mark.parametrize("kind", ["bool", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (301, 49, 7), (3, 2, 30_001), (5000, 3, 33)])
def test_expand(shape, kind, threads):
    threads(3)
    for kept in np.ndindex(2, 2, 2):
        x = (randn(*np.where(kept, shape, 1)) * 3).round().astype(kind)
        found = run_op("expand", x, shape=shape, variant="tuned")
        np.testing.assert_array_equal(found, np.broadcast_to(x, shape), strict=True)
