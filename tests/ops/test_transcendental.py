"""The functions that are composed of others, against NumPy's over the whole range."""

import numpy as np
import pytest

from placeops import run_op, vjp

SLOPES = {
    "expm1": np.exp,
    "log1p": lambda x: 1 / (1 + x),
    "tan": lambda x: np.cos(x) ** -2,
    "sinh": np.cosh,
    "cosh": np.sinh,
    "asin": lambda x: ((1 - x) * (1 + x)) ** -0.5,
    "acos": lambda x: -(((1 - x) * (1 + x)) ** -0.5),
    "atan": lambda x: np.hypot(1, x) ** -2,
    "asinh": lambda x: 1 / np.hypot(1, x),
    "acosh": lambda x: ((x - 1) * (x + 1)) ** -0.5,
    "atanh": lambda x: 1 / ((1 - x) * (1 + x)),
}
DTYPES = ["float32", pytest.param("float64", marks=pytest.mark.slow)]


def everywhere(dtype, count):
    info = np.finfo(dtype)
    steps, top = np.geomspace(info.eps, 1, count), np.log(info.max)
    parts = [np.geomspace(float(info.tiny) * 4, info.max / 2, count), 1 - steps, 1 + steps]
    parts += [np.linspace(0, 4, count), [top - 1, top + 0.5, top + 1, info.max, np.inf, np.nan]]
    x = np.concatenate(parts).astype(dtype)
    return np.concatenate([x, -x])


def assert_within_ulps(found, exact, ulps):
    info, exact = np.finfo(found.dtype), exact.astype(found.dtype)
    np.testing.assert_allclose(found, exact, rtol=ulps * info.eps, atol=info.tiny)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", SLOPES)
def test_values_and_slopes(op, dtype):
    x = everywhere(dtype, 2000)
    with np.errstate(all="ignore"):
        exact, slope = getattr(np, op)(np.longdouble(x)), SLOPES[op](np.longdouble(x))
        found, pullback = vjp(op, x)
        assert_within_ulps(found, exact, 4)
        assert (np.signbit(found) == np.signbit(exact))[exact == 0].all()
        grad, is_defined = pullback(np.ones_like(x)).x_grad, ~np.isnan(exact)
        assert_within_ulps(grad[is_defined], slope[is_defined], 4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_atan2(dtype):
    y = everywhere(dtype, 50)
    x = y[:, None]
    found, exact = run_op("atan2", x, y), np.arctan2(np.longdouble(x), y)
    assert_within_ulps(found, exact, 4)
    assert (np.signbit(found) == np.signbit(exact))[~np.isnan(exact)].all()
