"""What the everyday ops and the layers promise, against NumPy and known values."""

import math

import numpy as np
import pytest

import placeops
from placeops import infer_shape, run_op, to_numpy, value_and_grad, vjp
from placeops.opdefs.casekit import elementwise
from placeops.registry import TensorMeta
from placeops.testing import check_backend
from tests.released.toy_device import ToyBackend
from tests.support import randn

ATTENTION = "scaled_dot_product_attention"
INF, NAN = math.inf, math.nan
LIMITS = {  # at -inf and at inf: the values, and then the slopes
    "relu": (0, INF, 0, 1),
    "relu6": (0, 6, 0, 0),
    "hardtanh": (0, 24, 0, 0),
    "leaky_relu": (-INF, INF, 0.02, 1),
    "elu": (-1, INF, 0, 1),
    "celu": (-1, INF, 0, 1),
    "selu": (-1.7580993408473766, INF, 0, 1.0507009873554805),
    "hardsigmoid": (0, 1, 0, 0),
    "hardswish": (0, INF, 0, 1),
    "sigmoid": (0, 1, 0, 0),
    "logsigmoid": (-INF, 0, 1, 0),
    "swish": (0, INF, 0, 1),
    "softplus": (0, INF, 0, 1),
    "softsign": (-1, 1, 0, 0),
    "mish": (0, INF, 0, 1),
}


def slope_of(function):
    return lambda x: value_and_grad(lambda x: function(x).sum())(x)[1]


@pytest.mark.parametrize("op", LIMITS)
def test_an_activation_reaches_its_limits(op):
    out, pullback = vjp(op, np.array([-INF, INF, NAN]))
    np.testing.assert_allclose(out, [*LIMITS[op][:2], NAN], rtol=1e-15)
    np.testing.assert_allclose(pullback(np.ones(3)).x_grad[:2], LIMITS[op][2:], atol=1e-20)


@pytest.mark.parametrize("op", LIMITS)
def test_a_branch_not_taken_leaves_the_second_derivative_alone(op):
    slope = slope_of(lambda x: run_op(op, x))
    far = slope_of(slope)(np.float32([-3e38, -200, 200, 3e38]))
    np.testing.assert_allclose(far, 0, atol=1e-6)
    x, step = np.array([-4, -1.5, 0.25, 2]), 1e-5
    expected = (slope(x + step) - slope(x - step)) / (2 * step)
    np.testing.assert_allclose(slope_of(slope)(x), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("op", "attrs", "expected"),
    [
        ("relu", {}, lambda x: np.maximum(x, 0)),
        ("sign", {}, np.sign),
        ("clip", {"max": 2}, lambda x: np.minimum(x, 2)),
        ("scale", {"scale": -1, "bias": 3}, lambda x: 3 - x),
        ("sum", {}, np.sum),
        ("min", {"axis": 0}, lambda x: x.min(0)),
        ("prod", {"axis": -1}, lambda x: x.prod(-1)),
        ("argmin", {"axis": 1}, lambda x: x.argmin(1)),
        ("cumsum", {}, lambda x: x.cumsum(-1)),
        ("tril", {}, np.tril),
        ("tile", {"repeat_times": [2, 2]}, lambda x: np.tile(x, (2, 2))),
        ("pad", {"paddings": [1, 0, 0, 2]}, lambda x: np.pad(x, [(1, 0), (0, 2)])),
    ],
)
def test_integers_stay_exact(op, attrs, expected):
    x = np.array([[2**60 + 1, 1, -2], [0, -(2**60), -(2**60) - 1]])
    np.testing.assert_array_equal(run_op(op, x, **attrs), expected(x), strict=True)


def test_a_long_cumsum_takes_log_n_steps():
    x = np.arange(1000)
    with placeops.trace() as trace:
        out = run_op("cumsum", x)
    np.testing.assert_array_equal(out, x.cumsum())
    assert sum(event.name == "add" for event in trace.events[0].children) == 10


@pytest.mark.thorough
@pytest.mark.places("cpu", "npu")
def test_the_faults_of_other_libraries(place):
    def run(op, *inputs, **attrs):
        result, pullback = vjp(op, *inputs, **attrs, place=place)
        out = to_numpy(result.loss if isinstance(result, tuple) else result)
        return out, to_numpy(pullback(np.ones_like(out))[0])

    np.testing.assert_allclose(run("log_softmax", np.float32([1e8, 1e8]))[0], -math.log(2), 1e-6)

    x = randn(1, 1, 9, 10)
    out, grad = run("nearest_interp", x, scale=0.25, align_corners=False)
    np.testing.assert_array_equal(out, x[..., :8:4, :8:4])
    np.testing.assert_array_equal(grad, np.isin(x, out))

    query, key = randn(1, 2, 1, 4), randn(1, 3, 1, 4)
    out, grad = run(ATTENTION, query, key, key, np.float32([[0, -INF, -INF], [-INF] * 3]))
    np.testing.assert_array_equal(out[0, :, 0], [key[0, 0, 0], [0] * 4])
    np.testing.assert_array_equal(grad, 0)
    out, _ = run(ATTENTION, query, key, key, is_causal=True)
    np.testing.assert_array_equal(out[0, 0], key[0, 0])

    logits = np.float32([[1, NAN], [3, 3]])
    loss, grad = run("cross_entropy_with_softmax", logits, [-100, 0], label_smoothing=0.5)
    np.testing.assert_allclose(loss, [0, math.log(2)], 1e-6)
    np.testing.assert_array_equal(grad, [[0, 0], [-0.25, 0.25]])


def test_a_bool_mask_has_no_gradient():
    x = randn(1, 2, 1, 4)
    assert vjp(ATTENTION, x, x, x, np.eye(2, dtype=bool))[1](x).attn_mask_grad is None


def test_outputs_and_inputs_beyond_a_rule_are_differentiated_too():
    x, mean, variance = randn(3, 2, dtype="float64"), np.zeros(2), np.full(2, 4.0)
    attrs = {"is_test": True, "epsilon": 0}
    in_mean = slope_of(lambda mean: run_op("batch_norm", x, mean, variance, **attrs).out)
    np.testing.assert_allclose(in_mean(mean), [-1.5, -1.5])
    of_mean = slope_of(lambda x: run_op("batch_norm", x, mean, variance).mean_out)
    np.testing.assert_allclose(of_mean(x), np.full((3, 2), 0.1 / 3))
    of_shares = slope_of(lambda x: run_op("cross_entropy_with_softmax", x, [0] * 3).softmax ** 2)
    np.testing.assert_allclose(of_shares(x), slope_of(lambda x: run_op("softmax", x) ** 2)(x))


def test_an_empty_batch_leaves_the_running_statistics():
    mean, variance = randn(3), randn(3) ** 2
    result = run_op("batch_norm", randn(0, 3), mean, variance)
    np.testing.assert_array_equal(result[1:3], [mean, variance])


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "expected"),
    [
        ("flatten", [(-1, 3, -1)], {"start_axis": 1}, (-1, -1)),
        ("tile", [(-1, 3)], {"repeat_times": [2, 2]}, (-1, 6)),
        ("stack", [[(-1, 3), (2, -1)]], {"axis": 1}, (2, 2, 3)),
        ("pad", [(-1, 3)], {"paddings": [1, 1, 1, 1]}, (-1, 5)),
        ("bilinear_interp", [(-1, 3, -1, 4)], {"scale": 2}, (-1, 3, -1, 8)),
        ("rotary_embedding", [(2, -1, 8), (-1, 4), (5, 4)], {}, (2, -1, 8)),
        (ATTENTION, [(-1, -1, 4, 8), (2, -1, 2, 8), (-1, 7, 2, 3), (-1, 7)], {}, (2, -1, 4, 3)),
    ],
)
def test_unknown_sizes(op, shapes, attrs, expected):
    def meta(shape):
        return list(map(meta, shape)) if isinstance(shape, list) else TensorMeta(shape, "float32")

    assert infer_shape(op, *meta(shapes), **attrs).shape == expected


def test_a_users_op_wins_its_name_and_built_in_code_keeps_its_own(scratch_registry):
    x = randn(2, 5, dtype="float64")

    def built_in_results():
        label = np.array([0, 1])
        loss = run_op("cross_entropy_with_softmax", x, label, variant="composite").loss
        return loss, vjp("softplus", x)[1](x).x_grad, run_op("placeops::sum", x)

    before = built_in_results()
    for name in ("relu", "sum", "sigmoid", "log_softmax"):
        placeops.register_op(name, **elementwise("x"), composite=lambda x: x * 10)
        np.testing.assert_array_equal(run_op(name, x), x * 10)
    np.testing.assert_equal(built_in_results(), before)


@pytest.mark.thorough
def test_a_first_release_device_gets_the_layers_that_need_no_logarithm(scratch_registry):
    placeops.register_backend(ToyBackend())
    ops = ["relu", "hardswish", "mish", "cumsum", "tile", "tril", "batch_norm", "pad", ATTENTION]
    ops += ["instance_norm", "nearest_interp", "bilinear_interp", "rotary_embedding"]
    report = check_backend("toy", ops, ["float32"], opset=2, complete=True, quick=True)
    assert report.ok, report
    assert {each.op for each in report.results if each.status == "passed"} == set(ops)
