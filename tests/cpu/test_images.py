"""The tuned pool2d and nearest_interp, on sizes that reach each of their loops and schedules."""

import numpy as np
import pytest

from placeops import run_op
from tests.support import checked, randn

LAYOUTS = pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
TYPES = pytest.mark.parametrize("pooling_type", ["max", "avg"])
WINDOWS = pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": (3, 3), "strides": (2, 2), "paddings": (1, 1)},
        {"kernel_size": (2, 5), "strides": (3, 1), "paddings": (0, 1, 4, 2), "exclusive": False},
        {"kernel_size": (2, 2), "strides": (4, 4), "paddings": (3, 3), "ceil_mode": True},
        {"kernel_size": (3, 35), "strides": (2, 5), "paddings": (1, 9)},
        {"kernel_size": (7, 19), "adaptive": True},
        {"kernel_size": (50, 5), "adaptive": True},
        {"global_pooling": True},
    ],
    ids=["dense", "uneven", "in_the_padding", "wide", "adaptive", "adaptive_ragged", "global"],
)


def images(data_format):
    return randn(3, 19, 41, 57) if data_format == "NCHW" else randn(3, 41, 57, 19)


@LAYOUTS
@TYPES
@WINDOWS
def test_pool2d_gives_the_same_bits_on_any_threads(threads, data_format, pooling_type, window):
    x, attrs = images(data_format), {"data_format": data_format, "pooling_type": pooling_type}
    x -= 5  # so that a 0 from beyond a row's end would be a maximum
    x.flat[::9001], x.flat[5::7001], x.flat[9::8009] = np.nan, np.inf, -np.inf
    threads(7)
    out = checked("pool2d", x, **attrs, **window)
    threads(1)
    np.testing.assert_array_equal(run_op("pool2d", x, **attrs, **window), out)


@LAYOUTS
@pytest.mark.parametrize("value", [0.1, 3e38, 1e-44])
@pytest.mark.parametrize("window", [{"global_pooling": True}, {"kernel_size": (9, 9)}])
def test_the_average_of_equal_values_is_that_value(data_format, value, window):
    x = np.full_like(images(data_format), value)
    out = run_op("pool2d", x, data_format=data_format, pooling_type="avg", **window)
    np.testing.assert_array_equal(out, np.float32(value))


@LAYOUTS
@pytest.mark.parametrize("scale", [2, 3.3, (0.4, 7)])
def test_nearest_interp_on_several_threads(threads, data_format, scale):
    threads(7)
    attrs = {"data_format": data_format, "scale": scale, "align_corners": False}
    checked("nearest_interp", images(data_format), **attrs)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("pooling_type", ["max", "avg"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": (3, 4), "strides": (2, 1), "paddings": (1, 2), "ceil_mode": True},
        {"kernel_size": (2, 2), "strides": (3, 3), "paddings": (2, 2), "exclusive": False},
        {"kernel_size": (4, 30), "adaptive": True},
        {"global_pooling": True},
    ],
)
def test_the_pooling_gradient_with_ties_and_nans(window, pooling_type, data_format):
    rng, attrs = (
        np.random.default_rng(0),
        {"pooling_type": pooling_type, "data_format": data_format},
    )
    x = rng.choice(
        np.float32([0, 1, 2, -np.inf, np.nan]), (3, 19, 21, 19), p=[0.3] * 3 + [0.09, 0.01]
    )
    shape = run_op("pool2d", x, **window, **attrs).shape
    grad = rng.standard_normal(shape, np.float32)
    found = run_op("pool2d_grad", x, grad, variant="tuned", **window, **attrs)
    exact = run_op("pool2d_grad", x.astype(float), grad.astype(float), **window, **attrs)
    np.testing.assert_allclose(found, exact, rtol=1e-6, atol=1e-6)
