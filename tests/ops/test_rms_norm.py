"""rms_norm where a row is not finite, or its inv_rms is no normal number."""

import numpy as np
import pytest

from placeops import run_op, to_numpy
from tests.support import kernels_on, randn


def on_each_kernel(place, x, **attrs):
    """y, inv_rms, x_grad and scale_grad, for a scale of ones and a seeded cotangent."""
    scale, y_grad = np.ones_like(x[0]), randn(*x.shape, dtype=x.dtype.name)
    for variant in {each.name for each in kernels_on(place, "rms_norm") if each.dtype == x.dtype}:
        options = {"place": place, "variant": variant, **attrs}
        y, inv_rms = run_op("rms_norm", x, scale, **options)
        grads = run_op("rms_norm_grad", x, scale, inv_rms, y_grad, **options)
        yield [to_numpy(each) for each in (y, inv_rms, *grads)]


@pytest.mark.parametrize("length", [4, 40, 20000])
def test_an_infinity_makes_the_rest_of_its_row_zero(place, length):
    x = randn(7, length)
    x[0, 2], x[1, -1], x[2, :2], x[3, :2] = np.inf, -np.inf, (np.inf, np.nan), (3e38, np.inf)
    with np.errstate(all="ignore"):
        exact = 1 / np.sqrt((x.astype(float) ** 2).mean(1) + 1e-5)
        expected = x * exact[:, None]
    for y, inv_rms, x_grad, _ in on_each_kernel(place, x):
        np.testing.assert_allclose(y, expected, rtol=1e-5)
        np.testing.assert_allclose(inv_rms, exact, rtol=1e-5)
        assert np.isnan(x_grad[:4]).all()
        assert np.isfinite(x_grad[4:]).all()


@pytest.mark.parametrize("length", [4, 40])
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [("float32", 126), ("float32", -140), ("float64", 1022), ("float64", -1060)],
)
def test_rows_at_the_ends_of_the_range(place, dtype, exponent, length):
    units = np.resize([3.5, -3.75, 3.25, 2.0], (6, length))
    y_grad, rms = randn(6, length, dtype=dtype), np.sqrt((units**2).mean())
    normalized, rtol = units / rms, 16 * np.finfo(dtype).eps
    slope = (y_grad * normalized).mean(1, keepdims=True)
    x = np.ldexp(units, exponent).astype(dtype)
    for y, _, x_grad, scale_grad in on_each_kernel(place, x, epsilon=0):
        np.testing.assert_allclose(y, normalized, rtol=rtol)
        if exponent < 0:  # the gradient reads inv_rms, which has overflowed
            assert np.isnan(x_grad).all()
            assert np.isnan(scale_grad).all()
        else:
            expected = (y_grad - normalized * slope) / rms
            np.testing.assert_allclose(np.ldexp(x_grad, exponent), expected, atol=rtol)
            np.testing.assert_allclose(scale_grad, (y_grad * normalized).sum(0), atol=6 * rtol)


@pytest.mark.parametrize(
    ("sizes", "epsilon", "may_be_nan"),
    [
        pytest.param((1e-15, 1e-25, 1e-22), 0, False, id="y_grad * scale underflows"),
        pytest.param((1e-15, 1e-43, 1), 0, False, id="y_grad is subnormal"),
        pytest.param((1, 1e-43, 1e30), 1e-5, False, id="so is it under a large scale"),
        pytest.param((1e30, 1e-15, 1e30), 0, True, id="y_grad * inv_rms underflows"),
        pytest.param((1e30, 1e20, 1e20), 1e-5, True, id="y_grad * scale overflows"),
    ],
)
def test_the_gradient_s_factors_at_the_ends_of_the_range(place, sizes, epsilon, may_be_nan):
    wanted = zip([(3, 40), (3, 40), (40,)], sizes, range(3), strict=True)
    x, y_grad, scale = (np.float32(randn(*shape, seed=k) * np.float64(n)) for shape, n, k in wanted)
    inv_rms = 1 / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + epsilon)
    g, xn = y_grad.astype(float) * scale, x * inv_rms
    exact = (g - xn * (g * xn).mean(1, keepdims=True)) * inv_rms
    for variant in {each.name for each in kernels_on(place, "rms_norm_grad")}:
        options = {"epsilon": epsilon, "place": place, "variant": variant}
        grads = run_op("rms_norm_grad", x, scale, np.float32(inv_rms[:, 0]), y_grad, **options)
        found = to_numpy(grads.x_grad)
        is_right = abs(found - exact) <= 1e-6 * abs(exact).max()
        is_cuda_c = variant == "default" and not place.startswith("cpu")  # it does not rescale g
        assert (is_right | (np.isnan(found) & (may_be_nan or is_cuda_c))).all(), variant
