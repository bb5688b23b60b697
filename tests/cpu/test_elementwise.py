"""cpu's elementwise kernels: their functions against NumPy's, their broadcasts and their views."""

import math

import numpy as np
import pytest

from placeops import run_op
from placeops.registry import as_dtype, rounded
from tests.cpu.views import views_of
from tests.support import randn

WIDE = pytest.mark.parametrize("dtype", ["float32", "float64"])
SPECIAL = [0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -3, 1e30, -1e30, math.inf, -math.inf, math.nan]


def tuned(op, *inputs, **attrs):
    return run_op(op, *inputs, variant="tuned", **attrs)


def any_floats(count, dtype, seed=0):
    """Of every exponent, with subnormals and NaNs."""
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype)


def assert_within(ulps, actual, exact):
    """Signs, NaNs and infinities must agree. Call it with NumPy's warnings off."""
    near = exact.astype(actual.dtype)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(near))
    actual, near, exact = (each[~np.isnan(near)] for each in (actual, near, exact))
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(near))
    errors = np.where(actual == near, 0, np.abs(actual - exact) / np.spacing(np.abs(near)))
    assert errors.max() <= ulps, exact[errors.argmax()]


@WIDE
@pytest.mark.parametrize(
    ("op", "ulps"), [("exp", 1.5), ("log", 1.5), ("tanh", 3), ("erf", 2.5), ("sin", 2), ("cos", 2)]
)
@np.errstate(all="ignore")
def test_functions_over_the_whole_range(op, ulps, dtype):
    spread = [np.linspace(-end, end, 20_001) for end in (1.5, 7, 110, 750, 2e5, 2e12)]
    near_zeros = np.arange(0, 90_000, 3) * (np.pi / 2)
    x = np.concatenate([*spread, near_zeros, SPECIAL, any_floats(50_000, np.dtype(dtype))])
    x = x.astype(dtype)
    exact = np.vectorize(math.erf)(x) if op == "erf" else getattr(np, op)(x.astype(np.longdouble))
    assert_within(ulps, tuned(op, x), exact)


@WIDE
@pytest.mark.parametrize("op", ["remainder", "floor_divide"])
@np.errstate(all="ignore")
def test_division_with_a_remainder_is_numpy_s(op, dtype):
    y = randn(30_000).astype(dtype)
    multiples = y * np.round(np.geomspace(1, 1e17, y.size)).astype(dtype)
    special = np.array(SPECIAL, dtype)
    for pair in [
        (multiples, y),
        (y[::-1] * 50, y),
        (special[:, None], special),
        [any_floats(2000, y.dtype, seed) for seed in (0, 1)],
    ]:
        assert_within(0, tuned(op, *pair), getattr(np, op)(*pair))


@np.errstate(all="ignore")
def test_powers():
    x, special = any_floats(20_000, np.dtype("float32")), np.float32(SPECIAL)
    for base, exponent in [
        (special[:, None], special),
        (special, special[:, None].repeat(64, 1)[..., None]),
        (1 + randn(20_000) / 100, randn(20_000, seed=1) * 5000),
        *((x, np.float32([each])) for each in (2, 3, -1, 0.3)),
    ]:
        full = np.broadcast_arrays(np.float64(base), np.float64(exponent))
        assert_within(0.501, tuned("pow", base, exponent), np.power(*map(np.copy, full)))


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
@np.errstate(all="ignore")
def test_a_cast_to_16_bits_rounds_once(narrow):
    every = np.arange(2**16, dtype=np.uint16).view(as_dtype(narrow))
    wide = tuned("cast", every, dtype="float64")
    np.testing.assert_array_equal(wide, every.astype(np.float64))
    ties = (wide[:-1] + wide[1:]) / 2
    x = np.concatenate([ties, ties * (1 + 2**-40), ties * (1 - 2**-40), [1e300, -1e-300]])
    for each in (x, x.astype(np.float32)):
        cast, expected = tuned("cast", each, dtype=narrow), rounded(each, every.dtype)
        assert_within(0, cast.astype(np.float32), expected.astype(np.float64))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "shape", [(1, 3, 5), (2, 3, 3), (301, 49, 7), (3, 197, 96), (2, 5, 1025), (700, 2, 33)]
)
def test_every_broadcast(shape, dtype, threads):
    threads(3)
    shapes = [np.where(kept, shape, 1) for kept in np.ndindex(2, 2, 2)]
    for k, (first, second) in enumerate((a, b) for a in shapes for b in shapes):
        x, y = (randn(*each, seed=k).astype(dtype) for each in (first, second))
        y, mask = y + 1, randn(*shapes[k % 7]) > 0
        assert (tuned("subtract", x, y) == x - y).all()
        assert (tuned("where", mask, x, y) == np.where(mask, x, y)).all()


@np.errstate(all="ignore")
def test_the_reference_erf_is_the_c_library_s():
    x = np.concatenate([np.linspace(-7, 7, 30_001), SPECIAL, any_floats(9000, np.dtype("f8"))])
    assert_within(2, run_op("erf", x, variant="reference"), np.vectorize(math.erf)(x))


@pytest.mark.parametrize("shape", [(3, 4, 5), (9, 70, 600)])
def test_views(shape, threads):
    threads(3)
    y, masks = randn(*shape, seed=1), views_of(randn(*shape, seed=2) > 0)
    for x, mask in zip(views_of(randn(*shape)), masks, strict=True):
        np.testing.assert_array_equal(tuned("subtract", x, y), x - y)
        np.testing.assert_array_equal(tuned("subtract", x[0, :, :1], x), x[0, :, :1] - x)
        np.testing.assert_array_equal(tuned("where", mask, y, x), np.where(mask, y, x))
        np.testing.assert_array_equal(tuned("cast", x[..., 0], dtype="float64"), x[..., 0])


@pytest.mark.parametrize("shape", [(4096, 3), (5, 1031 * 2, 24), (1031, 7)])
def test_many_short_rows(shape, threads):
    threads(3)
    x, bias = randn(*shape), randn(*shape[:-2], 1, shape[-1], seed=1)
    np.testing.assert_array_equal(tuned("subtract", bias, x), bias - x)
    np.testing.assert_array_equal(tuned("where", bias > 0, x, bias), np.where(bias > 0, x, bias))
