"""Inputs on which torch or Paddle is wrong, with the right answers worked out independently.

`checked` holds each result to float64. The literal values here pin that oracle in turn, so they
are compared to the digits that are written.
"""

import numpy as np
import pytest

import placeops
from placeops import run_op, to_numpy, vjp
from tests.support import checked, checked_gradient, randn

LAYOUTS = pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
FIRST = np.float32([1, 0])


def diag(*values):
    return np.diag(np.float32(values))


def assert_digits(actual, expected, digits=5):
    np.testing.assert_array_equal(np.round(np.float64(actual), digits), expected)


def test_spectral_norm_gradient_with_uneven_cotangent(place):
    gradient = checked_gradient(
        "spectral_norm", [diag(2, 1), FIRST, FIRST], diag(0, 1), place=place
    )
    assert_digits(gradient, np.diag([-0.25, 0.5]))


@pytest.mark.parametrize(("size", "eps"), [(1e20, 1e-12), (1e-25, 0)])
def test_spectral_norm_range(place, size, eps):
    result = checked("spectral_norm", diag(2 * size, size), FIRST, FIRST, eps=eps, place=place)
    assert_digits(result.out, np.diag([1, 0.5]))


def test_spectral_norm_estimate_improves_from_step_to_step(place):
    weight, u, v = randn(6, 9) + 1, randn(6), randn(9)
    for _ in range(12):
        out, u, v = run_op("spectral_norm", weight, u, v, place=place)
    assert_digits(np.linalg.norm(to_numpy(out), 2), 1)


def test_group_norm_gradient_without_scale(place):
    x, y_grad = np.float32([[0, 1, 2, 5], [1, 0, 0, 0]]).reshape(2, 1, 2, 1, 2)
    x_grad = checked_gradient("group_norm", [x], y_grad, groups=1, place=place).x_grad
    assert_digits(x_grad.ravel(), [0.248, -0.210, -0.134, 0.095], digits=3)


@pytest.mark.parametrize(("scale", "bias"), [([0, 1, 1, 1], [0] * 4), ([1e-6] * 4, [1] * 4)])
def test_group_norm_gradient_at_vanishing_scale(place, scale, bias):
    inputs = [randn(2, 4, 3, 3), scale, bias]
    checked_gradient("group_norm", inputs, randn(2, 4, 3, 3, seed=1), groups=2, place=place)


def test_group_norm_groups_neighbours_in_nhwc(place):
    x, y_grad, scale = randn(2, 6, 3, 4), randn(2, 6, 3, 4, seed=1), randn(6)
    first = checked_gradient("group_norm", [x, scale], y_grad, groups=2, place=place)
    x, y_grad = np.moveaxis(x, 1, -1), np.moveaxis(y_grad, 1, -1)
    last = checked_gradient(
        "group_norm", [x, scale], y_grad, groups=2, data_layout="NHWC", place=place
    )
    assert_digits(np.moveaxis(last.x_grad, -1, 1) - first.x_grad, 0)


@LAYOUTS
def test_group_norm_at_an_offset(place, layout):
    x = randn(2, 8, 16, 16) + 1000
    rows = np.float64(x).reshape(2, 2, -1)
    exact = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
    axis = 1 if layout == "NCHW" else -1
    y = checked("group_norm", np.moveaxis(x, 1, axis), groups=2, data_layout=layout, place=place).y
    assert np.abs(np.moveaxis(y, axis, 1) - exact.reshape(x.shape)).max() < 1e-5


@LAYOUTS
def test_group_norm_of_a_constant_is_the_bias(place, layout):
    axis = 1 if layout == "NCHW" else -1
    x, bias = np.moveaxis(np.full((1, 4, 33, 33), 1234.567, np.float32), 1, axis), randn(4)
    y = checked(
        "group_norm", x, randn(4, seed=1), bias, groups=2, data_layout=layout, place=place
    ).y
    assert (np.moveaxis(y, axis, -1) == bias).all()


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "epsilon"), [(300, 1e-5), (0, 1e-12)])
def test_group_norm_float16_stays_finite(place, size, epsilon):
    x = randn(2, 4, 8, 8, dtype="float16") * size
    y_grad = randn(2, 4, 8, 8, dtype="float16", seed=1)
    inputs = [x, randn(4, dtype="float16")]
    attrs = {"groups": 2, "epsilon": epsilon, "place": place}
    y, _, variance = checked("group_norm", *inputs, **attrs)
    scale_grad = checked_gradient("group_norm", inputs, y_grad, **attrs).scale_grad
    assert all(np.isfinite(each).all() for each in (y, variance, scale_grad))


def test_group_norm_affine_gradients_alone_in_nhwc(place):
    inputs, y_grad = [randn(2, 3, 3, 4), randn(4), randn(4, seed=1)], randn(2, 3, 3, 4, seed=1)
    attrs = {"groups": 2, "data_layout": "NHWC", "place": place}
    x_grad, *affine = vjp("group_norm", *inputs, **attrs)[1](
        y_grad, outputs=["scale_grad", "bias_grad"]
    )
    assert x_grad is None
    expected = checked_gradient("group_norm", inputs, y_grad, **attrs)[1:]
    np.testing.assert_array_equal([to_numpy(each) for each in affine], expected)


def test_group_norm_gradient_of_nothing_is_zero(place):
    x = randn(2, 4, 0, 3)
    assert (
        checked_gradient("group_norm", [x, randn(4)], x, groups=2, place=place).scale_grad == 0
    ).all()


def test_group_norm_with_more_samples_than_a_grid_axis(place):
    x = randn(65_537, 4, 3)
    checked("group_norm", x, groups=2, place=place)
    checked_gradient("group_norm", [x, randn(4)], x[::-1], groups=2, place=place)


def test_eigvalsh_gradient_keeps_matrices_apart(place):
    x_grad = checked_gradient(
        "eigvalsh", [np.stack([diag(1, 2)] * 2)], [[1, 1], [0, 0]], place=place
    )
    assert_digits(x_grad, [np.eye(2), np.zeros((2, 2))])


def test_eigvalsh_nan_spoils_one_matrix(place):
    values, vectors = checked(
        "eigvalsh", np.float32([[[np.nan, 1], [1, 2]], [[2, 1], [1, 2]]]), place=place
    )
    assert_digits(values, [[np.nan, np.nan], [1, 3]])
    assert np.isnan(vectors).all((1, 2)).tolist() == [True, False]


def test_eigvalsh_reads_the_named_triangle(place):
    x = np.float32([[2, 5], [1, 2]])
    assert_digits(checked("eigvalsh", x, uplo="l", place=place).eigenvalues, [1, 3])
    with pytest.raises(placeops.InvalidArgumentError, match="uplo"):
        run_op("eigvalsh", x, uplo="X", place=place)


@pytest.mark.parametrize("exponent", range(-25, 26, 5))
def test_cos_sim_at_any_scale(place, exponent):
    x, y = np.float32(10.0**exponent * np.array([[[3, 4]], [[4, 3]]]))
    assert_digits(checked("cos_sim", x, y, place=place), [[0.96]])


def test_cos_sim_never_exceeds_one(place):
    x = randn(2000, 64)
    assert checked("cos_sim", x, x, place=place).max() <= 1
    assert checked("cos_sim", x, -x, place=place).min() >= -1


def test_cos_sim_gradient_flattens_rank3(place):
    x, y, out_grad = randn(4, 3, 5), randn(4, 3, 5, seed=1), randn(4, 1)
    nested = checked_gradient("cos_sim", [x, y], out_grad, place=place)
    flat = checked_gradient("cos_sim", [x.reshape(4, 15), y.reshape(4, 15)], out_grad, place=place)
    np.testing.assert_array_equal(np.reshape(nested, (2, 4, 15)), flat)


@pytest.mark.parametrize(("name", "value"), [("epsilon", -2), ("groups", 0)])
def test_attributes_out_of_range_are_named(place, name, value):
    with pytest.raises(placeops.InvalidArgumentError, match=f"attribute {name}"):
        run_op("group_norm", randn(2, 4), place=place, **{"groups": 2, name: value})


def test_layer_norm_of_a_narrow_row_at_an_offset(place):
    x = randn(4, 768) * np.float32(0.01) + np.float32(1000)
    deviations = x - np.float64(x).mean(1, keepdims=True)
    exact = deviations / np.sqrt(deviations.var(1, keepdims=True) + 1e-5)
    assert_digits(checked("layer_norm", x, place=place).y - exact, 0)


def test_rms_norm_range(place):
    assert_digits(
        checked("rms_norm", np.float32([[1e20, 2e20]]), place=place).y, [[0.63246, 1.26491]]
    )


def test_softmax_gives_a_masked_element_nothing(place):
    assert checked("softmax", np.float32([0, -np.inf]), place=place).tolist() == [1, 0]


@pytest.mark.parametrize("op", ["gelu", "silu"])
def test_an_activation_has_its_limits_at_infinity(place, op):
    assert checked(op, np.float32([-np.inf, np.inf]), place=place).tolist() == [0, np.inf]
