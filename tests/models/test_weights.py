"""A loaded model's weights can be read, replaced and trained."""

from pathlib import Path

import numpy as np
import pytest

from placeops import (
    InvalidArgumentError,
    capture,
    load,
    place_of,
    to_numpy,
    to_place,
    value_and_grad,
)
from tests.stress import model_files
from tests.support import randn

WIDTH = 6


@pytest.fixture
def stored(tmp_path):
    """A model, and its matrices by name. Its other parameters decide a shape."""
    weights = model_files.weights_of(2, WIDTH)
    model = load(model_files.write_paddle(tmp_path, weights))
    return model, dict(zip(["w000001", "w000003"], weights, strict=True))


def test_they_are_the_files_and_cannot_be_written(stored):
    model, matrices = stored
    for name, expected in matrices.items():
        np.testing.assert_array_equal(model.weights[name], expected, strict=True)
        with pytest.raises(ValueError, match="read-only"):
            model.weights[name][...] = 0


@pytest.mark.slow_on("npu-opencl", "emulated_cuda")
def test_a_replacement_holds_for_one_call(stored, place):
    model, matrices = stored
    first, second = matrices.values()
    for rows in (2, 3, 4, 4):
        x, other = randn(rows, WIDTH), randn(WIDTH, WIDTH, seed=rows)
        for given, weights in [
            ({"w000003": to_place(other, place)}, [first, other]),
            (None, [first, second]),
        ]:
            y = to_numpy(model.run([x], weights=given, place=place)["y"])
            np.testing.assert_allclose(y, model_files.expected(weights, x), 1e-5, 1e-5)
    assert len(model.why_traced()) == 2


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"w1": randn(WIDTH, WIDTH)}, "unknown weight 'w1'"),
        ({"w000001": randn(WIDTH)}, r"the weight 'w000001' is float32\[6\], but the model takes"),
        ({"w000001": np.eye(WIDTH)}, "the weight 'w000001' is float64"),
        ([randn(WIDTH, WIDTH)], "weights must be a dict, got list"),
    ],
)
def test_a_wrong_one_is_named(stored, weights, message):
    with pytest.raises(InvalidArgumentError, match=message):
        stored[0].run([randn(2, WIDTH)], weights=weights)


def test_gradients_are_those_of_finite_differences(stored):
    model, matrices = stored
    step = capture(value_and_grad(lambda w, x: (model.run([x], weights=w)["y"] ** 2).mean()))
    for rows in (2, 3, 5):
        x, direction = randn(rows, WIDTH), randn(2, WIDTH, WIDTH, dtype="float64")
        gradients = np.stack(list(step(matrices, x)[1].values()))
        ends = (np.stack(list(matrices.values())) + h * direction for h in (1e-6, -1e-6))
        high, low = ((model_files.expected(each, x) ** 2).mean() for each in ends)
        assert (gradients * direction).sum() == pytest.approx((high - low) / 2e-6, rel=1e-4)
    assert len(step.why_traced()) == 2


def test_one_that_decides_a_shape_has_no_gradient(stored):
    model = stored[0]
    with pytest.raises(InvalidArgumentError, match="depends on the values of the weight 'w000000'"):
        value_and_grad(lambda w: model.run([randn(2, WIDTH)], weights=w)["y"].sum())(model.weights)


@pytest.mark.places("npu")
def test_weights_on_the_host_go_where_the_inputs_are(stored, place):
    model, matrices = stored
    y = model.run([to_place(x := randn(3, WIDTH), place)], weights=model.weights)["y"]
    assert place_of(y).device == "npu"
    np.testing.assert_allclose(to_numpy(y), model_files.expected(matrices.values(), x), 1e-5, 1e-5)
    with pytest.raises(InvalidArgumentError, match="different places"):
        model.run([x], weights={name: to_place(w, place) for name, w in model.weights.items()})


@pytest.mark.places("cpu", "npu")
@pytest.mark.slow_on("npu-opencl")
def test_a_convolutional_model_learns(place):
    model = load(Path(__file__).with_name("convnet.json"))
    ((name, meta),) = model.inputs.items()
    x = randn(*(4 if size < 0 else size for size in meta.shape))

    def loss(weights):
        return sum((y**2).mean() for y in model.run({name: x}, weights=weights).values())

    def update(weights):
        value, gradients = value_and_grad(loss)(weights)
        return value, {name: each - 0.01 * gradients[name] for name, each in weights.items()}

    step, weights, losses = capture(update, place=place), model.weights, []
    for _ in range(10):
        value, weights = step(weights)
        losses.append(float(to_numpy(value)))
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0]
