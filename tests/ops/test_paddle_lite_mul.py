"""The shapes, step and tolerance of Paddle-Lite's gradient test for mul."""

import numpy as np
import pytest

from placeops import run_op, to_numpy
from tests.support import checked

STEP, TOLERANCE = 1e-3, 5e-3
X = (2, 3, 4, 5)
SHAPES = [
    ((1, 3), (3, 2), 1, 1),
    ((3, 2), (2, 1), 1, 1),
    ((3, 1), (1, 7), 1, 1),
    ((2, 3), (3, 2), 1, 1),
    ((4, 5), (5, 4), 1, 1),
    ((4, 5), (5, 4, 3, 2), 1, 1),
    ((3, 4), (2, 2, 3), 1, 2),
    ((4, 20), (5, 4, 3, 2), 1, 2),
    ((4, 60), (5, 4, 3, 2), 1, 3),
    (X, (60, 4), 1, 1),
    (X, (20, 4), 2, 1),
    (X, (5, 4), 3, 1),
    (X, (60, 3, 4, 5), 1, 1),
    (X, (4, 5, 6, 2), 2, 2),
    (X, (5, 1, 4, 2), 3, 2),
]


@pytest.mark.parametrize(("x_shape", "y_shape", "a", "b"), SHAPES)
def test_gradient(place, x_shape, y_shape, a, b):
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(-1, 1, shape).astype(np.float32) for shape in (x_shape, y_shape)]
    attrs = {"x_num_col_dims": a, "y_num_col_dims": b}
    out = checked("mul", *inputs, place=place, **attrs)
    assert out.shape == x_shape[:a] + y_shape[b:]
    gradients = checked("mul_grad", *inputs, np.ones_like(out), place=place, **attrs)

    wide = [np.float64(each) for each in inputs]
    base = run_op("mul", *wide, variant="reference", **attrs).sum()
    for array, gradient in zip(wide, gradients, strict=True):
        slopes = np.empty(array.shape)
        for index, value in np.ndenumerate(array.copy()):
            array[index] = value + STEP
            slopes[index] = (run_op("mul", *wide, variant="reference", **attrs).sum() - base) / STEP
            array[index] = value
        assert np.abs(to_numpy(gradient) - slopes).max() < TOLERANCE
